"""Which matrix instructions a portable GEMM runs on."""

import torch

from briskmoe.specs import Feature, StackSpec, Target


def matrix_units(stack: StackSpec, precision: str, depth: int, target: Target) -> str:
    """mx, fp8 or bf16. With bf16, narrower activations are widened again, so they are only emulated."""
    if precision == "a16":
        return "bf16"
    if target.has(Feature.SCALED_MFMA) and stack.format.is_mx and stack.element != "e4m3fnuz":
        return "mx"
    # e4m3fnuz holds half of every e4m3fn value, but two of its own codes are NaN to the other's units.
    is_exact = stack.bits < 16 and (stack.element != "e4m3fnuz" or target.fp8 == torch.float8_e4m3fnuz)
    return "fp8" if precision == "a8" and is_exact and stack.group % depth == 0 else "bf16"
