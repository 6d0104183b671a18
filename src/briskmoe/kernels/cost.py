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
_ROUND_TRIP_CYCLES = 804.0  # to memory
_L2_BYTES_PER_CYCLE = 27.7  # for each SM
_ALONE = 6.89  # one warp takes this many times as long over its arithmetic as a busy SM
_OVERLAP = 4.02  # the norm by which the limits add up; with infinity only the tightest would count
_DRAINING = 0.0985  # the share of the last program's latency that nothing hides
# How far an SM's programs, and its waves of them, count as rounded up.
_LAST_PROGRAM, _LAST_WAVE = 0.116, 0.519
_PASS_US, _SORT_US, _LONG_SORT_US = 0.553, 1.85, 10.5
_CONVERTING, _SUMMING = 0.658, 2.07  # the time of these passes, in copies of as many bytes
_POPULARITIES = tuple(NormalDist().inv_cdf((index + 0.5) / 12) for index in range(12))
_LEAST_UNEVEN_BUCKET = 8


class Work(NamedTuple):
    """Of one launch."""

    overhead_us: float
    programs: float  # that find work
    memory_bytes: float
    l2_bytes: float = 0.0  # of one program, as are the next two
    cycles: float = 0.0  # for which it keeps an SM's arithmetic busy
    round_trips: float = 1.0  # to memory, one after another
    resident: int = 1  # programs on one SM
    warps: float = math.inf  # that share its arithmetic, unless that runs beside its loads
    idle_cycles: float = 0.0  # of all programs that find no work


def microseconds(work: Work, target: Target) -> float:
    def partly_rounded(count: float, share: float) -> float:
        return max(count + share * (math.ceil(count) - count), 1)

    sms = target.sm_count
    on_busiest = partly_rounded(work.programs / sms, _LAST_PROGRAM)
    waves = partly_rounded(work.programs / sms / work.resident, _LAST_WAVE)
    latency = work.round_trips * _ROUND_TRIP_CYCLES + work.cycles * _ALONE / work.warps
    limits = (
        work.memory_bytes / sms / target.bytes_per_cycle,
        on_busiest * work.l2_bytes / _L2_BYTES_PER_CYCLE,
        on_busiest * work.cycles + work.idle_cycles / sms,
        waves * latency,
    )
    cycles = sum(limit**_OVERLAP for limit in limits) ** (1 / _OVERLAP) + _DRAINING * latency
    return work.overhead_us + cycles / _CYCLES_PER_US


def pass_us(moved_bytes: float, target: Target, copies: float = _CONVERTING) -> float:
    """Of a launch that only moves data."""
    return _PASS_US + copies * moved_bytes / (target.sm_count * target.bytes_per_cycle * _CYCLES_PER_US)


def sort_and_sum_us(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> float:
    """What a plan with a separate sum takes beside its GEMMs."""
    sort = (_LONG_SORT_US if call.slots > 1024 else _SORT_US) * (plan.path in (GROUPED, BATCHED))
    results = call.slots_per_expert(layer.up.experts) * layer.up.experts
    return sort + pass_us(2 * layer.down.rows * results, target, _SUMMING) * (plan.path != BATCHED)


def expert_bytes(stack: StackSpec) -> float:
    return (
        stack.rows
        * stack.columns
        * (stack.bits / 8 + (1 / stack.group / stack.group_rows if stack.group else 0))
    )


def chosen_bytes(stack: StackSpec, call: CallSpec) -> float:
    """Of the experts that have any slots."""
    return over_experts(lambda slots: 1, call, stack.experts) * expert_bytes(stack)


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
