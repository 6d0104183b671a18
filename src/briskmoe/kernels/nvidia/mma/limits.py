"""What the `mma.sync` GEMMs can take, and the registers that they need. It imports without Triton."""

from briskmoe.checks.sizes import cdiv, power_of_two, round_up
from briskmoe.kernels.layouts import fragments as layout
from briskmoe.kernels.layouts.fragments import STEP, scale_words, steps_of
from briskmoe.specs import Feature, LayerSpec, Plan, StackSpec, Stage, Target, Tile, interpreting

_LAUNCH_BYTES = 6 << 20  # what memory delivers between one kernel's last load and the next one's first result
_REGISTERS_PER_LANE = 2048  # of an SM, shared among its warps
PREFILL_BLOCK_MS, TOKEN_STAGES = (16, 32, 64, 96), 2


def sums_in_down_gemm(plan: Plan) -> bool:
    return plan.schedule in ("mma.direct", "mma.small_batch_summed")


def run_columns(stack: StackSpec) -> int:
    """How many adjacent columns a lane has."""
    return 8 if stack.layout == layout.NAME else 128 // stack.bits


def run_distance(stack: StackSpec) -> int:
    """Words from one 16 bytes of an unpacked row to the next, or 0 if it does not lie in such runs."""
    codes, items = stack.where.codes, 8 if stack.bits == 16 else 16
    *outer, inner = codes.column.strides
    if inner != 1 or any(each % items for each in (codes.expert, codes.half, *codes.row.strides, *outer)):
        return 0
    return 4 if not outer else 4 * outer[0] // items * (codes.column.sizes[1:] == (items,))


def why_not_in_place(layer: LayerSpec) -> str | None:
    """Of weights in another layout than fragments."""
    for stack in (each for each in layer.stacks if each.layout != layout.NAME):
        groups = {"bf16": (0,), "fp16": (0,), "e4m3fn": (0, STEP), "e4m3fnuz": (0, STEP), "e2m1": (32,)}
        if stack.group not in groups.get(stack.element, ()) or interpreting():
            return "of unpacked weights it reads 16 bits, MXFP4, and FP8 by tensor, row or block of 128"
        row_scale = stack.addressing and stack.addressing.row_scale
        if not run_distance(stack) or (row_scale and row_scale.dtype != "float32"):
            return "it needs rows in aligned runs of 16 bytes, and their scales in float32"
    return None


