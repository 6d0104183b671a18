"""Weights and MX scales in the order of the MFMA's lanes. K is padded with zeros to whole units.

codes: [expert, 16-row fragment, 16-byte piece of K, row, byte]. A wave loads four pieces at a time.
MX scales: [expert, four fragments, unit, group of 32 columns, row, fragment]. A lane loads one word.

Gate and up rows alternate. Of each 32, the first fragment has rows 0 to 3, 8 to 11 and so on, and the
second the others, so that a lane's sums are those of 8 adjacent rows. All else keeps its given order.
"""

import torch
from torch.nn.functional import pad

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import Feature, StackSpec

NAME = "mfma"
UNIT = 128  # columns of one scaled MFMA. Weights are padded to whole units, and loaded a unit at a time
_NEGATIVE_ZERO = 0x80


def units_of(stack: StackSpec) -> int:
    return cdiv(stack.columns, UNIT)


def accepts(spec: StackSpec, features: Feature) -> bool:
    if Feature.MFMA not in features:
        return False
    is_scaled = Feature.SCALED_MFMA in features
    elements = ("e4m3fn", "e2m1") if is_scaled else ("e4m3fn", "e4m3fnuz")
    has_units = is_scaled if spec.format.is_mx else spec.group in (0, UNIT)
    # Offsets within one matrix have 31 bits.
    return spec.element in elements and has_units and spec.rows * units_of(spec) * UNIT < 1 << 31


def folds_to_fp8(spec: StackSpec, plain: PackedStack) -> bool:
    return False


def _shuffled(spec: StackSpec, rows: torch.Tensor) -> torch.Tensor:
    if spec.gated:
        rows = rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return rows.unflatten(1, (-1, 4, 2, 4)).transpose(2, 3).flatten(1, 4)


def _unshuffled(spec: StackSpec, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.unflatten(1, (-1, 2, 4, 4)).transpose(2, 3).flatten(1, 4)
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if spec.gated else rows


def pack(spec: StackSpec, plain: PackedStack) -> PackedStack:
    codes, scales, padding = plain.codes, plain.group_scale, -spec.columns % UNIT
    if spec.element == "e4m3fn":
        # MI300 reads these as e4m3fnuz, where negative zero would be NaN.
        codes = codes.masked_fill(codes == _NEGATIVE_ZERO, 0)
    codes = pad(_shuffled(spec, codes), (0, padding * spec.bits // 8))
    codes = codes.unflatten(2, (-1, 16)).unflatten(1, (-1, 16)).transpose(2, 3).contiguous()
    if spec.format.is_mx and scales is not None:
        scales = pad(_shuffled(spec, scales), (0, padding // 32, 0, -spec.rows % 64))
        scales = scales.unflatten(1, (-1, 4, 16)).permute(0, 1, 4, 3, 2).contiguous()
    return plain._replace(codes=codes, group_scale=scales)


def unpack(spec: StackSpec, packed: PackedStack) -> PackedStack:
    codes, scales = packed.codes.transpose(2, 3).flatten(3).flatten(1, 2), packed.group_scale
    codes = _unshuffled(spec, codes[..., : spec.columns * spec.bits // 8])
    if spec.format.is_mx and scales is not None:
        scales = scales.permute(0, 1, 4, 3, 2).flatten(1, 3)[:, : spec.rows, : spec.columns // 32]
        scales = _unshuffled(spec, scales).contiguous()
    return packed._replace(codes=codes.contiguous(), group_scale=scales)
