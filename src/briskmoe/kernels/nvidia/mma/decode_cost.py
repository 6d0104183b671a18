"""The work of a streamed GEMM, for the cost model."""

import functools

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels import cost
from briskmoe.kernels.layouts import fragments
from briskmoe.kernels.nvidia.mma.limits import registers_needed, resident_programs
from briskmoe.specs import SMALL_BATCH, CallSpec, StackSpec, Target, Tile

_LAUNCH_US = 2.1
# Cycles of an SM, for one step of one fragment.
_DECODING = {16: 26.9, 8: 27.9, 4: 19.1}
_SCALING = 2.49  # where each weight is scaled
_MMA = 8.58  # for each eight tokens
# Likewise, for each eight tokens of a warp's step, and of a fragment's results.
_LOADING, _STORING, _REDUCING = 14.2, 55.0, 9.65
_RUN = 14.2  # for a fragment's run of steps in a summing GEMM, which has an expert of its own
_IDLE_WARP = {16: 58.9, 8: 58.9, 4: 116.0}
_ROW_MAJOR_LOADS = 1.47  # they use L2 less well


@functools.lru_cache(maxsize=1 << 16)
def by_expert_us(stack: StackSpec, tile: Tile, path: str, call: CallSpec, target: Target) -> float:
    tiles = cost.over_experts(lambda count: cdiv(count, tile.block_m), call, stack.experts)
    work = _work(stack, tile, call, tiles, 0)
    if path == SMALL_BATCH and stack.experts > 1:  # a program starts for every slot
        idle = max(call.slots_per_expert(stack.experts) * stack.experts / tiles - 1, 0) * work.programs
        scan = _IDLE_WARP[stack.bits] * call.ranks(stack.experts)  # of the other ranks' ids too
        work = work._replace(idle_cycles=idle * tile.warps * scan)
    return cost.microseconds(work, target)


@functools.lru_cache(maxsize=1 << 16)
def summing_us(stack: StackSpec, tile: Tile, call: CallSpec, target: Target) -> float:
    work = _work(stack, tile, call, call.bucket, call.top_k)
    # Only neighbouring tokens find an expert that they share still in L2.
    repeated = call.slots / call.ranks(stack.experts) * cost.expert_bytes(stack) - work.memory_bytes
    read = work.memory_bytes + repeated * max(1 - 2 / call.bucket, 0)
    return cost.microseconds(work._replace(memory_bytes=read), target)


def _work(stack: StackSpec, tile: Tile, call: CallSpec, tiles: float, summed_slots: int) -> cost.Work:
    run, experts = tile.block_k // fragments.STEP, max(cdiv(summed_slots, call.ranks(stack.experts)), 1)
    rounds = cdiv(experts * fragments.steps_of(stack), tile.stages * tile.split_k * run)
    steps, eights = rounds * tile.stages * tile.split_k * run, cdiv(tile.block_m, 8)
    scalings = 2 if stack.must_scale_weights else tile.block_m > 2 and 0 < stack.group < fragments.STEP
    step = _DECODING[stack.bits] + _SCALING * scalings + _MMA * eights
    step += _RUN / run * bool(summed_slots)
    finishing = eights * (_STORING + _REDUCING * tile.split_k * (tile.split_k > 1))
    loading = tile.warps // tile.split_k * _LOADING * (eights if tile.block_m > 2 else 1 / 4)
    loaded = steps * fragments.STEP * tile.block_n * stack.bits / 8
    return cost.Work(
        _LAUNCH_US,
        tiles * cdiv(stack.rows, tile.block_n),
        cost.chosen_bytes(stack, call),
        loaded if stack.layout == fragments.NAME else loaded * _ROW_MAJOR_LOADS,
        tile.block_n // 16 * (steps * step + finishing) + steps * loading,
        rounds,
        resident_programs(tile, registers_needed(stack, tile, summed_slots)),
        tile.warps,
    )
