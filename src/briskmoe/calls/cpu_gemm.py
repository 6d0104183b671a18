"""The GEMMs of CPU tensors, on row-major or borrowed weights.

PyTorch converts FP8 one value at a time. So codes are shifted into the bits of a float16, which it converts
with vector instructions, and a few rows are decoded at once, into buffers that stay in the cache.
"""

import functools
import math

import torch
import torch.nn.functional as F

from briskmoe.checks.sizes import cdiv
from briskmoe.formats.elements import INT4_ZERO, decode_scale
from briskmoe.formats.reference import runs_of
from briskmoe.kernels.layouts import strided
from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import StackSpec

_VALUES_AT_ONCE = 1 << 20
# Two to the difference between float16's exponent bias and the element's.
_FACTORS = {"e4m3fn": 2.0**8, "e4m3fnuz": 2.0**7, "e2m1": 2.0**14}
# Elsewhere, widening the weights is faster than a bf16 GEMM, from two rows on.
_HAS_FAST_BF16 = torch.backends.cpu.get_cpu_capability() == "AVX512"


class CpuGemm:
    """A `Multiply`. Each call of the layer makes its own, so that threads share no buffer."""

    def __init__(self, spec: StackSpec, packed: PackedStack, dtype: torch.dtype) -> None:
        self.spec, self.packed = spec, packed
        self.is_bf16 = dtype == torch.bfloat16 and spec.element == "bf16"
        where = spec.where
        # Gate and up are multiplied in the order in which they lie, which spares a copy.
        self.alternate = spec.gated and where.codes.half < where.codes.row.strides[-1]
        self.row_scale = strided.by_row(spec, packed.row_scale, where.row_scale)

    def __call__(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        if self.spec.element == "fp32" or (self.is_bf16 and (_HAS_FAST_BF16 or _are_distinct(experts))):
            runs = runs_of(x.bfloat16() if self.is_bf16 else x, experts)
            z = torch.cat([F.linear(rows, self._codes_of(expert)) for expert, rows in runs]).float()
        else:
            z = torch.cat([self._decode_and_multiply(rows, expert) for expert, rows in runs_of(x, experts)])
        if self.alternate:
            z = z.view(len(x), -1, 2).mT.flatten(1)
        if factor := _FACTORS.get(self.spec.element):
            z *= factor
        return z if self.row_scale is None else z.mul_(self.row_scale[experts])

    def _codes_of(self, expert: int) -> torch.Tensor:
        if not self.spec.is_borrowed:  # at one token, the general views would take a tenth of the time
            return self.packed.codes[expert]
        codes = strided.codes_of(self.spec, self.packed, slice(expert, expert + 1))
        return (codes.transpose(1, 2) if self.alternate else codes).flatten(0, 2)

    def _by_group(self, tensor: torch.Tensor | None, expert: int) -> torch.Tensor | None:
        if self.spec.is_borrowed:
            tensor, expert = strided.by_group(self.spec, tensor, slice(expert, expert + 1)), 0
        return None if tensor is None else tensor[expert]

    @functools.cached_property
    def _buffers(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Some rows as 16 bits, and as float32 by group and by column. A row's last group may be ragged."""
        spec, new = self.spec, self.packed.codes.new_empty
        rows, group = min(cdiv(_VALUES_AT_ONCE, spec.columns), spec.rows), spec.group or spec.columns
        groups = new((rows, cdiv(spec.columns, group), group), dtype=torch.float32)
        return new((rows, spec.columns), dtype=torch.int16), groups, groups.flatten(1)[:, : spec.columns]

    @functools.cached_property
    def _scale_rows(self) -> tuple[torch.Tensor, ...]:
        """For each row of each bufferful, its row of scales."""
        spec = self.spec
        blocks = torch.arange(spec.outputs, device="cpu") // spec.group_rows
        halves = [blocks, blocks + cdiv(spec.outputs, spec.group_rows)][: spec.halves]
        return torch.stack(halves, int(self.alternate)).flatten().split(len(self._buffers[0]))

    def _decode_and_multiply(self, x: torch.Tensor, expert: int) -> torch.Tensor:
        by_group = [
            self._by_group(each, expert) for each in (self.packed.group_scale, self.packed.zero_point)
        ]
        chunks = zip(self._codes_of(expert).split(len(self._buffers[0])), self._scale_rows)
        return torch.cat([_multiply(x, self._decode(*chunk, *by_group)) for chunk in chunks], 1)

    def _decode(
        self,
        codes: torch.Tensor,
        scale_rows: torch.Tensor,
        scale: torch.Tensor | None,
        zero_point: torch.Tensor | None,
    ) -> torch.Tensor:
        """Some rows' weights, without the element's factor and the row scale."""
        spec, (bits, groups, values) = self.spec, self._buffers
        if len(codes) < len(bits):
            bits, groups, values = bits[: len(codes)], groups[: len(codes)], values[: len(codes)]
        if spec.bits == 16:
            values.copy_(codes)
        elif spec.element == "int8":
            values.copy_(codes.view(torch.int8))
        elif spec.bits == 8 and _has_nan(codes, spec.element):
            values.copy_(codes.view(spec.fp8)).div_(_FACTORS[spec.element])
        elif spec.bits == 8:
            values.copy_(_fp8_as_half(codes, bits))
        elif spec.element == "e2m1":
            values.copy_(_e2m1_as_half(codes, bits))
        elif zero_point is None:
            values.copy_(_nibbles(codes, bits).sub_(INT4_ZERO))
        else:
            values.copy_(_nibbles(codes, bits))
        if zero_point is not None:  # those of INT4 read the same with a sign
            groups -= zero_point.view(torch.int8).index_select(0, scale_rows).float().unsqueeze(2)
        if scale is not None:
            groups *= _as_float(scale.index_select(0, scale_rows), spec.scale_dtype).unsqueeze(2)
        return values


def _multiply(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """MKL spreads a thin GEMM badly. In a batch, each core multiplies the rows that it has just decoded."""
    parts = math.gcd(len(weights), torch.get_num_threads())
    by_part = torch.bmm(x.expand(parts, -1, -1), weights.unflatten(0, (parts, -1)).mT)
    return by_part.transpose(0, 1).flatten(1)


def _are_distinct(experts: torch.Tensor) -> bool:
    return len(experts.unique_consecutive()) == len(experts)


def _has_nan(codes: torch.Tensor, element: str) -> bool:
    if element == "e4m3fnuz":
        return int(codes.view(torch.int8).amin()) == -128
    return int(codes.amax()) == 255 or int(codes.view(torch.int8).amax()) == 127


def _fp8_as_half(codes: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    """Sign extension fills the two top bits. The second is float16's highest exponent bit, and is cleared."""
    return bits.copy_(codes.view(torch.int8)).mul_(1 << 7).bitwise_and_(~0x4000).view(torch.float16)


def _e2m1_as_half(codes: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    """Each nibble goes to the top of its 16 bits. The sign stays there; the rest moves to bits 9 to 11."""
    bits.view(torch.int32).copy_(codes).mul_(1 << 12 | 1 << 24)
    return bits.bitwise_right_shift_(3).bitwise_and_(~0x71FF).view(torch.float16)


def _nibbles(codes: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    bits.view(torch.int32).copy_(codes).mul_(1 | 1 << 12)
    return bits.bitwise_and_(15)


def _as_float(scale: torch.Tensor, dtype: str) -> torch.Tensor:
    if dtype != "float8_e4m3fn":
        return decode_scale(scale)
    return _fp8_as_half(scale, torch.empty_like(scale, dtype=torch.int16)).float().mul_(_FACTORS["e4m3fn"])
