"""Weights in the order of NVIDIA tensor cores' registers. docs/kernels.md draws it.

A fragment is the 16 rows of one MMA. Lane 4g + q of a warp holds its rows g and g + 8 ("halves" 0 and 1), and
of every 32 columns the eight from 8q. Codes are int32 [E, fragments, units, 32 lanes × 4 words].

Group scales are int32 [E, steps of 128 columns, fragments, words], where each g has its scales in the order
(half, group). Powers of two and block scales are relative to their row's largest, which is the row scale.
"""

import torch
import torch.nn.functional as F

from briskmoe.checks.sizes import cdiv
from briskmoe.formats.elements import pack_nibbles, unpack_nibbles
from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import Feature, StackSpec

NAME = "fragments"
STEP = 128  # columns; the codes are padded to a whole number of steps
LARGEST_EXPONENT = 254  # what a row's largest e8m0 scale becomes
INTEGER_SHORTFALL = 40  # decoded integer weights are too small by this power of two
FP8_SPAN = 11  # e2m1 × 2^-n is an e4m3 number up to this n
_MXFP8_SPAN = 15  # the exponents of e4m3
_LEAST_FOLDED_PEAK = 0x48  # 4.0, beside which the 2^-7 that folding can take is a bf16's rounding
_SMALLEST_BLOCK_RATIO = 2.0**-30  # the accumulator is divided by block scales, and must not overflow

# The split of a row's columns, and where those axes go after (expert, fragment, half, g), for each width.
_COLUMN_ORDER = {
    16: ((4, 2, 2, 2), (0, 1, 4, 6, 3, 5, 7, 2, 8)),  # (q, unit, word, pair)
    8: ((4, 4, 2), (0, 1, 4, 3, 5, 7, 2, 6)),  # (q, byte, word)
    4: ((2, 4, 4, 2), (0, 1, 4, 3, 6, 5, 2, 8, 7)),  # (group, q, nibble, half of the word)
}
_INT8_ORDER = (4, 2, 4), (0, 1, 4, 3, 5, 6, 2, 7)  # (q, word, byte), so that one word holds both of a pair


def accepts(spec: StackSpec, features: Feature) -> bool:
    if (
        Feature.MMA not in features
        or spec.outputs % 32
        or (spec.zero_points and spec.scale_dtype == "float32")
    ):
        return False
    if spec.format.has_blocks:
        return spec.group % STEP == 0
    return spec.group in (16, 32, 64) or spec.group % STEP == 0


def steps_of(spec: StackSpec) -> int:
    return cdiv(spec.columns, STEP)


