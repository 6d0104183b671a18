"""The plans that the rules suggest, best first. Dispatch takes the first; the tuner tries more."""

import functools

from briskmoe.kernels.common.ranking import in_turns
from briskmoe.kernels.families import FAMILIES
from briskmoe.plans.legality import fits_path
from briskmoe.specs import BATCHED, GROUPED, SMALL_BATCH, CallSpec, LayerSpec, Plan, Target

_INVARIANT_BUCKET = 512  # whose first plan sets the arithmetic of every batch-invariant call


@functools.lru_cache(maxsize=1024)
def candidates(layer: LayerSpec, call: CallSpec, target: Target) -> tuple[Plan, ...]:
    """Empty only if the call asks for a path that cannot serve it."""
    ranked = [_on_path(layer, call, path, target) for path in _paths(layer, call) if fits_path(call, path)]
    merged = in_turns(*ranked)
    if call.invariant and merged:
        usual = _on_path(layer, call._replace(bucket=_INVARIANT_BUCKET), GROUPED, target)[0]
        merged = [plan for plan in merged if give_same_bits(plan, usual)] + [usual]
    return tuple(dict.fromkeys(merged))


def give_same_bits(plan: Plan, other: Plan) -> bool:
    arithmetic = FAMILIES[plan.family].arithmetic
    return plan.family == other.family and arithmetic(plan) == arithmetic(other)


def _on_path(layer: LayerSpec, call: CallSpec, path: str, target: Target) -> list[Plan]:
    families = (family for family in FAMILIES.values() if path in family.SCHEDULES.values())
    return [
        plan for family in families for plan in family.candidates(layer, call._replace(path=path), target)
    ]


def _paths(layer: LayerSpec, call: CallSpec) -> tuple[str, ...]:
    if call.path == BATCHED or call.invariant:
        return (BATCHED if call.path == BATCHED else GROUPED,)
    if layer.is_dense:
        return (SMALL_BATCH, GROUPED) if call.bucket <= 32 else (GROUPED, SMALL_BATCH)
    family = next(each for each in FAMILIES.values() if layer.up.layout == each.layout.NAME)
    return family.ranked_paths(layer, call)
