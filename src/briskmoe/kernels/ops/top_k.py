"""Router logits to expert ids and weights, one program to a token."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from briskmoe.kernels.ops.ptx import fence, prefetch_line
from briskmoe.kernels.ops.slots import await_inputs, release_early
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import RoutingRule, Target

_LOWEST = tl.constexpr(-3.4028234e38)
BARRED = tl.constexpr(-0x7F800000)  # the key of what may not be chosen, below that of `_LOWEST`


@dataclass(frozen=True)
class _Router:
    rule: RoutingRule
    experts: int
    parts: int
    dependent: bool
    padded_groups: int
    padded_group_size: int
    padded_slots: int


@functools.cache
def _kernel(rule: RoutingRule, experts: int, parts: int, target: Target) -> Kernel:
    sizes = map(
        triton.next_power_of_2, (rule.groups, experts // rule.groups, rule.top_k + rule.shared_experts)
    )
    router = _Router(rule, experts, parts, target.dependent_launch, *sizes)
    return Kernel(_route, router, target, warps=1 if experts <= 512 else 4)


def run_route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    weights: torch.Tensor,
    ids: torch.Tensor,
    rule: RoutingRule,
    target: Target,
    logit_bias: torch.Tensor | None = None,
    gate: torch.Tensor | None = None,
    counters: torch.Tensor | None = None,
    padding: torch.Tensor | None = None,
    kernel_of: Callable[[RoutingRule, int, int, Target], Kernel] = _kernel,
) -> None:
    """All tensors are contiguous, and there is at least one token.

    `logits` is [T, E], or [T, parts, E] to be summed. With `gate`, one more column holds that gate's logit.
    Two `counters` are zeroed before the wait, so they must be allocated before the router's GEMM is launched.
    """
    parts, experts = logits.shape[1] if logits.dim() == 3 else 1, logits.shape[-1] - (gate is not None)
    kernel = kernel_of(rule, experts, parts, target)
    launch(kernel, (logits.shape[0], 1), logits, bias, logit_bias, weights, ids, gate, counters, padding)


@triton.jit
def _key_of(values: tl.tensor) -> tl.tensor:
    """Integers of the same order, whose maximum is one warp instruction. NaN ranks last."""
    bits = tl.where(values > _LOWEST, values, _LOWEST).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value_of(keys: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(keys).to(tl.float32, bitcast=True)
    return tl.where(keys < 0, -magnitude, magnitude)


@triton.jit
def key_of_sum(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return _key_of(_value_of(first) + _value_of(second))


@triton.jit
def _first_best(keys: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(keys == tl.max(keys), index, 1 << 30))


@triton.jit
def _sqrt_softplus(x: tl.tensor) -> tl.tensor:
    root = tl.exp(-0.5 * tl.abs(x))
    e = root * root
    # For a small e, 1 + e loses its digits: take log(1 + e) / e from its series, and keep e out of the sqrt.
    series = 1.0 - e * (1 / 2 - e * (1 / 3 - e * (1 / 4)))
    return tl.where(x < -3.5, root * tl.sqrt(series), tl.sqrt(tl.where(x < 0, 0.0, x) + tl.log(1.0 + e)))


@triton.jit
def _keep_best_groups(rank: tl.tensor, BY_TWO: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    group_score = tl.max(rank, 1)
    if BY_TWO:
        is_best = rank == group_score[:, None]
        second = tl.where(
            tl.sum(is_best.to(tl.int32), 1) > 1, group_score, tl.max(tl.where(is_best, BARRED, rank), 1)
        )
        group_score = key_of_sum(group_score, second)
    group = tl.arange(0, R.padded_groups)
    group_score = tl.where(group < R.rule.groups, group_score, BARRED)
    is_kept = group < 0
    for _ in range(R.rule.top_groups):
        is_kept |= group == _first_best(tl.where(is_kept, BARRED, group_score), group)
    return tl.where(is_kept[:, None], rank, BARRED)


@triton.jit
def _sum_of_parts(first: tl.tensor, exists: tl.tensor, PITCH: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    total = tl.load(first, exists, 0.0).to(tl.float32)
    PARTS: tl.constexpr = R.parts
    for part in tl.static_range(1, PARTS):
        total += tl.load(first + part * PITCH, exists, 0.0)
    return total


@triton.jit
def score_and_key(
    logits: tl.tensor,
    correction: tl.tensor,
    logit_bias: tl.tensor,
    gate: tl.tensor,
    counters: tl.tensor,
    expert: tl.tensor,
    exists: tl.tensor,
    R: tl.constexpr,
) -> tl.tuple:
    """Of each expert, for the program's token. It also waits, and stores `gate` and `counters`."""
    token = tl.program_id(0).to(tl.int64)
    if counters is not None:  # in a block, whose shared expert can start once its counters are 0
        if token == 0:
            tl.store(counters, 0)
            tl.store(counters + 1, 0)
            if R.dependent:
                fence()
                tl.debug_barrier()
        release_early(R.dependent)
    PITCH: tl.constexpr = R.experts + (0 if gate is None else 1)
    logits += token * (R.parts * PITCH)
    if R.dependent and correction is not None:
        prefetch_line(correction + tl.minimum(expert, R.experts - 1))
    if R.dependent and logit_bias is not None:
        prefetch_line(logit_bias + tl.minimum(expert, R.experts - 1))
    await_inputs(R.dependent)
    logit = _sum_of_parts(logits + expert, exists, PITCH, R)
    if logit_bias is not None:
        logit += tl.load(logit_bias + expert, exists, 0.0).to(tl.float32)
    logit = tl.where(exists, logit, -float("inf"))
    if gate is not None:
        tl.store(gate + token, tl.sigmoid(_sum_of_parts(logits + R.experts, True, PITCH, R)))
    if R.rule.scoring == "softmax":
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    elif R.rule.scoring == "sigmoid":
        score = tl.sigmoid(logit)
    else:
        score = _sqrt_softplus(logit)
    # Logits rank as their scores do, and do not round into ties.
    rank = logit if correction is None else score + tl.load(correction + expert, exists, 0.0).to(tl.float32)
    return score, tl.where(exists, _key_of(rank), BARRED)


