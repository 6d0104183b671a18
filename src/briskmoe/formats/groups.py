"""Quantizers for runs of neighbouring columns. Weights and activations share them.

Each takes [..., K] and returns codes, then scales of shape [..., K / group].
"""

import math

import torch
import torch.nn.functional as F

from briskmoe.formats.elements import (
    E2M1_MAX,
    E8M0_BIAS,
    E8M0_NAN,
    INT4_ZERO,
    decode_scale,
    divide,
    encode_e2m1,
    encode_fp8,
    pack_nibbles,
)

MX_GROUP = 32
NVFP4_GROUP = 16
BLOCK_SIZES = (32, 64, 128)
DEFAULT_BLOCK = 128
SCALE_ROUNDINGS = ("up", "even")
_INT4_MAX = 7
_INT8_MAX = 127
_SMALLEST_INT4_RANGE = 1e-6

Quantized = tuple[torch.Tensor, torch.Tensor]


def _split(values: torch.Tensor, group: int | None) -> torch.Tensor:
    return values.unflatten(-1, (-1, group or values.shape[-1]))


def _peak(groups: torch.Tensor) -> torch.Tensor:
    return groups.abs().amax(-1, keepdim=True)


def scale_for(peak: torch.Tensor, largest: float) -> torch.Tensor:
    """The scale that takes `peak` to `largest`; 1 where that would be zero."""
    scale = divide(peak, largest)
    return scale.masked_fill(scale == 0, 1)


