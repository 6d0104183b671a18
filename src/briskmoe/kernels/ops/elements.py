"""Narrow number formats on the device, by integer arithmetic where not every GPU has the type."""

import triton
import triton.language as tl

from briskmoe.kernels.operands import Activations


@triton.jit
def split_nibbles(codes: tl.tensor) -> tl.tensor:
    return tl.interleave(codes & 15, codes >> 4)


@triton.jit
def decode_fp8(codes: tl.tensor, IS_FNUZ: tl.constexpr) -> tl.tensor:
    bits = codes.to(tl.uint16)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * (128.0 if IS_FNUZ else 256.0)


@triton.jit
def decode_e2m1(nibbles: tl.tensor) -> tl.tensor:
    bits = nibbles.to(tl.uint16)
    return ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def decode_e8m0(exponents: tl.tensor) -> tl.tensor:
    return tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def scale_groups(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """[R, C] × [R, G], where each scale serves C / G adjacent columns."""
    grouped = tl.reshape(values, [values.shape[0], scales.shape[1], values.shape[1] // scales.shape[1]])
    return tl.reshape(grouped * scales[:, :, None], values.shape)


@triton.constexpr_function
def _largest(fp8: tl.dtype) -> float:
    return 240.0 if fp8.is_fp8e4b8() else 448.0


@triton.jit
def fp8_scale(magnitude: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    return tl.maximum(magnitude, 1e-30) / _largest(FP8)


@triton.jit
def encode_fp8(values: tl.tensor, scale: tl.tensor, FP8: tl.constexpr, VIA_FP16: tl.constexpr) -> tl.tensor:
    """`VIA_FP16` allows for sm_89, where Triton truncates to fp16 first."""
    scaled = tl.clamp(values * (1.0 / scale)[:, None], -_largest(FP8), _largest(FP8), tl.PropagateNan.ALL)
    if VIA_FP16:  # rounded to odd, a value just past a tie stays past it
        bits = scaled.to(tl.int32, bitcast=True)
        scaled = ((bits | (bits & 0x1FFF) + 0x1FFF) & ~0x1FFF).to(tl.float32, bitcast=True)
    return scaled.to(FP8)


@triton.jit
def largest_bits(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest magnitude as an integer, so that a NaN is the largest."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS)


@triton.jit
def mx_exponent(largest: tl.tensor) -> tl.tensor:
    """Of MXFP4, rounded up. 6 is 1.5 × 2², so a mantissa above 1.5 carries."""
    return tl.where(largest >= 0x7F800000, 255, tl.maximum(((largest + 0x3FFFFF) >> 23) - 2, 1))


@triton.jit
def _encode_e2m1(groups: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    size = tl.abs(groups) * decode_e8m0(254 - exponents)[:, :, None]
    nibbles = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return nibbles + (size > 2.5) + (size >= 3.5) + (size > 5.0) + tl.where(groups < 0, 8, 0)


@triton.jit
def encode_mxfp4(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[R, C] as codes [R, C / 2] and exponents [R, C / 32]."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    groups = tl.reshape(values, [ROWS, COLUMNS // 32, 32])
    exponents = mx_exponent(largest_bits(groups, 2))
    nibbles = _encode_e2m1(groups, exponents)
    even, odd = tl.split(tl.reshape(nibbles, [ROWS, COLUMNS // 2, 2]))
    return (even | odd << 4).to(tl.uint8), exponents.to(tl.uint8)


@triton.jit
def store_mxfp4(
    out: Activations,
    values: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Quantize `values` into the columns from `first` of activations that are `WIDTH` wide."""
    codes, exponents = encode_mxfp4(values)
    byte = first // 2 + tl.arange(0, codes.shape[1])[None, :]
    tl.store(out.data + row[:, None] * (WIDTH // 2) + byte, codes, is_row[:, None] & (byte < WIDTH // 2))
    group = first // 32 + tl.arange(0, exponents.shape[1])[None, :]
    is_group = is_row[:, None] & (group < WIDTH // 32)
    tl.store(out.scales + row[:, None] * (WIDTH // 32) + group, exponents, is_group)


@triton.jit
def store_mxfp4_words(
    out: Activations,
    values: tl.tensor,
    top: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """As `store_mxfp4`, for NVIDIA's block-scaled MMA, with a byte for each column.

    Eight columns are a word of codes, even columns first, and a word with their group's scale over the row's
    `top` exponent: as e8m0, and times 2^8 as e4m3, which reaches down to 2^-14.
    """
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1] // 32
    groups = tl.reshape(values, [ROWS, GROUPS, 32])
    drops = tl.minimum(top[:, None] - mx_exponent(largest_bits(groups, 2)), 14)
    nibbles = tl.reshape(_encode_e2m1(groups, top[:, None] - drops), [ROWS, GROUPS, 4, 8])
    column = tl.arange(0, 8)[None, None, None, :]
    codes = tl.sum(nibbles << column // 2 * 4 + column % 2 * 16, 3)
    scales = tl.broadcast_to((127 - drops | 15 - drops << 11)[:, :, None], codes.shape)
    word = first // 4 + tl.arange(0, 8 * GROUPS)[None, :]
    address = out.data.to(tl.pointer_type(tl.int32)) + row[:, None] * (WIDTH // 4) + word  # type: ignore[call-overload]
    words = tl.reshape(tl.join(codes, scales), [ROWS, 8 * GROUPS])
    tl.store(address, words, is_row[:, None] & (word < WIDTH // 4))
