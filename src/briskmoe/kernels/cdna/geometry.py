"""A CDNA GEMM as it is compiled: what follows from its tile, its formats and the card."""

from dataclasses import dataclass, replace

from briskmoe.checks.sizes import cdiv, power_of_two
from briskmoe.kernels.layouts.mfma import UNIT, units_of
from briskmoe.specs import GROUPED, SMALL_BATCH, CallSpec, Gemm, LayerSpec, Plan, Target, gemms_of

FRAGMENT = 16  # rows of one MFMA operand
LANES = 64
_BITS = {"a16": 16, "a8": 8, "a4": 4}


def intermediate_scales(precision: str, arch: str, static: bool) -> str:
    """What shares a scale: everything (`static`), a `unit` of a row, or an `mx` group, which has an E8M0."""
    if precision == "a16":
        return ""
    if precision == "a8" and static:
        return "static"
    return "mx" if arch == "gfx950" else "unit"


@dataclass(frozen=True)
class Geometry(Gemm):
    arch: str = ""
    chiplets: int = 1
    input_scales: str = ""  # `row`, or as `intermediate_scales` names them
    output_scales: str = ""

    @property
    def units(self) -> int:
        return units_of(self.stack)

    @property
    def is_mx(self) -> bool:
        return self.stack.format.is_mx

    @property
    def has_block_scales(self) -> bool:
        return self.stack.format.has_blocks

    @property
    def pairs_halves(self) -> bool:
        """Of two fragments, one is 16 gate rows and the other their up rows, which are whole tiles."""
        return self.stack.is_borrowed and self.stack.gated and self.fragments > 1

    @property
    def is_halved(self) -> bool:
        """The card reads an e4m3fn code as the e4m3fnuz code of half its value."""
        return self.arch == "gfx942" and self.stack.element == "e4m3fn"

    @property
    def loops_over_n(self) -> bool:
        """With one stage, all of K is one step: the activations stay in place while the rows go by."""
        return self.tile.stages == 1

    @property
    def waves_n(self) -> int:
        return self.tile.warps // self.tile.split_k

    @property
    def pass_n(self) -> int:
        """Rows that the program multiplies at a time."""
        return 2 * FRAGMENT * self.waves_n if self.loops_over_n else self.tile.block_n

    @property
    def passes_in_flight(self) -> int:
        """At least two units are, so that one loads while another is multiplied."""
        return 2 if self.units == 1 else 1

    @property
    def fragments(self) -> int:
        """Of one wave."""
        return self.pass_n // self.waves_n // FRAGMENT

    @property
    def blocks_n(self) -> int:
        return cdiv(self.stack.rows, self.tile.block_n)

    @property
    def is_ragged(self) -> bool:
        return self.stack.rows % self.tile.block_n != 0

    @property
    def halves(self) -> int:
        return 2 if self.stack.gated else 1

    @property
    def input_bits(self) -> int:
        return _BITS[self.precision]

    @property
    def unit_bytes(self) -> int:
        """Of one row of activations."""
        return UNIT * self.input_bits // 8

    @property
    def step_units(self) -> int:
        return self.tile.block_k // UNIT

    @property
    def stages_scales(self) -> bool:
        """The activations' scales change along K, and so go through LDS with them."""
        return self.input_scales == "mx" or (self.input_scales == "unit" and self.units > 1)

    @property
    def is_epilogue_bound(self) -> bool:
        """With K in one unit on gfx942, a result takes one MFMA, and scaling and rounding it take longer.

        So the sum applies the slot's scale, and the result is rounded by its one multiplication.
        """
        is_plain = self.output_precision == "a16" and not self.stack.bias_dtype
        return self.input_scales == "unit" and self.units == 1 and is_plain

    @property
    def exponents_pitch(self) -> int:
        """Of the activations' E8M0 scales. The intermediate's are padded, to load them as words."""
        return 4 * self.units if self.role == "down" else self.stack.columns // 32

    @property
    def copies_async(self) -> bool:
        """gfx950 loads straight into LDS, if every lane has 16 bytes to load."""
        return self.arch == "gfx950" and self.tile.block_m * self.unit_bytes >= 16 * LANES * self.tile.warps

    @property
    def registers(self) -> int:
        """A lane's limit, for 4, 3 or 2 waves on a SIMD. Without one, LLVM moves the sums to AGPRs."""
        if self.tile.warps == 8:
            return 0  # two of them share a SIMD, which is a limit already
        if self.path == GROUPED:
            return 256
        unit = 16 + self.fragments * self.stack.bits + 2  # activations, codes and scales
        unit += (self.fragments - 1) * (self.stack.is_borrowed and self.is_mx)
        in_flight = max(self.units, 2) if self.loops_over_n else self.tile.stages
        needed = in_flight * unit + 12 * self.fragments + 48
        return next((count for count in (128, 168) if needed <= count), 256)

    @property
    def lds_bytes(self) -> int:
        """An upper bound."""
        tile = self.tile
        if self.path != GROUPED:
            return 4 * tile.block_m * tile.block_n * tile.split_k * (tile.split_k > 1)
        buffers = self.units if self.loops_over_n else min(2 * self.step_units, self.units)
        staged = buffers * tile.block_m * (self.unit_bytes + 4 * self.stages_scales)
        return max(staged, 4 * tile.block_m * tile.warps * self.fragments)


def geometries_of(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> tuple[Geometry, ...]:
    capacity = power_of_two(max(call.slots, LANES)) if plan.path == SMALL_BATCH else 0
    up, *others = (
        Geometry(**vars(gemm), arch=target.arch, chiplets=target.chiplets)
        for gemm in gemms_of(layer, call, plan, target, capacity)
    )
    if layer.is_dense:
        by_unit = call.x_dtype == target.fp8 and UNIT < UNIT * call.scale_groups == up.stack.columns
        return (replace(up, input_scales="unit" if by_unit else "row"),)
    (down,) = others
    between = intermediate_scales(down.precision, target.arch, layer.static_scales)
    up = replace(up, input_scales={"a16": "", "a8": "row", "a4": "mx"}[up.precision], output_scales=between)
    if plan.atomic:
        down = replace(down, weighted=not layer.weight_on_input, output_precision="sum")
    return up, replace(down, input_scales=between, capacity=0)
