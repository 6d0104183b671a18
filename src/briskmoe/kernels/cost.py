"""The one model that ranks plans: a launch takes as long as its memory, its arithmetic or its latency.

The constants are fitted to timings of a Hopper card; docs/kernels.md has the method.
"""

import functools
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

from briskmoe.specs import BATCHED, GROUPED, CallSpec, LayerSpec, Plan, StackSpec, Target

_CYCLES_PER_US = 1750.0
_LAUNCH_US = 1.0
_ROUND_TRIP_US = 0.6  # to memory
_L2_BYTES_PER_CYCLE = 32.0  # for each SM
_PROGRAM_CYCLES = 30.0  # of an SM, to start one
_OVERLAP = 3.0  # the norm by which the limits add up; with infinity only the tightest would count
_TAIL = 0.2  # the share of a program's time during which the GPU drains
_POPULARITIES = tuple(NormalDist().inv_cdf((index + 0.5) / 12) for index in range(12))
_LEAST_UNEVEN_BUCKET = 8


class Work(NamedTuple):
    """Of one launch."""

    programs: float  # that find work
    resident: int  # on one SM
    memory_bytes: float
    l2_bytes: float = 0.0
    cycles: float = 0.0  # for which a program keeps an SM's arithmetic busy
    round_trips: float = 1.0  # to memory, one after another, in a program
    idle_programs: float = 0.0


def microseconds(work: Work, target: Target) -> float:
    sms = target.sm_count
    waves = max(work.programs / (work.resident * sms), 1)
    on_busiest = max(work.programs / sms + 0.5, 1)
    limits = (
        work.memory_bytes / sms / target.bytes_per_cycle,
        work.l2_bytes / min(sms, max(work.programs, 1)) / _L2_BYTES_PER_CYCLE,
        on_busiest * work.cycles + (work.programs + work.idle_programs) / sms * _PROGRAM_CYCLES,
        waves * work.round_trips * _ROUND_TRIP_US * _CYCLES_PER_US,
    )
    cycles = sum(limit**_OVERLAP for limit in limits) ** (1 / _OVERLAP)
    return _LAUNCH_US + cycles * (1 + _TAIL / waves) / _CYCLES_PER_US


def pass_us(moved_bytes: float, target: Target) -> float:
    """Of a launch that only moves data."""
    return microseconds(Work(target.sm_count, 1, moved_bytes), target)


def sort_and_sum_us(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> float:
    """What a plan with a separate sum takes beside its GEMMs."""
    sort = pass_us(0, target) * (1 + (call.slots > 1024)) * (plan.path in (GROUPED, BATCHED))
    results = call.slots_per_expert(layer.up.experts) * layer.up.experts
    return sort + pass_us(2 * layer.down.rows * results, target) * (plan.path != BATCHED)


def expert_bytes(stack: StackSpec) -> float:
    return (
        stack.rows
        * stack.columns
        * (stack.bits / 8 + (1 / stack.group / stack.group_rows if stack.group else 0))
    )


def over_experts(amount: Callable[[int], float], call: CallSpec, experts: int) -> float:
    """The expected sum of `amount(slots)` over the experts that have any."""
    tokens, share = call.bucket, call.slots_per_expert(experts) / call.bucket
    if call.path == BATCHED:  # as if all rows had come from one long batch
        tokens, share = tokens * experts, 1 / experts
    return experts * sum(chance * amount(slots) for slots, chance in _loads(tokens, share) if slots)


@functools.lru_cache(maxsize=4096)
def _loads(tokens: int, share: float) -> tuple[tuple[int, float], ...]:
    """An expert's slots with their chances, if on average `share` of the tokens choose it.

    As in the tuner, half of the calls are routed evenly, and half with a normal popularity in the logits.
    """
    if share >= 1:
        return ((round(tokens * share), 1.0),)
    threshold = math.sqrt(2) * NormalDist().inv_cdf(share)
    uneven = [NormalDist().cdf(threshold + each) for each in _POPULARITIES] * (tokens >= _LEAST_UNEVEN_BUCKET)
    weighted = [(share, 0.5 if uneven else 1.0)]
    weighted += [(min(each * share * len(uneven) / sum(uneven), 0.999), 0.5 / len(uneven)) for each in uneven]
    loads: dict[int, float] = {}
    for chance, weight in weighted:
        for slots, probability in _binomial(tokens, chance):
            loads[slots] = loads.get(slots, 0) + weight * probability
    return tuple(loads.items())


def _binomial(trials: int, chance: float) -> list[tuple[int, float]]:
    """Sampled at up to about twenty counts."""
    mean, deviation = trials * chance, math.sqrt(trials * chance * (1 - chance))
    counts = range(
        max(int(mean - 3 * deviation), 0),
        min(int(mean + 3 * deviation) + 3, trials) + 1,
        1 + int(deviation / 3),
    )
    logs = [
        n * math.log(chance / (1 - chance)) - math.lgamma(n + 1) - math.lgamma(trials - n + 1) for n in counts
    ]
    weights = [math.exp(each - max(logs)) for each in logs]
    return [(count, weight / sum(weights)) for count, weight in zip(counts, weights)]
