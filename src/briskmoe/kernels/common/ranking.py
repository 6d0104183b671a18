"""Ranks what rules suggest."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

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
