"""The schedules of the prefill GEMM, with their plans and costs."""

import functools
import itertools
from collections.abc import Iterator

from briskmoe.kernels import cost
from briskmoe.kernels.layouts import fragments, strided
from briskmoe.kernels.nvidia import prefill_cost, slabs
from briskmoe.kernels.nvidia.mma import limits
from briskmoe.kernels.schedule import Schedule
from briskmoe.specs import BATCHED, GROUPED, CallSpec, Feature, LayerSpec, Plan, StackSpec, Stage, Target

# Cycles of an SM, for one step of one fragment. a8 and a4 are untimed, and follow their MMAs' rates.
_DECODING = {16: 33.5, 8: 48.8, 4: 33.6}
_PER_TOKEN = {"a16": 1.47, "a8": 0.735, "a4": 0.367}
_STORING_PER_TOKEN = 0.606  # of a fragment
_SETUP_TRIPS = 2.8


def _why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    reasons = (limits.why_not_prefill(*each, target) for each in zip(layer.stacks, plan.stages))
    return next(filter(None, reasons), None)


def _candidates(layer: LayerSpec, call: CallSpec, target: Target) -> Iterator[tuple[Stage, ...]]:
    if target.has(Feature.WGMMA) and not layer.up.is_borrowed:
        return
    offered = [limits.prefill_precisions(stack, target) for stack in layer.stacks]
    for block_m, precisions in itertools.product(
        limits.PREFILL_BLOCK_MS, prefill_cost.precisions_of(offered, call)
    ):
        yield tuple(Stage(precision, limits.prefill_tile(block_m)) for precision in precisions)


@functools.lru_cache(maxsize=4096)
def _gemm_us(stack: StackSpec, stage: Stage, call: CallSpec, target: Target) -> float:
    tile, steps = stage.tile, fragments.steps_of(stack)
    tiles, tokens = prefill_cost.tiles_and_tokens(limits.prefill_widths(tile.block_m), call, stack.experts)
    width = tokens / tiles
    step = _DECODING[stack.bits] + _PER_TOKEN[stage.precision] * width
    cycles = tile.block_n / 16 * (steps * step + _STORING_PER_TOKEN * width)
    resident = min(
        limits.resident_programs(tile, limits.prefill_registers(stack, stage.precision, tile)),
        target.shared_bytes // limits.prefill_shared_bytes(stage.precision, tile),
    )
    work = prefill_cost.work_of(stack, stage, call, tiles)._replace(resident=resident, warps=tile.warps)
    return cost.microseconds(work._replace(cycles=cycles, round_trips=_SETUP_TRIPS + steps), target)


SCHEDULES = [
    Schedule(
        name=f"mma.{name}",
        path=path,
        layouts=(fragments.NAME, *strided.NAMES),
        features=Feature.MMA,
        why_not_weights=limits.why_not_in_place,
        why_not=_why_not,
        candidates=_candidates,
        cost=functools.partial(prefill_cost.plan_us, _gemm_us),
        bytes_per_token=slabs.bytes_per_token,
        arithmetic=lambda plan: plan.precisions,  # a tile adds along K in one order, whatever its size
        build=f"briskmoe.kernels.nvidia.mma.prefill:build_{name}",
    )
    for name, path in (("prefill", GROUPED), ("batched", BATCHED))
]
