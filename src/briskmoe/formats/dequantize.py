"""The float32 values that a stack stands for."""

import torch

from briskmoe.formats.elements import INT4_ZERO, decode_e2m1, decode_scale, unpack_nibbles
from briskmoe.formats.groups import apply_scale
from briskmoe.formats.names import FP4_FORMATS, INT4_FORMATS
from briskmoe.formats.stack import WeightStack


def dequantize(stack: WeightStack) -> torch.Tensor:
    """Float32 [E, N, K]."""
    values = _decode(stack)
    if stack.scale is None:
        return values
    if stack.format == "fp8_tensor":
        return _scale_halves(values, stack.scale)
    if stack.format == "fp8_block":
        return values * spread_blocks(decode_scale(stack.scale), values.shape, stack.block, stack.gated)
    values = apply_scale(values, stack.scale)
    return values if stack.global_scale is None else _scale_halves(values, stack.global_scale)


def spread_blocks(scale: torch.Tensor, shape: torch.Size, block: int, gated: bool) -> torch.Tensor:
    """Block scales repeated to `shape`. Gate and up each start a block, and last blocks may be ragged."""
    _, rows, columns = shape
    halves = 2 if gated else 1
    by_row = scale.unflatten(1, (halves, -1)).repeat_interleave(block, 2)[:, :, : rows // halves]
    return by_row.flatten(1, 2).repeat_interleave(block, 2)[:, :, :columns]


def _decode(stack: WeightStack) -> torch.Tensor:
    if stack.format in FP4_FORMATS:
        return decode_e2m1(stack.codes)
    if stack.format not in INT4_FORMATS:
        return stack.codes.float()
    nibbles = unpack_nibbles(stack.codes).float()
    if stack.zero_point is None:
        return nibbles - INT4_ZERO
    groups = nibbles.unflatten(-1, (stack.zero_point.shape[-1], -1))
    return (groups - stack.zero_point.unsqueeze(-1)).flatten(-2)


def _scale_halves(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """`scale` is [E, 1] for whole matrices, or [E, 2] for gate and up."""
    return apply_scale(values.flatten(1), scale).view(values.shape)
