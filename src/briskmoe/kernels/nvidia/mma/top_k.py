"""The router's top-k for a few tokens, with a thread for each expert. A single warp would end later.

Each warp lists the best keys of its 32 experts, then counts how many of all lists rank before each of them.
Tensors are [warp, the list that a lane reads, the lanes that share that list].
"""

import functools
from dataclasses import dataclass

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.registers import index_along, plain
from briskmoe.kernels.ops import top_k
from briskmoe.kernels.runtime.launch import Kernel, named
from briskmoe.specs import RoutingRule, Target

_GROUP_SCORE_AT = gl.constexpr(16)  # from this place on, a warp's list holds the score of its group


@dataclass(frozen=True)
class _TopK:
    rule: RoutingRule
    experts: int
    parts: int
    warps: int
    dependent: bool


@functools.cache
def _kernel(rule: RoutingRule, experts: int, parts: int, target: Target) -> Kernel:
    warps = int(triton.next_power_of_2(cdiv(experts, 32)))
    return Kernel(_top_k, _TopK(rule, experts, parts, warps, target.dependent_launch), target, warps)


run_route = functools.partial(top_k.run_route, kernel_of=_kernel)


@gluon.jit
def _list_best(key: gl.tensor, lane: gl.tensor, R: gl.constexpr) -> gl.tuple:
    """The warp's largest distinct keys, and its sorted keys with one in each lane."""
    ROUNDS: gl.constexpr = max(R.rule.top_k, 2)  # a group's score is the sum of its best two
    distinct, listed, count = (), gl.full_like(key, top_k.BARRED), 0 * lane
    for _ in gl.static_range(ROUNDS):
        best = ptx.warp_max(key)
        distinct += (best,)
        listed = gl.where(lane >= count, best, listed)
        count += ptx.count_bits(ptx.ballot(key == best))
        key = gl.where(key == best, top_k.BARRED, key)
    return distinct, listed


@gluon.jit
def _is_kept(group_score: gl.tensor, group: gl.tensor, R: gl.constexpr) -> gl.tensor:
    GROUPS: gl.constexpr = R.rule.groups
    ahead = 0 * group_score
    for other in gl.static_range(GROUPS):
        ahead += (ptx.from_lane(group_score, other * (32 // R.warps)) + (other < group) > group_score).to(
            gl.int32
        )
    return (ahead < R.rule.top_groups) & (group < R.rule.groups)


@gluon.jit(repr=named("top_k_wide"))
def _top_k(
    logits: gl.tensor,
    correction: gl.tensor,
    logit_bias: gl.tensor,
    weights: gl.tensor,
    ids: gl.tensor,
    gate: gl.tensor,
    counters: gl.tensor,
    padding: gl.tensor,
    R: gl.constexpr,
) -> None:
    RULE: gl.constexpr = R.rule
    WARPS: gl.constexpr = R.warps
    TOP_K: gl.constexpr = RULE.top_k
    SHARING: gl.constexpr = 32 // WARPS
    HAS_GROUPS: gl.constexpr = RULE.top_groups < RULE.groups  # then each warp has one
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, WARPS, SHARING], [WARPS, 1, 1], [2, 1, 0])
    own, other = index_along(0, WARPS, LAYOUT), index_along(1, WARPS, LAYOUT)
    lane = other * SHARING + index_along(2, SHARING, LAYOUT)
    expert = 32 * own + lane
    score, key = top_k.score_and_key(
        logits, correction, logit_bias, gate, counters, expert, expert < R.experts, R
    )
    if padding is not None:
        pads = top_k.is_padding(padding)
    distinct, listed = _list_best(key, lane, R)
    if HAS_GROUPS:
        group_score = (
            distinct[0] if correction is None else top_k.key_of_sum(distinct[0], ptx.from_lane(listed, 1))
        )
        listed = gl.where(lane >= _GROUP_SCORE_AT, group_score, listed)
    lists = gl.allocate_shared_memory(gl.int32, [WARPS, 32], plain(2), gl.reshape(listed, [WARPS, 32]))
    rivals = ()
    for first in gl.static_range(0, TOP_K, SHARING):
        rival = lists.slice(first, SHARING, 1).load(gl.SliceLayout(0, LAYOUT))[None, :, :]
        rival = gl.where(first + lane % SHARING < TOP_K, rival, top_k.BARRED)
        rivals += (rival + (other < own),)  # of equal keys, the lower id ranks first
    is_open = expert < R.experts
    if HAS_GROUPS:
        is_kept = _is_kept(
            lists.slice(_GROUP_SCORE_AT, SHARING, 1).load(gl.SliceLayout(0, LAYOUT))[None, :, :], other, R
        )
        rivals = [gl.where(is_kept, rival, top_k.BARRED) for rival in rivals]
        is_open &= ptx.from_lane(is_kept.to(gl.int32), own * SHARING) != 0
    slot = gl.full_like(key, TOP_K)
    for turn in gl.static_range(TOP_K):
        ahead = 0 * key
        for index in gl.static_range(len(rivals)):
            ahead += (rivals[index] > distinct[turn]).to(gl.int32)
        is_this = key == distinct[turn]
        slot = gl.where(
            is_this, ptx.warp_sum(ahead) + ptx.count_bits(ptx.ballot(is_this) & (1 << lane) - 1), slot
        )
    is_chosen = is_open & (slot < TOP_K)
    slot += gl.program_id(0) * TOP_K
    gl.store(ids + slot, expert if padding is None else gl.where(pads, -1, expert), is_chosen)
    weight = top_k.weights_of(gl.where(is_chosen, score, 0.0), R)
    gl.store(weights + slot, weight if padding is None else gl.where(pads, 0.0, weight), is_chosen)
