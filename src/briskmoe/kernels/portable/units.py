"""Which matrix instructions a portable product runs on."""

import torch

from briskmoe.kernels.specs import StackSpec
from briskmoe.kernels.target import Target


def matrix_units(stack: StackSpec, precision: str, depth: int, target: Target) -> str:
    """mx, fp8 or bf16. With bf16, narrower activations are widened again, so they are only emulated."""
    if precision == "a16":
        return "bf16"
    if target.arch == "gfx950" and stack.format.startswith("mx") and stack.element != "e4m3fnuz":
        return "mx"
    native = "e4m3fnuz" if target.fp8 == torch.float8_e4m3fnuz else "e4m3fn"
    is_exact = stack.element in (native, "e2m1", "int4")
    return "fp8" if precision == "a8" and is_exact and stack.group % depth == 0 else "bf16"
