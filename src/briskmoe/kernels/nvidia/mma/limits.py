"""What the streamed GEMMs can take, and the registers that they need. It imports without Triton."""

from briskmoe.checks.sizes import cdiv, round_up
from briskmoe.kernels.layouts.fragments import STEP, scale_words, steps_of
from briskmoe.specs import Plan, StackSpec, Stage, Tile

_LAUNCH_BYTES = 6 << 20  # what memory delivers between one kernel's last load and the next one's first result
_REGISTERS_PER_LANE = 2048  # of an SM, shared among its warps


def sums_in_down_gemm(plan: Plan) -> bool:
    return plan.schedule in ("mma.direct", "mma.small_batch_summed")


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
    needed = round_up(loaded + decoding + 4 * fragments * blocks + spare, 8)
    # Take all that is free at the same occupancy, and no more than one program's warps can have.
    return min(512 // (512 // min(needed, 256)) & -8, _REGISTERS_PER_LANE // tile.warps, 255)


def resident_programs(tile: Tile, registers: int) -> int:
    """Of a streamed GEMM, on one SM."""
    return _REGISTERS_PER_LANE // (registers * tile.warps)