@triton.jit
def is_padding(padding: tl.tensor) -> tl.tensor:
    """Of the program's token, after the wait."""
    if padding.dtype.element_ty == tl.int32:
        return tl.program_id(0) >= tl.load(padding)
    else:
        return tl.load(padding + tl.program_id(0)) != 0


@triton.jit
def weights_of(scores: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """`scores` is 0 but for the chosen experts."""
    if R.rule.renormalize:
        total = tl.sum(scores)
        scores /= tl.where(total == 0, 1.0, total)
    return scores * R.rule.scale


@triton.jit(repr=named("top_k"))
def _route(
    logits: tl.tensor,
    correction: tl.tensor,
    logit_bias: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    gate: tl.tensor,
    counters: tl.tensor,
    padding: tl.tensor,
    R: tl.constexpr,
) -> None:
    RULE: tl.constexpr = R.rule
    GROUP_SIZE: tl.constexpr = R.experts // RULE.groups
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, R.padded_groups)[:, None], tl.arange(0, R.padded_group_size)[None, :]
    exists = (group < RULE.groups) & (member < GROUP_SIZE)
    expert = tl.where(exists, group * GROUP_SIZE + member, R.experts)
    score, rank = score_and_key(logits, correction, logit_bias, gate, counters, expert, exists, R)
    if padding is not None:
        pads = is_padding(padding)
    if RULE.top_groups < RULE.groups:
        rank = _keep_best_groups(rank, correction is not None and GROUP_SIZE > 1, R)

    slot = tl.arange(0, R.padded_slots)
    chosen = R.experts + slot - RULE.top_k
    for choice in range(RULE.top_k):
        best = _first_best(rank, expert)
        chosen = tl.where(slot == choice, best, chosen)
        rank = tl.where(expert == best, BARRED, rank)
    is_routed = slot < RULE.top_k
    place = tl.where(is_routed, chosen // GROUP_SIZE * R.padded_group_size + chosen % GROUP_SIZE, 0)
    weight = tl.where(is_routed, tl.gather(tl.reshape(score, [score.numel]), place, 0), 0.0)
    SLOTS: tl.constexpr = RULE.top_k + RULE.shared_experts
    weight = tl.where(is_routed, weights_of(weight, R), RULE.shared_weight)
    if padding is not None:
        weight, chosen = tl.where(pads, 0.0, weight), tl.where(pads, -1, chosen)
    tl.store(weights + token * SLOTS + slot, weight, slot < SLOTS)
    tl.store(ids + token * SLOTS + slot, chosen, slot < SLOTS)