def why_not_streamed(stack: StackSpec, stage: Stage, is_summing: bool) -> str | None:
    tile = stage.tile
    if stage.precision != "a16":
        return "the streamed GEMMs multiply in 16 bits"
    if tile.warps not in (1, 2, 4, 8, 16) or tile.split_k.bit_count() != 1 or tile.split_k > tile.warps:
        return f"warps and split_k of {tile.name} must be powers of two, with split_k ≤ warps ≤ 16"
    fragments, rest = divmod(tile.block_n, 16 * tile.warps // tile.split_k)
    if rest or not 1 <= fragments <= 4 or not 1 <= tile.stages <= 32:
        return f"each warp of {tile.name} must have 1 to 4 fragments of 16 rows, and 1 to 32 stages"
    steps, rest = divmod(tile.block_k, STEP)
    if rest or not 1 <= steps <= (16 if is_summing else 1) or steps_of(stack) % steps:
        return f"block_k of {tile.name} must be {STEP}, or in a summing GEMM a multiple that divides K"
    return None


def can_decode_early(stack: StackSpec, tile: Tile, top_k: int) -> bool:
    """Whether a token's down weights arrive before the up GEMM's results, and fit in registers as bf16."""
    if stack.bits == 16 or stack.must_scale_weights:
        return False
    weights = top_k * stack.rows * stack.columns
    held = tile.block_n * tile.block_k * tile.stages * tile.split_k
    is_one_round = held * stack.rows >= weights * tile.block_n
    return is_one_round and held // tile.warps <= 3 * 16 * STEP and weights * stack.bits // 8 <= _LAUNCH_BYTES


def registers_needed(stack: StackSpec, tile: Tile, summed_slots: int) -> int:
    """The register cap of a streamed GEMM. Without one, ptxas takes so many that occupancy falls."""
    return _register_cap(_registers_in_use(stack, tile, summed_slots), tile)


def may_spill_dense(stack: StackSpec, tile: Tile, target: Target) -> bool:
    """For Blackwell, ptxas gives wide tiles with block scales up to 8 more registers per loaded fragment."""
    if not (stack.group and tile.block_m > 8 and target.arch.startswith("sm_1")):
        return False
    loaded = tile.block_n // 16 * tile.stages
    return _registers_in_use(stack, tile, 0) + 8 * loaded > registers_needed(stack, tile, 0)


def _registers_in_use(stack: StackSpec, tile: Tile, summed_slots: int) -> int:
    fragments, blocks = tile.block_n // 16 * tile.split_k // tile.warps, cdiv(tile.block_m, 8)
    steps = tile.stages * tile.block_k // STEP
    has_row_scale = stack.bits < 16 and not (stack.format.is_integer and stack.group)
    terms = 2 * (has_row_scale + bool(stack.bias_dtype)) * (fragments if summed_slots else 1)
    scales = (
        2 * bool(stack.group) if tile.block_m <= 2 and not stack.must_scale_weights else scale_words(stack)
    )
    bits = 16 if summed_slots and can_decode_early(stack, tile, summed_slots) else stack.bits
    step = fragments * (2 * bits + scales) + (4 if tile.block_m <= 2 else 16 * blocks)
    loaded = steps * step + (tile.stages * (terms + 3) if summed_slots else terms)
    decoding = 6 + steps + 8 * stack.must_scale_weights if stack.bits == 4 else 0
    # Decoding 4 bits for a wide tile takes so long that more warps gain more than spare registers do.
    if stack.bits == 4 and tile.block_m > 2:
        spare = 13 + 4 * scales * (stack.element == "int4" and not stack.must_scale_weights)
    else:
        spare = 28 + 2 * fragments * blocks
    return round_up(loaded + decoding + 4 * fragments * blocks + spare, 8)


def _register_cap(needed: int, tile: Tile) -> int:
    """All that is free at the same occupancy, and no more than one program's warps can have."""
    return min(512 // (512 // min(needed, 256)) & -8, _REGISTERS_PER_LANE // tile.warps, 255)


def resident_programs(tile: Tile, registers: int) -> int:
    """On one SM, by their registers."""
    return _REGISTERS_PER_LANE // (registers * tile.warps)


def prefill_precisions(stack: StackSpec, target: Target) -> list[str]:
    """Those of the prefill GEMM, lowest first."""
    if stack.is_borrowed:
        return ["a16"]
    is_scaled = target.has(Feature.SCALED_MMA) and stack.element in ("e2m1", "e4m3fn")
    has_a8 = (is_scaled and stack.format.is_mx) or (stack.folds_to_fp8 and target.has(Feature.FP8_MMA))
    return ["a4"] * (is_scaled and stack.bits == 4) + ["a8"] * has_a8 + ["a16"]


def why_not_prefill(stack: StackSpec, stage: Stage, target: Target) -> str | None:
    tile = stage.tile
    if stage.precision not in prefill_precisions(stack, target):
        return f"these weights have no {stage.precision} GEMM on {target.arch}"
    if tile.block_m not in PREFILL_BLOCK_MS:
        return f"block_m of {tile.name} must be one of {PREFILL_BLOCK_MS}"
    expected = prefill_tile(tile.block_m)
    return None if tile == expected else f"{tile.name} must be {expected.name}"


def prefill_tile(block_m: int) -> Tile:
    return Tile(128, block_m, STEP, 4, TOKEN_STAGES)


def prefill_widths(block_m: int) -> tuple[int, ...]:
    """A tile's slots are rounded up to the first of these that holds them."""
    return {16: (16,), 32: (16, 32), 64: (32, 48, 64), 96: (32, 64, 96)}[block_m]


def prefill_registers(stack: StackSpec, precision: str, tile: Tile) -> int:
    """The register cap of a prefill GEMM. A lane has one accumulator for each token."""
    decoded = 0 if stack.element == "bf16" else 8 if precision == "a16" else 4
    decoded += 4 * (stack.element == "int4" and stack.group == 32)  # each MMA has scales of its own
    weights = 2 * (2 * stack.bits + 2 * scale_words(stack) + decoded)
    return _register_cap(round_up(tile.block_m + weights + tile.block_m // 8 + 44, 8), tile)


def prefill_shared_bytes(precision: str, tile: Tile) -> int:
    tokens = power_of_two(tile.block_m)
    return TOKEN_STAGES * tokens * STEP * (2 if precision == "a16" else 1) + 4 * (tile.block_n + tokens)
