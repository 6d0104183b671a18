"""Runs a whole MoE block: the router, the routed experts and a shared expert."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F

from briskmoe.calls import dispatch
from briskmoe.kernels.families import BLOCK_FAMILIES, block_schedule_of
from briskmoe.kernels.family import BlockSchedule
from briskmoe.kernels.operands import Batch, Layer, on_meta
from briskmoe.plans.choice import choose
from briskmoe.specs import CallSpec, Plan, RoutingRule, Target

if TYPE_CHECKING:
    from briskmoe.kernels.runtime.launch import Launch


class RouterTensors(NamedTuple):
    weight: torch.Tensor  # [E, H]
    bias: torch.Tensor | None  # [E], added to the scores for the choice
    logit_bias: torch.Tensor | None  # [E]
    shared_gate: torch.Tensor | None  # [H]


class Routed(NamedTuple):
    weights: torch.Tensor
    ids: torch.Tensor
    gate: torch.Tensor | None  # [T, 1], of the shared expert
    counter: Any = None  # from kernels, for a `BlockSchedule`


def run_block(
    x: torch.Tensor,
    router: RouterTensors,
    rule: RoutingRule,
    layers: tuple[Layer, Layer | None],
    options: tuple[CallSpec, CallSpec],
    expert_map: torch.Tensor | None,
    out: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, and the routing's weights and ids. Each pair is the routed, then the shared."""
    x, (experts, shared) = dispatch.aligned(x), layers
    if shared is None:
        weights, ids, *_ = route_hidden(x, router, rule, options[0].invariant)
        return dispatch.moe(experts, Batch(x, weights, ids, out, None, expert_map), options[0]), weights, ids
    if fused := _fused_schedule(x, rule, experts, shared, expert_map, options[0]):
        weights, ids, gate, counter = route_hidden(x, router, rule, invariant=False)
        result = dispatch.result_for(out, (x, expert_map), x.shape, x.dtype)
        mapping = None if expert_map is None else expert_map.contiguous()
        with dispatch.current(x.device):
            fused(experts, shared, Batch(x, weights, ids, result, None, mapping), gate, counter)
        return dispatch.deliver(result, out), weights, ids
    first = x.new_zeros((len(x), 1), dtype=torch.int32)
    from_shared = dispatch.moe(
        shared, Batch(x, torch.ones_like(first, dtype=torch.float32), first, None), options[1]
    )
    weights, ids, gate, _ = route_hidden(x, router, rule, options[0].invariant)
    routed = dispatch.moe(experts, Batch(x, weights, ids, None, None, expert_map), options[0])
    result = routed if out is None else out.detach()
    if gate is None:
        torch.add(routed, from_shared, out=result)
    elif x.is_cuda:
        torch.addcmul(routed, from_shared, gate, out=result)
    else:  # addcmul fuses its multiplication only in some elements, which would depend on the batch
        torch.add(routed, from_shared * gate, out=result)
    return routed if out is None else out, weights, ids


def _fused_schedule(
    x: torch.Tensor,
    rule: RoutingRule,
    experts: Layer,
    shared: Layer,
    expert_map: torch.Tensor | None,
    options: CallSpec,
) -> BlockSchedule | None:
    """The routed experts' launches with the shared expert in them, where the plan has such."""
    if (target := dispatch.target_for(x.device)) is None or not len(x):
        return None
    ids = torch.empty((len(x), rule.top_k + rule.shared_experts), dtype=torch.int32, device="meta")
    call = Batch(x, None, ids, None, None, expert_map).spec(options)
    return block_schedule_of(experts.spec, shared.spec, call, choose(experts.spec, call, target).plan, target)


def fused_launches(experts: Layer, shared: Layer, call: CallSpec, plan: Plan, target: Target) -> list[Launch]:
    """What `run_block` would launch for both layers together, with and without a gate."""
    from briskmoe.kernels.runtime.launch import recording

    with recording() as launches:
        if fused := block_schedule_of(experts.spec, shared.spec, call, plan, target):
            batch = Batch.of_spec(experts.spec, call, call.bucket)
            for gate in (None, batch.weights.new_empty((call.bucket, 1))):
                fused(on_meta(experts), on_meta(shared), batch, gate, batch.x.new_empty(2, dtype=torch.int32))
    return launches


def route_hidden(x: torch.Tensor, router: RouterTensors, rule: RoutingRule, invariant: bool) -> Routed:
    target = dispatch.target_for(x.device)
    if target is not None and len(x):
        with dispatch.current(x.device):
            return route_in_kernels(x, router, rule, invariant, target)
    if not invariant or len(x) < 2:
        return _route_in_torch(x, router, rule)
    weights, ids, gates, _ = zip(*(_route_in_torch(row, router, rule) for row in x.split(1)))
    return Routed(
        torch.cat(weights), torch.cat(ids), None if router.shared_gate is None else torch.cat(gates)
    )


def route_in_kernels(
    x: torch.Tensor, router: RouterTensors, rule: RoutingRule, invariant: bool, target: Target
) -> Routed:
    from briskmoe.kernels.common.router import run_route
    from briskmoe.kernels.common.router_gemm import router_logits

    bias, logit_bias, gate_row = (each if each is None else dispatch.aligned(each) for each in router[1:])
    weight = dispatch.aligned(router.weight)
    counter = x.new_empty(2, dtype=torch.int32)
    families = [] if invariant else BLOCK_FAMILIES.values()
    if faster := next(filter(None, (each.router_gemm(x, weight, target) for each in families)), None):
        parts = faster(x, weight, gate_row, target)
    else:
        parts = router_logits(x, weight, gate_row, invariant, target)
    weights, ids = dispatch.empty_routing(x, rule.top_k + rule.shared_experts)
    gate = None if gate_row is None else x.new_empty((len(x), 1), dtype=torch.float32)
    top_k = next(
        filter(None, (each.top_k(rule, len(weight), len(x), target) for each in families)), run_route
    )
    top_k(parts, bias, weights, ids, rule, target, logit_bias, gate, counter)
    return Routed(weights, ids, gate, counter)


def _route_in_torch(x: torch.Tensor, router: RouterTensors, rule: RoutingRule) -> Routed:
    with dispatch.float32_inference():
        x, gate = x.float(), router.shared_gate
        logits = F.linear(x, router.weight.float())
        logits = logits if router.logit_bias is None else logits + router.logit_bias
        weights, ids = dispatch.route(logits, router.bias, rule)
        return Routed(weights, ids, None if gate is None else F.linear(x, gate.float()[None]).sigmoid())
