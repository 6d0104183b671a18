"""The whole MoE block of a decoder layer."""

from collections.abc import Callable
from typing import Any, Self

import torch

from briskmoe.calls import ops
from briskmoe.calls.batch_checks import (
    check_expert_map,
    check_order,
    check_output,
    check_padding,
    check_plan_options,
)
from briskmoe.calls.block import block_spec, run_block
from briskmoe.calls.gradients import any_requires_grad, refuse_backward
from briskmoe.calls.model_checks import check_rule
from briskmoe.checks.arguments import (
    FLOATS,
    HALVES,
    MAX_EXPERTS,
    check_flag,
    check_shape,
    check_tensor,
    check_width,
    shape_error,
)
from briskmoe.experts import Experts, check_experts
from briskmoe.kernels.operands import Block, RouterTensors
from briskmoe.specs import BlockSpec, CallSpec


class Router(torch.nn.Module):
    """The router's [E, H] matrix, and how its logits choose experts. Run it with `moe_block`.

    The tensors are held as buffers, without a copy. The other options are those of `route`.

    Args:
        logit_bias: [E], the bias of the router's linear layer, as in GPT-OSS.
        shared_gate: [H] or [1, H]. The shared expert's result is multiplied by sigmoid(x·shared_gate).
    """

    weight: torch.Tensor
    bias: torch.Tensor | None
    logit_bias: torch.Tensor | None
    shared_gate: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor,
        top_k: int,
        *,
        scoring: str = "softmax",
        bias: torch.Tensor | None = None,
        groups: int = 1,
        top_groups: int | None = None,
        renormalize: bool = True,
        scale: float = 1.0,
        shared_experts: int = 0,
        shared_weight: float = 1.0,
        logit_bias: torch.Tensor | None = None,
        shared_gate: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        if check_tensor("weight", weight, FLOATS).dim() != 2 or not 0 < len(weight) <= MAX_EXPERTS:
            raise shape_error("weight", weight, f"[E, H] with E from 1 to {MAX_EXPERTS}")
        (experts, hidden), device = weight.shape, weight.device
        check_width("weight", "hidden size", hidden)
        for name, each in (("bias", bias), ("logit_bias", logit_bias)):
            if each is not None:
                check_shape(name, check_tensor(name, each, FLOATS, device), (experts,))
        if shared_gate is not None:
            check_shape(
                "shared_gate",
                check_tensor("shared_gate", shared_gate, [weight.dtype], device),
                (hidden,),
                (1, hidden),
            )
            shared_gate = shared_gate.flatten()
        options = top_k, scoring, groups, top_groups, renormalize, scale, shared_experts, shared_weight
        # As the op takes it: JSON, but without `json`, which torch.compile cannot trace.
        rule = check_rule(experts, bias is not None, *options)
        self._rule = str(list(rule)).lower().replace("'", '"')
        self._appended = shared_experts
        for name, each in zip(RouterTensors._fields, (weight, bias, logit_bias, shared_gate)):
            self.register_buffer(name, None if each is None else each.detach())

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A parent's cast only moves the tensors: rounding a float32 bias would change tokens' experts."""

        def uncast(tensor: torch.Tensor) -> torch.Tensor:
            applied = fn(tensor)
            return applied if applied.dtype == tensor.dtype else tensor.to(applied.device)

        return super()._apply(uncast, recurse)

    def _tensors(self, padding: torch.Tensor | None = None) -> RouterTensors:
        return RouterTensors(self.weight, self.bias, self.logit_bias, self.shared_gate, padding)

    def _spec(
        self, tensors: RouterTensors, shared: Experts | None = None, precision: str = "a16"
    ) -> BlockSpec:
        return block_spec(
            tensors, ops.rule_from(self._rule), shared._layer.spec if shared else None, precision
        )


def moe_block(
    x: torch.Tensor,
    router: Router,
    experts: Experts,
    shared: Experts | None = None,
    *,
    precision: str | None = None,
    expert_map: torch.Tensor | None = None,
    padding: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    deterministic: bool = True,
    batch_invariant: bool = False,
    return_routing: bool = False,
) -> Any:
    """Routes each row of `x` ([T, H]), runs its experts, and adds the `shared` expert's result.

    `shared` holds one expert, of any width and format. `padding` is that of `route`, and the other options
    are those of `fused_moe`. With `return_routing`, the result is (y, weights, ids), where the ids are
    those before `expert_map`.
    """
    check_block(router, experts, shared, is_mapped=expert_map is not None)
    check_tensor("x", x, HALVES if experts.device.type == "cuda" else FLOATS, experts.device)
    if x.dim() != 2 or x.shape[1] != experts.hidden_size:
        raise shape_error("x", x, f"[T, {experts.hidden_size}]")
    check_expert_map(expert_map, experts.device)
    check_padding(padding, x)
    check_output(x, out, experts.hidden_size)
    check_order(deterministic, batch_invariant, None)
    check_flag("return_routing", return_routing)
    precisions = [
        check_plan_options(precision, each.precision, None) for each in (experts, shared or experts)
    ]
    router_tensors = router._tensors(padding)
    if ops.tracing(x) or any_requires_grad(x, out, *router_tensors):
        tensors = ops.detached(x, expert_map), ops.detached(*router_tensors)
        layers = (
            experts._operands,
            shared._operands if shared else [],
            experts._description,
            shared._description if shared else None,
        )
        y, weights, ids = ops.moe_block(
            *tensors[0], tensors[1], *layers, *precisions, not deterministic, batch_invariant, router._rule
        )
        y, weights = refuse_backward(y, x, *router_tensors), refuse_backward(weights, x, *router_tensors)
        y = y if out is None else out.copy_(y)
    else:
        call = CallSpec(
            out_dtype=x.dtype,
            precision=precisions[0],
            atomic=not deterministic,
            invariant=batch_invariant,
            block=router._spec(router_tensors, shared, precisions[1]),
        )
        block = Block(experts._layer, router_tensors, shared._layer if shared else None)
        y, weights, ids = run_block(x, block, call, expert_map, out)
    return (y, weights, ids) if return_routing else y


def check_block(router: Router, experts: Experts, shared: Experts | None, is_mapped: bool) -> None:
    if not isinstance(router, Router):
        raise TypeError(f"router: got {type(router).__name__}; expected briskmoe.Router")
    check_experts("experts", experts)
    check_tensor("router.weight", router.weight, FLOATS, experts.device)
    # A router of another size would drop slots or leave experts unused, in silence.
    routed = len(router.weight) if is_mapped else experts.num_experts - router._appended
    check_shape("router.weight", router.weight, (routed, experts.hidden_size), note="to fit the experts")
    if shared is None:
        if router.shared_gate is not None:
            raise ValueError("shared: got None; expected an Experts, since the router has a shared_gate")
        return
    check_experts("shared", shared)
    if (shared.num_experts, shared.hidden_size, shared.device) != (1, experts.hidden_size, experts.device):
        got = f"{shared.num_experts} of hidden size {shared.hidden_size} on {shared.device}"
        raise ValueError(f"shared: got {got}; expected 1 of {experts.hidden_size} on {experts.device}")
