"""Orders for plans that the cost model does not tell apart."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from briskmoe.specs import DIRECT, GROUPED, SMALL_BATCH, CallSpec, LayerSpec, Plan, Target

_MOST_UNSORTED_REMOTE_SLOTS = 64
_UNTIMED_US = 1e9

Item = TypeVar("Item")


def pairs(ups: Sequence[Item], downs: Sequence[Item]) -> list[tuple[Item, Item]]:
    """Every pair of two ranked lists. Those of equal rank lead, since they try two new stages at once."""
    ranks = itertools.product(range(len(ups)), range(len(downs)))
    ordered = sorted(ranks, key=lambda pair: (pair[0] != pair[1], max(pair), sum(pair)))
    return [(ups[up], downs[down]) for up, down in ordered]


def untimed_cost(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> float:
    """For kernels that the model was not fitted to. They follow all others, in the usual order of paths."""
    return _UNTIMED_US * (1 + _usual_paths(layer, call).index(plan.path))


def _usual_paths(layer: LayerSpec, call: CallSpec) -> tuple[str, ...]:
    """Best first, for kernels that start programs for other ranks' slots too."""
    ranks = call.ranks(layer.up.experts)
    if call.bucket > 32 or (ranks > 1 and call.slots > _MOST_UNSORTED_REMOTE_SLOTS):
        return GROUPED, SMALL_BATCH, DIRECT
    shares_few_experts = call.bucket == 1 or (call.bucket <= 4 and 8 * call.slots <= ranks * layer.up.experts)
    return (DIRECT, SMALL_BATCH, GROUPED) if shares_few_experts else (SMALL_BATCH, GROUPED, DIRECT)
