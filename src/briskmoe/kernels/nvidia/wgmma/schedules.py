"""The schedules of the grouped GEMM, with their plans and costs."""

import functools
import itertools
from collections.abc import Iterator

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels import cost
from briskmoe.kernels.layouts import fragments, strided
from briskmoe.kernels.nvidia import prefill_cost, slabs
from briskmoe.kernels.nvidia.mma.limits import why_not_in_place
from briskmoe.kernels.nvidia.wgmma import limits
from briskmoe.kernels.schedule import Schedule
from briskmoe.specs import BATCHED, GROUPED, CallSpec, Feature, LayerSpec, Plan, StackSpec, Stage, Target

# Cycles of one step of 128 columns.
_PER_TOKEN = {"a8": 8.08, "a16": 15.9}
_DECODING = {"a8": {8: 333.0, 4: 496.0}, "a16": {16: 222.0, 8: 592.0, 4: 600.0}}
_GATHERING = 2200.0  # the producer's, for borrowed weights or scales that lie in small pieces
# Cycles of a tile.
_STARTING, _STORING_PER_TOKEN = 164.0, 14.5


def _why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    return limits.why_not_stage(layer.up, plan.up, target) or limits.why_not_stage(
        layer.down, plan.down, target
    )


def _candidates(layer: LayerSpec, call: CallSpec, target: Target) -> Iterator[tuple[Stage, ...]]:
    offered = [["a8"] * stack.folds_to_fp8 + ["a16"] for stack in layer.stacks]
    for block_m, precisions in itertools.product(limits.BLOCK_MS, prefill_cost.precisions_of(offered, call)):
        stages = tuple(
            Stage(precision, limits.deepest_tile(stack, precision, block_m, target))
            for stack, precision in zip(layer.stacks, precisions)
        )
        # With INT8's small groups, too few stages of the widest tile fit.
        if not any(limits.why_not_stage(*each, target) for each in zip(layer.stacks, stages)):
            yield stages


@functools.lru_cache(maxsize=4096)
def _gemm_us(stack: StackSpec, stage: Stage, call: CallSpec, target: Target) -> float:
    tile, steps = stage.tile, fragments.steps_of(stack)
    tiles, tokens = prefill_cost.tiles_and_tokens(limits.tile_widths(tile.block_m), call, stack.experts)
    width = tokens / tiles
    step = _DECODING[stage.precision][stack.bits] + _PER_TOKEN[stage.precision] * width
    step = max(
        step, _GATHERING * (stack.layout == strided.SHUFFLED or (stack.is_borrowed and stack.bits == 4))
    )
    cycles = _STARTING + steps * step + _STORING_PER_TOKEN * width
    work = prefill_cost.work_of(stack, stage, call, tiles)
    return cost.microseconds(
        work._replace(cycles=cycles, round_trips=cdiv(stack.columns, tile.block_k) / tile.stages), target
    )


SCHEDULES = [
    Schedule(
        name=f"wgmma.{name}",
        path=path,
        layouts=(fragments.NAME, *strided.NAMES),
        features=Feature.WGMMA,
        why_not_weights=why_not_in_place,
        why_not=_why_not,
        candidates=_candidates,
        cost=functools.partial(prefill_cost.plan_us, _gemm_us),
        bytes_per_token=slabs.bytes_per_token,
        arithmetic=lambda plan: plan.precisions,  # a tile adds along K in one order, whatever its block_m
        build=f"briskmoe.kernels.nvidia.wgmma.grouped:build_{name}",
    )
    for name, path in (("pipelined", GROUPED), ("batched", BATCHED))
]