def apply_scale(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Multiplies [..., K] by scales [..., G] that divide K into equal groups."""
    return (values.unflatten(-1, (scale.shape[-1], -1)) * decode_scale(scale).unsqueeze(-1)).flatten(-2)


def spread_blocks(scale: torch.Tensor, shape: torch.Size, block: int, gated: bool) -> torch.Tensor:
    """Block scales repeated to `shape`. Gate and up each start a block, and last blocks may be ragged."""
    _, rows, columns = shape
    halves = 2 if gated else 1
    by_row = scale.unflatten(1, (halves, -1)).repeat_interleave(block, 2)[:, :, : rows // halves]
    return by_row.flatten(1, 2).repeat_interleave(block, 2)[:, :, :columns]


def quantize_fp8(
    values: torch.Tensor, dtype: torch.dtype = torch.float8_e4m3fn, group: int | None = None
) -> Quantized:
    """FP8 with a float32 scale for each `group` columns, or for each row."""
    groups = _split(values.float(), group)
    scale = scale_for(_peak(groups), torch.finfo(dtype).max)
    return encode_fp8(groups / scale, dtype).flatten(-2), scale.squeeze(-1)


def quantize_fp8_matrices(values: torch.Tensor, dtype: torch.dtype) -> Quantized:
    codes, scale = quantize_fp8(values.flatten(1), dtype)
    return codes.view(values.shape), scale


def quantize_fp8_blocks(values: torch.Tensor, dtype: torch.dtype, block: int, gated: bool) -> Quantized:
    halves = values.abs().unflatten(1, (2 if gated else 1, -1))
    padded = F.pad(halves, (0, -halves.shape[3] % block, 0, -halves.shape[2] % block))
    peak = padded.unflatten(3, (-1, block)).amax(4).unflatten(2, (-1, block)).amax(3).flatten(1, 2)
    scale = scale_for(peak, torch.finfo(dtype).max)
    return encode_fp8(values / spread_blocks(scale, values.shape, block, gated), dtype), scale


def _mx_scale(peak: torch.Tensor, largest: float, rounding: str) -> torch.Tensor:
    if rounding == "up":
        fraction, exponent = torch.frexp(divide(peak, largest))
        biased = torch.where(fraction == 0, 0, exponent - (fraction == 0.5).int() + E8M0_BIAS)
    else:
        # Round the peak to one mantissa bit (compressed-tensors does so for MXFP8 too),
        # then give it the element's top exponent.
        biased = ((peak.view(torch.int32) + (1 << 21)) >> 23) - int(math.log2(largest))
    return torch.where(peak.isfinite(), biased.clamp(0, E8M0_NAN - 1), E8M0_NAN).to(torch.uint8)


def quantize_mxfp8(
    values: torch.Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    rounding: str = "up",
    group: int = MX_GROUP,
) -> Quantized:
    groups = _split(values.float(), group)
    scale = _mx_scale(_peak(groups), torch.finfo(dtype).max, rounding)
    return encode_fp8(groups / decode_scale(scale), dtype).flatten(-2), scale.squeeze(-1)


def quantize_mxfp4(values: torch.Tensor, rounding: str = "up") -> Quantized:
    groups = _split(values.float(), MX_GROUP)
    scale = _mx_scale(_peak(groups), E2M1_MAX, rounding)
    return encode_e2m1((groups / decode_scale(scale)).flatten(-2)), scale.squeeze(-1)


def quantize_nvfp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, torch.Tensor]:
    """Of [E, N, K]: codes, group scales, no zero points, and a global scale for each matrix."""
    whole = scale_for(_peak(values.flatten(1)).float(), E2M1_MAX * torch.finfo(torch.float8_e4m3fn).max)
    groups = _split(values.float(), NVFP4_GROUP)
    scale = encode_fp8(divide(_peak(groups).squeeze(-1), E2M1_MAX) / whole[..., None], torch.float8_e4m3fn)
    step = (scale.float() * whole[..., None]).unsqueeze(-1)
    return encode_e2m1((groups / step.masked_fill(step == 0, 1)).flatten(-2)), scale, None, whole


def _encode_int4(levels: torch.Tensor) -> torch.Tensor:
    return pack_nibbles((levels.clamp(-_INT4_MAX, _INT4_MAX) + INT4_ZERO).to(torch.uint8))


def quantize_int4_rows(values: torch.Tensor, truncate: bool = False) -> Quantized:
    values = values.float()
    scale = scale_for(_peak(values), _INT4_MAX)
    levels = values / scale
    return _encode_int4(levels.trunc() if truncate else levels.round()), scale


def quantize_int4_groups(
    values: torch.Tensor, group: int, zero_points: bool = False
) -> tuple[torch.Tensor, ...]:
    """Scales have the dtype of `values`, and the codes fit them as they are stored. Zero stays exact."""
    if not zero_points:
        groups = _split(values, group)
        scale = divide(_peak(groups).clamp_min(_SMALLEST_INT4_RANGE), _INT4_MAX)
        return _encode_int4((groups / scale).round().flatten(-2)), scale.squeeze(-1)
    nibbles, scale, zero_point = _quantize_unsigned(values, group, 15)
    return pack_nibbles(nibbles), scale, zero_point


def quantize_int8(
    values: torch.Tensor, group: int | None = None, zero_points: bool = False
) -> tuple[torch.Tensor, ...]:
    """As `quantize_int4_groups`, in int8. With no `group`, a row has one scale."""
    if zero_points:
        codes, scale, zero_point = _quantize_unsigned(values, group, 255)
        return (codes ^ 0x80).view(torch.int8), scale, (zero_point ^ 0x80).view(torch.int8)
    groups = _split(values.float(), group)
    scale = divide(_peak(groups), _INT8_MAX).to(values.dtype)
    scale = scale.masked_fill(scale == 0, 1)
    codes = (groups / scale).round().clamp(-_INT8_MAX, _INT8_MAX).to(torch.int8)
    return codes.flatten(-2), scale.squeeze(-1)


def _quantize_unsigned(values: torch.Tensor, group: int | None, largest: int) -> tuple[torch.Tensor, ...]:
    """Codes and zero points from 0 to `largest`."""
    groups = _split(values.float(), group)
    low = groups.amin(-1, keepdim=True).clamp_max(0)
    high = groups.amax(-1, keepdim=True).clamp_min(0)
    step = divide(high, largest) - divide(low, largest)  # high - low could overflow
    scale = step.clamp_min(_SMALLEST_INT4_RANGE / _INT4_MAX).to(values.dtype)
    zero_point = (-low / scale).round().clamp(0, largest)
    codes = ((groups / scale).round() + zero_point).clamp(0, largest).to(torch.uint8)
    return codes.flatten(-2), scale.squeeze(-1), zero_point.squeeze(-1).to(torch.uint8)
