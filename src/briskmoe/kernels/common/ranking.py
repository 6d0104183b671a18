"""Ranks what rules suggest."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from briskmoe.specs import DIRECT, GROUPED, SMALL_BATCH, CallSpec, LayerSpec

_MOST_UNSORTED_REMOTE_SLOTS = 64

Up = TypeVar("Up")
Down = TypeVar("Down")
Item = TypeVar("Item")


def pairs(ups: Sequence[Up], downs: Sequence[Down]) -> list[tuple[Up, Down]]:
    """Every pair of two ranked lists. Those of equal rank lead, since they try two new stages at once."""
    ranks = itertools.product(range(len(ups)), range(len(downs)))
    ordered = sorted(ranks, key=lambda pair: (pair[0] != pair[1], max(pair), sum(pair)))
    return [(ups[up], downs[down]) for up, down in ordered]


def in_turns(*ranked: Sequence[Item]) -> list[Item]:
    """Each list's best comes before any list's second best, so that a short search sees every list."""
    return [item for items in itertools.zip_longest(*ranked) for item in items if item is not None]


def usual_paths(layer: LayerSpec, call: CallSpec) -> tuple[str, ...]:
    """Best first, for kernels that start programs for other ranks' slots too."""
    ranks = call.ranks(layer.up.experts)
    if call.bucket > 32 or (ranks > 1 and call.slots > _MOST_UNSORTED_REMOTE_SLOTS):
        return GROUPED, SMALL_BATCH, DIRECT
    shares_few_experts = call.bucket == 1 or (call.bucket <= 4 and 8 * call.slots <= ranks * layer.up.experts)
    return (DIRECT, SMALL_BATCH, GROUPED) if shares_few_experts else (SMALL_BATCH, GROUPED, DIRECT)
