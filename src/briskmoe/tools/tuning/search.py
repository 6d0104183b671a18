"""Which plans are worth timing. The stages' times add up, so each is varied alone and the best are joined."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from briskmoe.specs import Plan

HOPELESS = 1.5  # other tiles seldom win back more than this from a kind's first plan


def kind(plan: Plan) -> tuple[object, ...]:
    """Within a kind, any up stage can be paired with any down stage."""
    stages = ((stage.precision, stage.tile.block_m) for stage in plan.stages)
    return plan.schedule, plan.atomic, *stages


def shortlist(ranked: Sequence[Plan], limit: int) -> list[Plan]:
    """At most `limit` plans that each bring a new stage, led by the best of every schedule."""
    kinds: dict[object, list[Plan]] = defaultdict(list)
    for plan in ranked:
        kinds[kind(plan)].append(plan)
    leaders = {plan.schedule: plan for plan in reversed(ranked)}
    # The rules' favourite kind gets the most turns, the second half as many, and so on.
    turns = [
        (place * standing * (plan != leaders[plan.schedule]), standing, plan)
        for standing, members in enumerate(kinds.values(), 1)
        for place, plan in enumerate(_one_change_at_a_time(members), 1)
    ]
    return [plan for *_, plan in sorted(turns, key=lambda turn: turn[:2])[:limit]]


def _one_change_at_a_time(members: list[Plan]) -> list[Plan]:
    """The first plan, then one plan for every other stage: beside the first plan's, where that is legal."""
    base = members[0]
    kept, ups, downs = [], set(), set()
    for plan in sorted(members, key=lambda plan: plan.up != base.up and plan.down != base.down):
        if plan.up not in ups or plan.down not in downs:
            kept.append(plan)
            ups.add(plan.up)
            downs.add(plan.down)
    return kept


def is_hopeless(plan: Plan, times: Mapping[Plan, float]) -> bool:
    """Whether the kind of `plan` has proved far slower than another."""
    kin = [us for other, us in times.items() if kind(other) == kind(plan)]
    return bool(kin) and min(kin) > HOPELESS * min(times.values())


def best_join(ranked: Sequence[Plan], times: Mapping[Plan, float]) -> Plan | None:
    """The untimed legal plan that is expected to beat every timed one, if there is one.

    From the times of (u, d), (u', d) and (u, d') follows that of (u', d').
    """
    legal = set(ranked)
    best, best_us = None, min(times.values())
    for base, base_us in times.items():
        kin = [plan for plan in times if kind(plan) == kind(base)]
        ups = min((plan for plan in kin if plan.down == base.down), key=times.__getitem__)
        downs = min((plan for plan in kin if plan.up == base.up), key=times.__getitem__)
        joined = replace(base, stages=(ups.up, downs.down)[: len(base.stages)])
        expected = times[ups] + times[downs] - base_us
        if joined in legal and joined not in times and expected < best_us:
            best, best_us = joined, expected
    return best
