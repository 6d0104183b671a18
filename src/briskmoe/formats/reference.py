"""The layer, the router and the dense GEMM in plain PyTorch: what CPU tensors run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from briskmoe.activation import Activation
from briskmoe.formats.elements import decode_e2m1, encode_fp8
from briskmoe.formats.groups import apply_scale, quantize_fp8, quantize_mxfp4

_ROWS_AT_ONCE = 2048

# Float32 rows in, the same rows at a lower precision out.
Rounding = Callable[[torch.Tensor], torch.Tensor]
# Float32 rows and the expert of each in, their products with those experts' matrices out.
Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def runs_of(rows: torch.Tensor, experts: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Each expert with its neighbouring rows."""
    distinct, counts = experts.unique_consecutive(return_counts=True)
    return zip(distinct.tolist(), rows.split(counts.tolist()))


def multiply_by(matrix_of: Callable[[int], torch.Tensor]) -> Multiply:
    return lambda x, experts: torch.cat([rows @ matrix_of(expert).T for expert, rows in runs_of(x, experts)])


def rounding_to(precision: str, fp8: torch.dtype, static_scale: torch.Tensor | None = None) -> Rounding:
    """What a GEMM at `precision` does to its activations."""

    def round_rows(rows: torch.Tensor) -> torch.Tensor:
        if precision == "a16":
            return rows
        if precision == "a4":
            codes, scale = quantize_mxfp4(rows)
            return apply_scale(decode_e2m1(codes), scale)
        if static_scale is not None:
            return encode_fp8(rows / static_scale, fp8).float() * static_scale
        codes, scale = quantize_fp8(rows, fp8)
        return codes.float() * scale

    return round_rows


@dataclass(frozen=True)
class Projection:
    """One GEMM of every expert."""

    multiply: Multiply
    bias: torch.Tensor | None  # [E, N]
    rounding: Rounding

    def add_bias(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        return rows if self.bias is None else rows + self.bias[experts]


def activate(z: torch.Tensor, activation: Activation, gated: bool) -> torch.Tensor:
    gate, up = z.chunk(2, dim=-1) if gated else (z, None)
    if activation.limit is not None:
        gate = gate if activation.name == "swiglustep" else gate.clamp_max(activation.limit)
        up = None if up is None else up.clamp(-activation.limit, activation.limit)
    gate = _gate_factor(gate, activation)
    return gate if up is None else gate * _up_factor(up, activation)


def _gate_factor(gate: torch.Tensor, activation: Activation) -> torch.Tensor:
    match activation.name:
        case "gelu":
            return F.gelu(gate)
        case "gelu_tanh":
            return F.gelu(gate, approximate="tanh")
        case "relu2":
            return gate.relu().square()
        case "swiglu":
            return gate * torch.sigmoid(activation.alpha * gate)
        case "swiglustep":
            return F.silu(gate).clamp(max=activation.limit)
        case "situv2":
            return activation.beta * torch.tanh(gate / activation.beta) * torch.sigmoid(gate)
    return F.silu(gate)


def _up_factor(up: torch.Tensor, activation: Activation) -> torch.Tensor:
    match activation.name:
        case "swiglu":
            return up + 1
        case "situv2":
            return activation.linear_beta * torch.tanh(up / activation.linear_beta)
    return up


def local_ids(
    ids: torch.Tensor, experts: int, expert_map: torch.Tensor | None, row_count: torch.Tensor | None
) -> torch.Tensor:
    """The local expert of each slot, or -1 for a slot that contributes nothing."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known].long(), -1)
    live = (ids >= 0) & (ids < experts)
    if row_count is not None:
        live &= torch.arange(len(ids), device=ids.device).unsqueeze(1) < row_count
    return torch.where(live, ids, -1)


def moe(
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    up: Projection,
    down: Projection,
    *,
    activation: Activation,
    gated: bool,
    weight_on_input: bool,
    row_by_row: bool = False,
) -> torch.Tensor:
    """Float32 [T, H]. `ids` come from `local_ids`.

    The order of a BLAS's sums depends on the number of rows. `row_by_row` makes that number one.
    """
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    sorted_ids, sorted_slots = ids.flatten().sort(stable=True)
    step = 1 if row_by_row else _ROWS_AT_ONCE
    for first in range(int((sorted_ids < 0).sum()), len(sorted_ids), step):
        experts, slots = sorted_ids[first : first + step], sorted_slots[first : first + step]
        tokens, weight = slots // ids.shape[1], weights.flatten()[slots].unsqueeze(1)
        z = up.multiply(up.rounding(x[tokens].float()), experts)
        z = up.add_bias(z * weight if weight_on_input else z, experts)
        y = down.add_bias(down.multiply(down.rounding(activate(z, activation, gated)), experts), experts)
        total.index_add_(0, tokens, y if weight_on_input else y * weight)
    return total


def dense(x: torch.Tensor, projection: Projection) -> torch.Tensor:
    """Float32 [M, N], for a projection that has one matrix."""
    experts = x.new_zeros(len(x), dtype=torch.int64)
    return projection.add_bias(projection.multiply(projection.rounding(x.float()), experts), experts)


def route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    top_k: int,
    scoring: str,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    shared_experts: int,
    shared_weight: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 weights and int32 ids, best first, then the shared experts."""
    tokens, experts = logits.shape
    scores = _scores(logits.float(), scoring)
    # NaN ranks below every number, yet above the experts of dropped groups.
    lowest = torch.finfo(torch.float32).min
    ranks = (scores if bias is None else scores + bias).nan_to_num(nan=lowest, neginf=lowest)
    if top_groups < groups:
        members = ranks.unflatten(1, (groups, -1))
        group_ranks = members.amax(-1) if bias is None else members.topk(2).values.sum(-1)
        dropped = torch.ones_like(group_ranks, dtype=torch.bool)
        dropped.scatter_(1, _best(group_ranks, top_groups), False)
        ranks = members.masked_fill(dropped.unsqueeze(-1), -torch.inf).flatten(1)
    ids = _best(ranks, top_k)
    weights = scores.gather(1, ids)
    if renormalize:
        total = weights.sum(-1, keepdim=True)
        weights = weights / total.masked_fill(total == 0, 1)
    shared_ids = torch.arange(experts, experts + shared_experts, device=ids.device).expand(tokens, -1)
    return (
        F.pad(weights * scale, (0, shared_experts), value=shared_weight),
        torch.cat((ids, shared_ids), dim=1).int(),
    )


def _scores(logits: torch.Tensor, scoring: str) -> torch.Tensor:
    if scoring == "sqrtsoftplus":  # far below 0 softplus is exp, and would underflow long before its root
        return torch.where(logits < -20, (logits / 2).exp(), F.softplus(logits).sqrt())
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


def _best(ranks: torch.Tensor, count: int) -> torch.Tensor:
    """Unlike `topk`, gives ties to the lower index."""
    return ranks.argsort(dim=-1, descending=True, stable=True)[:, :count]
