"""The work of a streamed GEMM, for the cost model."""

import functools

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels import cost
from briskmoe.kernels.layouts.fragments import STEP, steps_of
from briskmoe.kernels.nvidia.mma.limits import registers_needed, resident_programs
from briskmoe.specs import DIRECT, GROUPED, CallSpec, StackSpec, Target, Tile

# Of an SM, for one step of one fragment.
_DECODING_CYCLES = {16: 10.0, 8: 30.0, 4: 30.0}
_SCALING_CYCLES = 15.0  # where each weight is scaled
_MMA_CYCLES = 12.0  # for each eight tokens
_WARP_CYCLES = 50.0  # to find a warp's slots and to store its results
_SETUP_TRIPS = 1.5
_L1_MISSES = 0.5  # the share of the activations' loads that reach L2


@functools.lru_cache(maxsize=1 << 16)
def by_expert_us(stack: StackSpec, tile: Tile, path: str, call: CallSpec, target: Target) -> float:
    slots = call.slots_per_expert(stack.experts) * stack.experts
    tiles = cost.over_experts(lambda count: cdiv(count, tile.block_m), call, stack.experts)
    started = tiles if path == GROUPED else slots
    work = _work(stack, tile, call, tiles, steps_of(stack), registers_needed(stack, tile, 0))
    idle = max(started - tiles, 0) * cdiv(stack.rows, tile.block_n) * (path != DIRECT)
    return cost.microseconds(work._replace(idle_programs=idle), target)


@functools.lru_cache(maxsize=1 << 16)
def summing_us(stack: StackSpec, tile: Tile, call: CallSpec, target: Target) -> float:
    steps = cdiv(call.top_k, call.ranks(stack.experts)) * steps_of(stack)
    work = _work(stack, tile, call, call.bucket, steps, registers_needed(stack, tile, call.top_k))
    return cost.microseconds(work, target)


def _work(
    stack: StackSpec, tile: Tile, call: CallSpec, tiles: float, steps: int, registers: int
) -> cost.Work:
    """Each of `tiles` runs `steps` steps on every block of rows."""
    programs = tiles * cdiv(stack.rows, tile.block_n)
    steps_in_round = tile.stages * tile.split_k * tile.block_k // STEP
    rounds, fragments = cdiv(steps, steps_in_round), tile.block_n // 16
    scales_weights = stack.must_scale_weights or (tile.block_m > 2 and 0 < stack.group < STEP)
    step = (
        _DECODING_CYCLES[stack.bits] + _SCALING_CYCLES * scales_weights + _MMA_CYCLES * cdiv(tile.block_m, 8)
    )
    loaded = rounds * steps_in_round * STEP * (tile.block_n * stack.bits / 8 + 2 * tile.block_m * _L1_MISSES)
    return cost.Work(
        programs,
        resident_programs(tile, registers),
        cost.over_experts(lambda slots: 1, call, stack.experts) * cost.expert_bytes(stack),
        programs * loaded,
        rounds * steps_in_round * fragments * step + tile.warps * _WARP_CYCLES,
        rounds + _SETUP_TRIPS,
    )
