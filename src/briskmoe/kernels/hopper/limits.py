"""What Hopper's kernels can take and what they use up, for rules that must import without Triton."""

from dataclasses import replace

from briskmoe.checks.sizes import cdiv, round_up
from briskmoe.kernels.common.chunking import bytes_per_token, chunk_tokens
from briskmoe.kernels.hopper.layout import STEP, scale_words, steps_of
from briskmoe.specs import CallSpec, LayerSpec, Plan, StackSpec, Stage, Target, Tile, interpreting

PIPELINED_BLOCK_M = (16, 32, 64, 96, 128, 160)
_LAUNCH_BYTES = 6 << 20  # what memory delivers between one kernel's last load and the next one's first result
SUMMING = ("direct", "small_batch_summed")  # schedules whose down GEMM sums a token's slots
STREAMED = ("small_batch", "streamed", *SUMMING)
LEAST_STAGES = 3
_L2_BYTES_FOR_RESULTS = 44 << 20
_REGISTERS_PER_LANE = 2048  # of an SM, shared among its warps


def can_stream_rows(stack: StackSpec, target: Target) -> bool:
    """Whether the streamed GEMM can read a dense layer, which is row-major."""
    return target.arch == "sm_90" and not interpreting() and stack.bits == 8 and stack.group in (0, STEP)


def can_use_scaled_mm(stack: StackSpec, target: Target) -> bool:
    return can_stream_rows(stack, target) and not stack.group and stack.element == "e4m3fn"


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


def why_not_pipelined(stack: StackSpec, stage: Stage, target: Target) -> str | None:
    tile = stage.tile
    if stage.precision != "a16" and not (stage.precision == "a8" and stack.folds_to_fp8):
        return f"these weights have no {stage.precision} GEMM"
    if tile.block_m not in PIPELINED_BLOCK_M:
        return f"block_m of {tile.name} must be one of {PIPELINED_BLOCK_M}"
    deepest = pipelined_tile(stack, stage.precision, tile.block_m, target)
    if replace(tile, stages=deepest.stages) != deepest or not LEAST_STAGES <= tile.stages <= deepest.stages:
        return f"{tile.name} must be {deepest.name}, or that with fewer stages, down to {LEAST_STAGES}"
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
    has_row_scale = stack.bits < 16 and not (stack.element == "int4" and stack.group)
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


def tile_widths(tokens: int) -> tuple[int, ...]:
    """A pipelined tile's slots are rounded up to the first of these that holds them."""
    narrower = {16: (), 32: (16,), 64: (16, 32), 96: (32, 64, 80), 128: (64, 96), 160: (96, 128)}[tokens]
    return *narrower, tokens


def pipelined_tile(stack: StackSpec, precision: str, block_m: int, target: Target) -> Tile:
    """With as many stages as fit in shared memory."""
    block_k = 64 if stack.bits == 16 else 128
    weights = 32 * block_k * stack.bits + 512 * scale_words(stack) + 4 * 256
    activations = block_m * (block_k * (1 if precision == "a8" else 2) + 4)
    free = target.shared_bytes - 256
    return Tile(256, block_m, block_k, 4, min(free // (weights + activations + 16), 10))


def slab_count(spec: LayerSpec, call: CallSpec, plan: Plan) -> int:
    """Into how many N slabs the pipelined down GEMM is cut. Each is summed before the next is computed.

    Slabs let a chunk hold more tokens. Each chunk reads the weights, and each slab the intermediate.
    """
    blocks, rest = divmod(spec.down.rows, plan.down.tile.block_n)
    weights = sum(each.experts * each.rows * each.columns * each.bits // 8 for each in spec.stacks)
    intermediate = call.top_k * spec.down.columns * (1 if plan.down.precision == "a8" else 2)
    counts = [1] if rest else [count for count in range(1, blocks + 1) if blocks % count == 0]
    return min(
        counts,
        key=lambda count: (
            weights / chunk_tokens(call, bytes_per_token(spec, call, plan, count)) + count * intermediate
        ),
    )


def reads_weights_once(spec: LayerSpec, call: CallSpec, plan: Plan) -> bool:
    """Whether most experts have one pipelined tile. Their weights should then leave L2 to the activations."""
    return call.slots_per_expert(spec.up.experts) <= plan.up.tile.block_m


def keeps_results_in_l2(spec: LayerSpec, call: CallSpec, plan: Plan) -> bool:
    """Whether the slots' results can be written, summed and dropped without reaching memory."""
    size = call.slots / call.ranks(spec.up.experts) * spec.down.rows * 2
    return reads_weights_once(spec, call, plan) and size <= _L2_BYTES_FOR_RESULTS


def expert_tiles(spec: LayerSpec, call: CallSpec, plan: Plan) -> int:
    """1 if nearly every expert has one pipelined tile, else 0."""
    return int(call.slots_per_expert(spec.up.experts) >= 3 and reads_weights_once(spec, call, plan))
