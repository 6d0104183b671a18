"""Arithmetic that the rules of both layouts share."""

import itertools
from collections.abc import Sequence

from briskmoe.kernels.specs import Stage
from briskmoe.plans.problem import MoeProblem


def slots_per_expert(problem: MoeProblem) -> float:
    return problem.bucket * problem.top_k / problem.layer.up.experts


def pairs(ups: Sequence[Stage], downs: Sequence[Stage]) -> list[tuple[Stage, Stage]]:
    """Every pair of two ranked lists. Those of equal rank lead, since they try two new stages at once."""
    ranks = itertools.product(range(len(ups)), range(len(downs)))
    ordered = sorted(ranks, key=lambda pair: (pair[0] != pair[1], max(pair), sum(pair)))
    return [(ups[up], downs[down]) for up, down in ordered]
