"""Which plans are worth timing. The stages' times add up, so each is varied alone and the best are joined."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from briskmoe.kernels.specs import Plan

HOPELESS = 1.5  # other tiles seldom win back more than this from a family's first plan


def family(plan: Plan) -> tuple[object, ...]:
    """Plans of one family differ only in their tiles."""
    return plan.path, plan.atomic, plan.up.precision, plan.down and plan.down.precision


def shortlist(ranked: Sequence[Plan], limit: int) -> list[Plan]:
    """At most `limit` plans that each bring a new stage, led by the best of every family."""
    families: dict[object, list[Plan]] = defaultdict(list)
    for plan in ranked:
        members = families[family(plan)]
        if all(plan.up != other.up for other in members) or all(plan.down != other.down for other in members):
            members.append(plan)
    # The rules' favourite family gets the most turns, the second half as many, and so on.
    turns = [
        (place * standing, standing, plan)
        for standing, members in enumerate(families.values(), 1)
        for place, plan in enumerate(members)
    ]
    return [plan for *_, plan in sorted(turns, key=lambda turn: turn[:2])[:limit]]


def is_hopeless(plan: Plan, times: Mapping[Plan, float]) -> bool:
    """Whether the family of `plan` has proved far slower than another."""
    kin = [us for other, us in times.items() if family(other) == family(plan)]
    return bool(kin) and min(kin) > HOPELESS * min(times.values())


def best_join(ranked: Sequence[Plan], times: Mapping[Plan, float]) -> Plan | None:
    """The untimed legal plan that is expected to beat every timed one, if there is one.

    From the times of (u, d), (u', d) and (u, d') follows that of (u', d').
    """
    legal = set(ranked)
    best, best_us = None, min(times.values())
    for base, base_us in times.items():
        kin = [plan for plan in times if family(plan) == family(base)]
        ups = min((plan for plan in kin if plan.down == base.down), key=times.__getitem__)
        downs = min((plan for plan in kin if plan.up == base.up), key=times.__getitem__)
        joined = Plan(base.path, ups.up, downs.down, base.atomic)
        expected = times[ups] + times[downs] - base_us
        if joined in legal and joined not in times and expected < best_us:
            best, best_us = joined, expected
    return best
