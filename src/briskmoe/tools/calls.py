"""The kernels that a call would launch, found without a GPU or any weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from briskmoe.block import Router
from briskmoe.calls.dispatch import empty_routing, launches_of
from briskmoe.calls.ops import rule_from
from briskmoe.checks.arguments import MAX_EXPERTS, WIDTH_STEP, check_integer
from briskmoe.plans.shape import Shape
from briskmoe.specs import CallSpec, LayerSpec, Plan, RoutingRule, Target
from briskmoe.tools.synthetic import meta_layer

if TYPE_CHECKING:
    from briskmoe.kernels.runtime.launch import Launch


@dataclass(frozen=True)
class LayerCall:
    """Small enough to be sent to a worker, which finds the same launches again."""

    shape: Shape
    call: CallSpec
    plan: Plan
    target: Target
    spec: LayerSpec | None = None  # where the weights' values make it differ from that of `meta_layer`

    def launches(self) -> list[Launch]:
        layer = meta_layer(self.shape, self.target.arch)
        layer = layer._replace(spec=self.spec or layer.spec)
        shared = meta_layer(self.shape.shared_expert, self.target.arch) if self.shape.shared_expert else None
        return launches_of(layer, self.call, self.plan, self.target, shared)

    def __str__(self) -> str:
        return f"{self.shape}, {self.call.bucket} tokens, {self.plan.name}"


class RouterOptions(NamedTuple):
    rule: RoutingRule
    experts: int
    bias: bool
    logit_bias: bool
    shared_gate: bool


def router_options(experts: int, top_k: int, **options: Any) -> RouterOptions:
    """Refuses what a call would."""
    bias, *others = (options.pop(name, False) for name in RouterOptions._fields[2:])
    weight = torch.empty(check_integer("experts", experts, 1, MAX_EXPERTS), WIDTH_STEP, device="meta")
    router = Router(weight, top_k, bias=weight[:, 0] if bias else None, **options)
    return RouterOptions(rule_from(router._rule), experts, bias, *others)


def router_launches(
    rule: RoutingRule,
    experts: int,
    target: Target,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    padding: torch.dtype | None = None,
) -> list[Launch]:
    from briskmoe.kernels.ops.top_k import run_route
    from briskmoe.kernels.runtime.launch import recording

    logits = torch.empty(1, experts, dtype=dtype, device="meta")
    bias = logits.new_empty(experts, dtype=bias_dtype) if bias_dtype else None
    routing = empty_routing(logits, rule.top_k + rule.shared_experts)
    marks = logits.new_empty(1, dtype=padding) if padding else None
    with recording() as launches:
        run_route(logits, bias, *routing, rule, target, padding=marks)
    return launches
