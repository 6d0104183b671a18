"""From a plan's name in a table to a plan that can run. The rules' ranking has no say in this."""

import re

from briskmoe.formats.format import PRECISIONS
from briskmoe.kernels.schedules import SCHEDULES
from briskmoe.specs import BATCHED, GROUPED, SMALL_BATCH, CallSpec, LayerSpec, Plan, Stage, Target, Tile

_MOST_SORT_FREE_TOKENS = 64
_MOST_SMALL_BATCH_SLOTS = 1024
_STAGE = re.compile(r"(a16|a8|a4)(?:-(#)x(#)x(#)w(#)s(#)k(#))?".replace("#", "[0-9]{1,4}"))


def legal_plan(name: str, layer: LayerSpec, call: CallSpec, target: Target) -> Plan:
    """Raises ValueError with the reason if `name` is no plan that can serve this call."""
    plan = _parse(name, layer)
    if reason := why_not(layer, call, plan, target):
        raise ValueError(reason)
    return plan


def fits_path(call: CallSpec, path: str) -> bool:
    if BATCHED in (path, call.path):
        return path == call.path
    is_short = call.bucket <= _MOST_SORT_FREE_TOKENS and (
        path != SMALL_BATCH or call.slots <= _MOST_SMALL_BATCH_SLOTS
    )
    return call.path in (None, path) and (path == GROUPED or is_short)


def why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    if not fits_path(call, plan.path):
        return f"the {plan.path} path cannot serve this call"
    if any(PRECISIONS.index(each) > PRECISIONS.index(call.precision) for each in plan.precisions):
        return f"it rounds activations below {call.precision}"
    if plan.atomic and not call.atomic:
        return "its sums have no fixed order"
    schedule = SCHEDULES[plan.schedule]
    if plan.atomic and not schedule.has_atomic_sums:
        return f"{schedule.name} has no atomic sums"
    if plan.path in (GROUPED, BATCHED) and plan.up.tile.block_m != plan.down.tile.block_m:
        return "both GEMMs read the sort's tiles, so they need one block_m"
    return schedule.why_not_layer(layer, target) or schedule.why_not(layer, call, plan, target)


def _parse(name: str, layer: LayerSpec) -> Plan:
    head, *words = name.removesuffix("/atomic").split("/")
    found = [match for word in words if (match := _STAGE.fullmatch(word))]
    if not len(found) == len(words) == len(layer.stacks):
        raise ValueError(
            f"expected {len(layer.stacks)} stages such as a8-256x128x128w4s4k1 after the first /"
        )
    stages = tuple(
        Stage(each[1], Tile(*map(int, each.groups()[1:])) if each[2] else Tile()) for each in found
    )
    if head not in SCHEDULES:
        raise ValueError(f"there is no schedule {head!r}")
    return Plan(head, SCHEDULES[head].path, stages, name.endswith("/atomic"))
