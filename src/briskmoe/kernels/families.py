"""The one list of families. Earlier ones are preferred, and the last serves every layer."""

import functools

from briskmoe.kernels.cdna import family as cdna
from briskmoe.kernels.family import BlockFamily, BlockSchedule, Family, Schedule
from briskmoe.kernels.hopper import family as hopper
from briskmoe.kernels.portable import family as portable
from briskmoe.specs import CallSpec, LayerSpec, Plan, Target

_IN_ORDER: tuple[Family, ...] = hopper, cdna, portable
FAMILIES = {family.NAME: family for family in _IN_ORDER}
BLOCK_FAMILIES = {name: family for name, family in FAMILIES.items() if isinstance(family, BlockFamily)}


@functools.cache
def schedule_of(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    return FAMILIES[plan.family].build(layer, call, plan, target)


@functools.cache
def block_schedule_of(
    layer: LayerSpec, shared: LayerSpec, call: CallSpec, plan: Plan, target: Target
) -> BlockSchedule | None:
    family = BLOCK_FAMILIES.get(plan.family)
    return None if family is None else family.build_with_shared(layer, shared, call, plan, target)
