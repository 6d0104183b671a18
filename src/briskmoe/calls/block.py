"""Runs a whole MoE block: through the one dispatch on a GPU, and part by part on a CPU."""

import torch
import torch.nn.functional as F

from briskmoe.calls import dispatch
from briskmoe.kernels.block import add_shared, of_one_expert
from briskmoe.kernels.operands import Batch, Block, RouterTensors
from briskmoe.specs import BlockSpec, CallSpec, LayerSpec, RoutingRule

Routed = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # weights, ids and the shared expert's gate


def block_spec(
    router: RouterTensors, rule: RoutingRule, shared: LayerSpec | None, precision: str
) -> BlockSpec:
    """`precision` is the shared expert's."""
    dtypes = tuple(None if each is None else each.dtype for each in router)
    return BlockSpec(rule, router.weight.shape[0], dtypes, shared, precision)


def run_block(
    x: torch.Tensor,
    block: Block,
    options: CallSpec,
    expert_map: torch.Tensor | None,
    out: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, and the routing's weights and ids."""
    assert options.block
    rule = options.block.rule
    if dispatch.target_for(x.device) is not None:
        weights, ids = dispatch.empty_routing(x, rule.top_k + rule.shared_experts)
        router = RouterTensors._make(
            each if each is None else dispatch.aligned(each) for each in block.router
        )
        block = Block(block.experts, router, block.shared)
        return dispatch.moe(block, Batch(x, weights, ids, out, None, expert_map), options), weights, ids
    parts = x.split(1) if options.invariant else [x]  # a product's bits can depend on its number of rows
    weights, ids, gate = map(torch.cat, zip(*(_route_in_torch(part, block.router, rule) for part in parts)))
    weights, ids = dispatch.without_padding(weights, ids, block.router.padding)
    y = dispatch.moe(block.experts, Batch(x, weights, ids, None, None, expert_map), options)
    if block.shared:
        from_shared = dispatch.moe(block.shared, of_one_expert(x), options.of_shared_expert())
        add_shared(y, from_shared, gate)
    return dispatch.deliver(y, out), weights, ids


def _route_in_torch(x: torch.Tensor, router: RouterTensors, rule: RoutingRule) -> Routed:
    with dispatch.float32_inference():
        x, gate = x.float(), router.shared_gate
        logits = F.linear(x, router.weight.float())
        logits = logits if router.logit_bias is None else logits + router.logit_bias
        factor = x.new_ones(len(x), 1) if gate is None else F.linear(x, gate.float()[None]).sigmoid()
        return *dispatch.route(logits, router.bias, rule), factor
