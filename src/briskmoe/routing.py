"""The router: logits in, each token's experts and their weights out."""

import torch

from briskmoe.calls import dispatch, ops
from briskmoe.calls.batch_checks import check_padding
from briskmoe.calls.gradients import any_requires_grad, refuse_backward
from briskmoe.calls.model_checks import check_rule
from briskmoe.checks.arguments import FLOATS, MAX_EXPERTS, check_shape, check_tensor, shape_error
from briskmoe.specs import RoutingRule


def route(
    logits: torch.Tensor,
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
    padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 weights and int32 ids, both [T, top_k + shared_experts], from `logits` ([T, E]).

    Args:
        scoring: "softmax", "sigmoid", or "sqrtsoftplus", which is sqrt(log(1 + exp(logit))).
        bias: [E], added to the scores for the choice but not for the weights.
        groups, top_groups: choose only from the `top_groups` best of `groups` equal runs of experts.
            A group ranks by its best score, or with a bias by the sum of its best two.
        renormalize: divide the chosen scores by their sum.
        scale: multiplies the chosen weights last.
        shared_experts, shared_weight: append ids E, E + 1, ... to every row, each with this weight.
        padding: the rows that pad the batch, as bool [T] or as the first of them in an int32 scalar.
            Their ids are -1 and their weights 0.

    Ties go to the lower id. A row of NaN still gets distinct, valid ids.
    """
    check_tensor("logits", logits, FLOATS)
    if logits.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"logits: got a tensor on {logits.device}; expected a cpu, cuda or meta device")
    if logits.dim() != 2 or not 0 < logits.shape[1] <= MAX_EXPERTS:
        raise shape_error("logits", logits, f"[T, E] with E from 1 to {MAX_EXPERTS}")
    experts = logits.shape[1]
    if bias is not None:
        check_shape("bias", check_tensor("bias", bias, FLOATS, logits.device), (experts,))
    check_padding(padding, logits)
    options = top_k, scoring, groups, top_groups, renormalize, scale, shared_experts, shared_weight
    rule = check_rule(experts, bias is not None, *options)
    if not (ops.tracing(logits) or any_requires_grad(logits, bias)):
        return dispatch.route(logits, bias, RoutingRule(*rule), padding)
    weights, ids = ops.route(*ops.detached(logits, bias), *rule, padding)
    return refuse_backward(weights, logits, bias), ids
