"""The Hopper family: Gluon kernels on weights in the order of the tensor cores' registers."""

from collections.abc import Hashable

import torch

from briskmoe.kernels.common import chunking
from briskmoe.kernels.family import BlockSchedule, RouterGemm, Schedule, TopK
from briskmoe.kernels.hopper import layout as layout
from briskmoe.kernels.hopper import limits, rules
from briskmoe.specs import BATCHED, GROUPED, CallSpec, LayerSpec, Plan, RoutingRule, Stage, Target

NAME, SCHEDULES = rules.FAMILY, rules.SCHEDULES
candidates, ranked_paths = rules.candidates, rules.ranked_paths
_MOST_GRID_ROWS = 65535
_MOST_SHARED_TOKENS = 64  # for a shared expert inside the streamed GEMMs, which read it once for each tile


def why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    up, down = plan.up.tile, plan.down.tile
    if layer.is_dense != (plan.schedule in ("dense", "scaled_mm")):
        return f"{plan.schedule} is for another kind of layer"
    if plan.schedule == "scaled_mm":
        fits = limits.can_use_scaled_mm(layer.up, target) and plan.up == Stage("a8")
        return None if fits else "torch._scaled_mm takes only e4m3fn rows with one scale each, at a8"
    if not (limits.can_stream_rows(layer.up, target) if layer.is_dense else layer.up.layout == layout.NAME):
        return "the weights are packed for another family"
    if plan.atomic:
        return "it has no atomic sums"
    if plan.path in (GROUPED, BATCHED) and up.block_m != down.block_m:
        return "both GEMMs read the sort's tiles, so they need one block_m"
    if plan.schedule in ("pipelined", "batched"):
        reason = limits.why_not_pipelined(layer.up, plan.up, target)
        return reason or limits.why_not_pipelined(layer.down, plan.down, target)
    sums = plan.schedule in limits.SUMMING
    widths = {"direct": (1,), "streamed": (8, 16), "dense": (1, 2, 8, 16, 32)}.get(plan.schedule, (2, 8))
    if up.block_m not in widths or down.block_m not in ((1,) if sums else widths):
        return f"{plan.schedule} has no kernels for these values of block_m"
    if call.slots // up.block_m + layer.up.experts > _MOST_GRID_ROWS:
        return "the batch has too many tiles for one grid"
    reason = limits.why_not_streamed(layer.up, plan.up, is_summing=False)
    return reason or limits.why_not_streamed(layer.down, plan.down, sums)


def arithmetic(plan: Plan) -> Hashable:
    """A pipelined tile adds along K in one order, whatever its block_m."""
    return plan.precisions if plan.schedule == "pipelined" else plan


def bytes_per_token(layer: LayerSpec, call: CallSpec, plan: Plan) -> int:
    if plan.schedule == "batched":
        return 2 * layer.up.columns + 3 * layer.up.outputs + 32
    slabs = limits.slab_count(layer, call, plan) if plan.schedule == "pipelined" else 1
    return chunking.bytes_per_token(layer, call, plan, slabs)


def build(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    from briskmoe.kernels.hopper import schedules

    return schedules.BY_NAME[plan.schedule](layer, call, plan, target)


def build_with_shared(
    layer: LayerSpec, shared: LayerSpec, call: CallSpec, plan: Plan, target: Target
) -> BlockSchedule | None:
    # A much wider one would run long on the few programs that its share of the routed tiles gives it.
    is_narrow = shared.down.columns <= call.top_k * layer.down.columns
    if (
        plan.schedule not in limits.STREAMED
        or call.bucket > _MOST_SHARED_TOKENS
        or shared.up.layout != layout.NAME
        or not is_narrow
    ):
        return None
    from briskmoe.kernels.hopper import shared_expert

    return shared_expert.build(layer, shared, call, plan, target)


def router_gemm(x: torch.Tensor, weight: torch.Tensor, target: Target) -> RouterGemm | None:
    if not (_is_short(len(x), target) and x.dtype == weight.dtype == torch.bfloat16):
        return None
    from briskmoe.kernels.hopper.router_gemm import router_logits

    return router_logits


def top_k(rule: RoutingRule, experts: int, tokens: int, target: Target) -> TopK | None:
    has_groups = rule.top_groups < rule.groups
    # A softmax needs two more meetings of the warps, which take all that is gained.
    fits = rule.scoring != "softmax" and 64 < experts <= 512 and rule.top_k <= 16 and not rule.shared_experts
    if not (_is_short(tokens, target) and fits) or (has_groups and experts != 32 * rule.groups):
        return None
    from briskmoe.kernels.hopper.top_k import run_route

    return run_route


def _is_short(tokens: int, target: Target) -> bool:
    return tokens <= _MOST_SHARED_TOKENS and target.arch == "sm_90" and target.dependent_launch
