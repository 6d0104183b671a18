"""The float32 values that a stack stands for."""

import torch

from briskmoe.formats.elements import INT4_ZERO, decode_e2m1, decode_scale, unpack_nibbles
from briskmoe.formats.groups import apply_scale, spread_blocks
from briskmoe.formats.stack import WeightStack


def dequantize(stack: WeightStack) -> torch.Tensor:
    """Float32 [E, N, K]."""
    values = _decode(stack)
    if stack.scale is None:
        return values
    if stack.format.scaling == "matrix":
        return _scale_halves(values, stack.scale)
    if stack.format.has_blocks:
        return values * spread_blocks(decode_scale(stack.scale), values.shape, stack.block, stack.gated)
    values = apply_scale(values, stack.scale)
    return values if stack.global_scale is None else _scale_halves(values, stack.global_scale)


def _decode(stack: WeightStack) -> torch.Tensor:
    if stack.element == "e2m1":
        return decode_e2m1(stack.codes)
    is_int4 = stack.element == "int4"
    values = (unpack_nibbles(stack.codes) if is_int4 else stack.codes).float()
    if stack.zero_point is None:
        return values - INT4_ZERO if is_int4 else values
    groups = values.unflatten(-1, (stack.zero_point.shape[-1], -1))
    return (groups - stack.zero_point.unsqueeze(-1)).flatten(-2)


def _scale_halves(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """`scale` is [E, 1] for whole matrices, or [E, 2] for gate and up."""
    return apply_scale(values.flatten(1), scale).view(values.shape)
