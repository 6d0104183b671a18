"""AITER's routers. All but `fused_topk` write into their arguments, where the ids' width gives topk.

Weights may be wider than the result. Their further columns are the caller's own, and stay as they are.
"""

from typing import Any

import torch

from briskmoe.checks.arguments import (
    FLOATS,
    INDICES,
    check_choice,
    check_integer,
    check_shape,
    check_tensor,
    shape_error,
)
from briskmoe.compat.aiter._arguments import check_axes
from briskmoe.routing import route

__all__ = ["biased_grouped_topk", "fused_topk", "grouped_topk", "topk_gating", "topk_sigmoid", "topk_softmax"]


def fused_topk(
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `topk` largest softmax scores and their ids, in the given tensors or in new ones."""
    tokens, _ = _check_logits(gating_output)
    if len(hidden_states) != tokens:
        raise shape_error("hidden_states", hidden_states, f"{tokens} rows, like gating_output")
    weights, ids = route(gating_output, topk, renormalize=bool(renormalize))
    if topk_weights is not None:
        _check_output("topk_weights", topk_weights, weights, FLOATS)
    if topk_ids is not None:
        _check_output("topk_ids", topk_ids, ids, INDICES)
    return (
        weights if topk_weights is None else _fill(topk_weights, weights),
        ids if topk_ids is None else _fill(topk_ids, ids),
    )


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """Softmax routing. The last `num_shared_experts` logits give sigmoid weights in columns after topk.

    `token_expert_indices` is scratch space in AITER, and is left as it is.
    """
    check_choice("shared_expert_scoring_func", shared_expert_scoring_func, ("", "sigmoid"))
    topk_gating(
        topk_weights, topk_indices, gating_output, None, need_renorm, 1.0, "softmax", num_shared_experts
    )


def topk_gating(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    gating_output: torch.Tensor,
    correction_bias: torch.Tensor | None = None,
    need_renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    score_func: str = "sqrtsoftplus",
    num_shared_experts: int = 0,
) -> None:
    """Chooses on score + bias, and weighs without the bias.

    The last `num_shared_experts` logits give sigmoid weights, unscaled, in the columns after topk.
    """
    _, columns = _check_logits(gating_output)
    check_integer("num_shared_experts", num_shared_experts, 0, columns - 1)
    check_choice("score_func", score_func, ("softmax", "sigmoid", "sqrtsoftplus"))
    routed = columns - num_shared_experts
    if correction_bias is not None:
        check_shape("correction_bias", check_tensor("correction_bias", correction_bias, FLOATS), (routed,))
    shared = gating_output[:, routed:].float().sigmoid() if num_shared_experts else None
    rule = dict(scoring=score_func, renormalize=bool(need_renorm), scale=routed_scaling_factor)
    logits = gating_output[:, :routed]
    _route_into(topk_weights, "topk_indices", topk_indices, logits, shared, bias=correction_bias, **rule)


def topk_sigmoid(topk_weights: torch.Tensor, topk_indices: torch.Tensor, gating_output: torch.Tensor) -> None:
    """The largest sigmoid scores, not renormalized."""
    topk_gating(topk_weights, topk_indices, gating_output, need_renorm=False, score_func="sigmoid")


def grouped_topk(
    gating_output: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Chooses among the `topk_group` groups that have the largest scores."""
    rule = _grouped(num_expert_group, topk_group, need_renorm, routed_scaling_factor)
    scoring = "softmax" if is_softmax else "sigmoid"
    _route_into(topk_weights, "topk_ids", topk_ids, gating_output, scoring=scoring, **rule)


def biased_grouped_topk(
    gating_output: torch.Tensor,
    correction_bias: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Chooses on sigmoid + bias, ranking groups by their best two. The weights leave out the bias."""
    bias = check_tensor("correction_bias", correction_bias, FLOATS)
    rule = _grouped(num_expert_group, topk_group, need_renorm, routed_scaling_factor)
    _route_into(topk_weights, "topk_ids", topk_ids, gating_output, scoring="sigmoid", bias=bias, **rule)


def _grouped(groups: int, top_groups: int, renormalize: bool, scale: float) -> dict[str, Any]:
    check_integer("num_expert_group", groups, 1)
    check_integer("topk_group", top_groups, 1, groups)
    return {"groups": groups, "top_groups": top_groups, "renormalize": bool(renormalize), "scale": scale}


def _check_logits(gating_output: torch.Tensor) -> torch.Size:
    return check_axes("gating_output", check_tensor("gating_output", gating_output, FLOATS), "M", "E")


def _width(name: str, ids: torch.Tensor) -> int:
    return int(check_axes(name, check_tensor(name, ids, INDICES), "M", "topk")[1])


def _check_output(
    name: str, out: torch.Tensor, result: torch.Tensor, dtypes: tuple[torch.dtype, ...]
) -> None:
    tokens, columns = result.shape
    if (
        check_tensor(name, out, dtypes, result.device).dim() != 2
        or len(out) != tokens
        or out.shape[1] < columns
    ):
        raise shape_error(name, out, f"[{tokens}, {columns}], or more columns")


def _fill(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    out[:, : result.shape[1]].copy_(result)
    return out


def _route_into(
    weights_out: torch.Tensor,
    ids_name: str,
    ids_out: torch.Tensor,
    logits: torch.Tensor,
    shared_weights: torch.Tensor | None = None,
    **rule: Any,
) -> None:
    _check_logits(logits)
    weights, ids = route(logits, _width(ids_name, ids_out), **rule)
    if shared_weights is not None:
        weights = torch.cat([weights, shared_weights], 1)
    _check_output("topk_weights", weights_out, weights, FLOATS)
    _check_output(ids_name, ids_out, ids, INDICES)
    _fill(weights_out, weights)
    _fill(ids_out, ids)
