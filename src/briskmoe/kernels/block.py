"""The launches of a whole MoE block, in order: the router's, then the routed and the shared experts'.

Each dependent launch adds about 1 µs to a short batch, and joining a second stream several. So a short
batch's shared expert runs inside the routed up GEMM, where its schedule can hold it.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import replace

import torch

from briskmoe.kernels import routers
from briskmoe.kernels.operands import Batch, Block, Launcher, RouterTensors, SharedExpert
from briskmoe.specs import BlockPlan, BlockSpec, CallSpec, LayerSpec, Plan, Target

ROUTER_LAUNCHES = 2
Route = Callable[[RouterTensors, Batch], tuple[torch.Tensor | None, torch.Tensor]]


def build_router(block: BlockSpec, call: CallSpec, plan: BlockPlan, target: Target) -> Route:
    """It fills the batch's weights and ids, and returns a `SharedExpert`'s gate and counters."""
    logits_of = pkgutil.resolve_name(routers.GEMMS[plan.router_gemm].run)
    top_k = pkgutil.resolve_name(routers.TOP_KS[plan.top_k].run)

    def route(router: RouterTensors, batch: Batch) -> tuple[torch.Tensor | None, torch.Tensor]:
        x = batch.x
        counters = x.new_empty(2, dtype=torch.int32)
        gate = None if router.shared_gate is None else x.new_empty((x.shape[0], 1), dtype=torch.float32)
        logits = logits_of(x, router.weight, router.shared_gate, call.invariant, target)
        top_k(
            logits,
            router.bias,
            batch.weights,
            batch.ids,
            block.rule,
            target,
            router.logit_bias,
            gate,
            counters,
            router.padding,
        )
        return gate, counters

    return route


def build(
    launcher_of: Callable[[LayerSpec, CallSpec, Plan, Target], Launcher],
    layer: LayerSpec,
    call: CallSpec,
    plan: Plan,
    target: Target,
) -> Launcher:
    assert call.block and plan.block
    route = build_router(call.block, call, plan.block, target)
    routed, apart = launcher_of(layer, call, replace(plan, block=None), target), plan.block.shared
    if apart and call.block.shared:
        shared = launcher_of(call.block.shared, call.of_shared_expert(), apart, target)

    def run(block: Block, batch: Batch) -> None:
        gate, counters = route(block.router, batch)
        if block.shared and not apart:
            return routed(block.experts, batch, SharedExpert(block.shared, gate, counters))
        routed(block.experts, batch)
        if block.shared:
            shared(block.shared, alone := of_one_expert(batch.x))
            add_shared(batch.out, alone.out, gate)

    return run


def of_one_expert(x: torch.Tensor) -> Batch:
    ids = x.new_zeros((len(x), 1), dtype=torch.int32)
    return Batch(x, torch.ones_like(ids, dtype=torch.float32), ids, torch.empty_like(x))


def add_shared(out: torch.Tensor, from_shared: torch.Tensor, gate: torch.Tensor | None) -> None:
    if gate is None:
        out.detach().add_(from_shared)
    elif out.is_cuda:
        out.detach().addcmul_(from_shared, gate)
    else:  # addcmul fuses its multiplication only in some elements, which would depend on the batch
        out.detach().add_(from_shared * gate)
