"""The plans that the rules suggest, cheapest first. Dispatch takes the first; the tuner tries more."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from briskmoe.kernels.schedules import SCHEDULES
from briskmoe.plans.legality import fits_path
from briskmoe.specs import GROUPED, CallSpec, LayerSpec, Plan, Target

_INVARIANT_BUCKET = 512  # whose first plan sets the arithmetic of every batch-invariant call


@functools.lru_cache(maxsize=1024)
def candidates(layer: LayerSpec, call: CallSpec, target: Target) -> tuple[Plan, ...]:
    """Empty only if the call asks for a path that cannot serve it."""
    plans = _ranked(layer, call, target)
    if call.invariant and plans:
        usual = _ranked(layer, call._replace(bucket=_INVARIANT_BUCKET), target)[0]
        plans = [plan for plan in plans if give_same_bits(plan, usual)] + [usual]
    return tuple(dict.fromkeys(plans))


def give_same_bits(plan: Plan, other: Plan) -> bool:
    arithmetic = SCHEDULES[plan.schedule].arithmetic
    return (
        plan.schedule == other.schedule and arithmetic is not None and arithmetic(plan) == arithmetic(other)
    )


def _ranked(layer: LayerSpec, call: CallSpec, target: Target) -> list[Plan]:
    plans = _suggested(layer, call, target)
    return sorted(plans, key=lambda plan: SCHEDULES[plan.schedule].cost(layer, call, plan, target))


def _suggested(layer: LayerSpec, call: CallSpec, target: Target) -> Iterator[Plan]:
    for schedule in SCHEDULES.values():
        if schedule.why_not_layer(layer, target) or not fits_path(call, schedule.path):
            continue
        if call.invariant and not (schedule.arithmetic and schedule.path == GROUPED):
            continue
        for stages in schedule.candidates(layer, call, target):
            plan = Plan(schedule.name, schedule.path, stages)
            yield plan
            if call.atomic and schedule.has_atomic_sums:
                yield replace(plan, atomic=True)
