"""The MoE layer."""

import torch

from briskmoe.calls import dispatch, ops
from briskmoe.calls.batch_checks import (
    check_input,
    check_input_scale,
    check_order,
    check_output,
    check_plan_options,
    check_routing,
    expected_bucket,
)
from briskmoe.calls.gradients import any_requires_grad, refuse_backward
from briskmoe.checks.arguments import INDICES, check_shape, check_tensor, shape_error
from briskmoe.experts import Experts, check_experts
from briskmoe.kernels.operands import Batch, batch_of
from briskmoe.specs import BATCHED, CallSpec
from briskmoe.specs.call import call_options


def fused_moe(
    x: torch.Tensor,
    experts: Experts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    precision: str | None = None,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    x_scale: torch.Tensor | None = None,
    row_count: torch.Tensor | None = None,
    path: str | None = None,
    deterministic: bool = True,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Sends each row of `x` ([T, H]) through its experts and returns the weighted sum, [T, H].

    Args:
        weights, ids: [T, k]. A slot whose id names no local expert contributes nothing.
        precision: the lowest that activations may be given (a16, a8 or a4); else `experts.precision`.
        expert_map: the local expert of each global id, or -1.
        out: receives the result. It may be `x`.
        x_scale: the scales of FP8 `x`: one value, [T], or [T, G] for G equal groups of columns.
        row_count: one integer on the device. Rows from there on come out as zeros.
        path: forces "direct", "small_batch" or "grouped".
        deterministic: False allows sums in no fixed order, where those are faster.
        batch_invariant: a row's bits do not depend on the other rows or on their number.

    There is no backward pass: `backward()` raises when it reaches this call.
    """
    check_experts("experts", experts)
    precision = check_plan_options(precision, experts.precision, path)
    check_order(deterministic, batch_invariant, path)
    device, hidden = experts.device, experts.hidden_size
    check_input(x, device)
    if len(shape := x.shape) != 2 or shape[1] != hidden:
        raise shape_error("x", x, f"[T, {hidden}]")
    check_input_scale(x, x_scale)
    batch = batch_of((x, weights, ids, out, x_scale, expert_map, row_count, None))
    check_routing(batch, shape[0], device)
    options = check_output(x, out, hidden), precision, path, not deterministic, batch_invariant
    # Spelled out for the usual call, where each function costs a percent of the host's time.
    is_plain = x_scale is None and out is None and not (x.requires_grad or weights.requires_grad)
    if not ops.tracing(x) and (is_plain or not any_requires_grad(x, weights, x_scale, out)):
        return dispatch.moe(experts._layer, batch, call_options(*options))
    tensors = ops.detached(x, weights, ids, x_scale, expert_map, row_count)
    result = ops.fused_moe(*tensors, experts._operands, experts._description, *options)
    result = refuse_backward(result, x, weights, x_scale)
    return result if out is None else out.copy_(result)


def batched_moe(
    x: torch.Tensor,
    experts: Experts,
    counts: torch.Tensor,
    x_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    precision: str | None = None,
    expected_rows: int | None = None,
) -> torch.Tensor:
    """Sends the first `counts[e]` rows of `x[e]` through expert e. `x` and the result are [E, capacity, H].

    Nothing is weighted or summed. Later rows may hold anything, in `x` and in the result.

    Args:
        counts: [E], on the device.
        x_scale: the scales of FP8 `x`, with any strides: one value, or [E, capacity, G].
        expected_rows: of a typical expert; 32 unless given. It changes only the speed.
    """
    check_experts("experts", experts)
    precision = check_plan_options(precision, experts.precision, None)
    check_input(x, experts.device)
    if x.dim() != 3 or (x.shape[0], x.shape[2]) != (experts.num_experts, experts.hidden_size):
        raise shape_error("x", x, f"[{experts.num_experts}, capacity, {experts.hidden_size}]")
    if x.shape[0] * x.shape[1] >= 2**31:
        raise shape_error("x", x, "fewer than 2^31 rows")
    check_input_scale(x, x_scale)
    check_shape("counts", check_tensor("counts", counts, INDICES, experts.device), (experts.num_experts,))
    out_dtype, bucket = check_output(x, out, experts.hidden_size), expected_bucket(expected_rows)
    if not (ops.tracing(x) or any_requires_grad(x, x_scale, out)):
        options = CallSpec(bucket, out_dtype=out_dtype, precision=precision, path=BATCHED)
        return dispatch.batched(experts._layer, Batch(x, None, None, out, x_scale, counts=counts), options)
    tensors = ops.detached(x, counts, x_scale)
    result = ops.batched_moe(*tensors, experts._operands, experts._description, out_dtype, precision, bucket)
    result = refuse_backward(result, x, x_scale)
    return result if out is None else out.copy_(result)