def scale_words(spec: StackSpec) -> int:
    """How many words of scales a lane has for one step of one fragment."""
    if not spec.group:
        return 0
    if spec.format.has_blocks:
        return 2
    size = 4 if spec.zero_points else getattr(torch, spec.scale_dtype).itemsize
    return 2 * size * (STEP // min(spec.group, STEP)) // 4


def pack(spec: StackSpec, plain: PackedStack) -> PackedStack:
    codes = unpack_nibbles(plain.codes) if spec.bits == 4 else plain.codes
    codes = _into_fragments(spec, _flip_int8(spec, F.pad(codes, (0, -spec.columns % STEP))))
    split, order = _column_order(spec)
    codes = codes.unflatten(4, (-1, *split)).permute(order).flatten(2)
    codes = pack_nibbles(codes) if spec.bits == 4 else codes
    codes = codes.view(torch.int32).unflatten(2, (-1, 128))
    if plain.group_scale is None:
        return plain._replace(codes=codes)
    given = plain.group_scale
    if plain.zero_point is not None:
        given = _with_offsets(given, _flip_int8(spec, plain.zero_point))
    row_scale, relative = _factor(spec, _for_each_row_and_step(spec, given))
    scales = _into_fragments(spec, relative).unflatten(4, (steps_of(spec), -1))
    scales = scales[:, :, :, :1] if spec.format.has_blocks else scales
    words = scales.permute(0, 4, 1, 3, 2, 5).flatten(3).contiguous().view(torch.int32)
    return PackedStack(codes, plain.row_scale if row_scale is None else row_scale, words, None, None)


def unpack(spec: StackSpec, packed: PackedStack) -> PackedStack:
    codes = packed.codes.flatten(2).view(torch.int16 if spec.bits == 16 else torch.uint8)
    codes = unpack_nibbles(codes) if spec.bits == 4 else codes
    split, order = _column_order(spec)
    sizes = (*codes.shape[:2], 2, 8, -1, *split)
    codes = codes.reshape([sizes[axis] for axis in order])
    codes = codes.permute([order.index(axis) for axis in range(len(order))]).flatten(4)
    codes = _flip_int8(spec, _out_of_fragments(spec, codes)[..., : spec.columns]).contiguous()
    codes = pack_nibbles(codes) if spec.bits == 4 else codes
    if packed.group_scale is None:
        return packed._replace(codes=codes)
    is_block = spec.format.has_blocks
    dtype = torch.uint8 if spec.format.has_global_scale else getattr(torch, spec.scale_dtype)
    scales = packed.group_scale.view(
        torch.int32 if spec.zero_points else torch.float32 if is_block else dtype
    )
    scales = scales.unflatten(3, (1 if is_block else 8, 2, -1)).permute(0, 2, 4, 3, 1, 5).flatten(4)
    scales = _unfactor(spec, packed.row_scale, _out_of_fragments(spec, scales.expand(-1, -1, -1, 8, -1)))
    scales = scales[..., :: max(1, spec.group // STEP)][..., : cdiv(spec.columns, spec.group)]
    scales = scales.unflatten(1, (-1, spec.outputs))[:, :, :: spec.group_rows].flatten(1, 2)
    if spec.zero_points:
        scales, offsets = scales[..., None].contiguous().view(torch.int16).unbind(-1)
        zero_point = (offsets.view(torch.bfloat16) * -(2.0**INTEGER_SHORTFALL)).to(torch.uint8)
        return PackedStack(codes, None, scales.contiguous().view(dtype), _flip_int8(spec, zero_point), None)
    return PackedStack(
        codes, packed.row_scale if spec.format.has_global_scale else None, scales.contiguous(), None, None
    )


def from_row(packed: PackedStack, first: int) -> PackedStack:
    """Views that leave out each expert's rows before `first`, a multiple of 32, in a stack without gates."""
    codes, row_scale, group_scale, _, bias = packed
    row_scale, bias = (None if each is None else each[:, first:] for each in (row_scale, bias))
    group_scale = None if group_scale is None else group_scale[:, :, first // 16 :]
    return PackedStack(codes[:, first // 16 :], row_scale, group_scale, None, bias)


def folds_to_fp8(spec: StackSpec, plain: PackedStack) -> bool:
    """Whether the FP8 tensor cores can multiply these values. Meta tensors are taken to be usual."""
    if plain.group_scale is None:
        return spec.element in ("e4m3fn", "int4")
    if spec.element not in ("e2m1", "e4m3fn") or spec.format.has_global_scale:
        return False
    if plain.codes.is_meta:
        return True
    _, relative = _factor(spec, plain.group_scale)
    if spec.format.has_blocks:
        return bool((relative >= _SMALLEST_BLOCK_RATIO).all())
    if spec.bits == 8:
        drop = LARGEST_EXPONENT - relative.int()
        peak = (plain.codes & 0x7F).unflatten(2, (-1, spec.group)).amax(3)
        keeps_peak = (drop == 0) | (peak == 0) | (peak - 8 * drop >= _LEAST_FOLDED_PEAK)
        return bool((keeps_peak & (drop <= _MXFP8_SPAN)).all())
    is_zero = (plain.codes.view(torch.int32) & 0x77777777).unflatten(2, (-1, 4)).amax(3) == 0
    return bool((is_zero | (relative >= LARGEST_EXPONENT - FP8_SPAN)).all())


def _column_order(spec: StackSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return _INT8_ORDER if spec.element == "int8" else _COLUMN_ORDER[spec.bits]


def _flip_int8(spec: StackSpec, values: torch.Tensor) -> torch.Tensor:
    """Between two's complement and an offset of 128, which decodes as INT4's offset of 8 does."""
    return values ^ 0x80 if spec.element == "int8" else values


def _into_fragments(spec: StackSpec, matrix: torch.Tensor) -> torch.Tensor:
    """[E, N, C] as [E, fragments, half, g, C]. In two fragments, a lane's rows give adjacent outputs."""
    if spec.gated:
        return matrix.unflatten(1, (2, -1, 8, 2)).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
    return matrix.unflatten(1, (-1, 8, 2, 2)).permute(0, 1, 3, 4, 2, 5).flatten(1, 2)


def _out_of_fragments(spec: StackSpec, fragments: torch.Tensor) -> torch.Tensor:
    order = (0, 3, 1, 4, 2, 5) if spec.gated else (0, 1, 4, 2, 3, 5)
    return fragments.unflatten(1, (-1, 2)).permute(order).flatten(1, 4)


def _for_each_row_and_step(spec: StackSpec, scales: torch.Tensor) -> torch.Tensor:
    """Repeat scales that span several rows or steps, and repeat the last into the padding."""
    span = min(spec.group, STEP)
    columns = torch.arange(0, steps_of(spec) * STEP, span, device=scales.device).clamp_max(spec.columns - 1)
    rows = torch.arange(spec.outputs, device=scales.device) // spec.group_rows
    halves = scales[..., columns // spec.group].unflatten(1, (spec.rows // spec.outputs, -1))
    return halves[:, :, rows].flatten(1, 2)


def _with_offsets(scales: torch.Tensor, zero_points: torch.Tensor) -> torch.Tensor:
    """A word for each group: its 16-bit scale, then its zero point as a bf16 to add to decoded codes."""
    offsets = zero_points.bfloat16() * -(2.0**-INTEGER_SHORTFALL)
    return torch.stack((scales.view(torch.int16), offsets.view(torch.int16)), -1).view(torch.int32)[..., 0]


def _factor(spec: StackSpec, scales: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
    """A power of two for each row, and the scales relative to it."""
    if spec.format.is_integer or spec.format.has_global_scale:
        return None, scales
    if spec.scale_dtype == "uint8":
        top = scales.amax(2, keepdim=True).int().clamp_min(1)
        relative = (scales + (LARGEST_EXPONENT - top)).clamp_min(0)
        if spec.format.has_blocks:
            return _power_of_two(top)[..., 0], torch.exp2((relative - LARGEST_EXPONENT).float())
        return _power_of_two(top)[..., 0], relative.to(torch.uint8)
    top = _power_of_two((scales.abs().amax(2, keepdim=True).view(torch.int32) >> 23).clamp(1, 254))
    return top[..., 0], scales / top


def _unfactor(spec: StackSpec, row_scale: torch.Tensor | None, relative: torch.Tensor) -> torch.Tensor:
    if row_scale is None or spec.format.has_global_scale:
        return relative
    if spec.scale_dtype != "uint8":
        return relative * row_scale[..., None]
    if spec.format.has_blocks:
        relative = relative.log2().round().clamp_min(-LARGEST_EXPONENT).int() + LARGEST_EXPONENT
    top = row_scale.view(torch.int32)[..., None] >> 23
    return (relative + (top - LARGEST_EXPONENT)).clamp_min(0).to(torch.uint8)


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    return (exponent << 23).view(torch.float32)
