"""The counterparts of `aiter.fused_moe`, and the way from AITER's tensors to a native layer."""

import math
from typing import Any

import torch

from briskmoe.calls import ops
from briskmoe.calls.gradients import refuse_backward
from briskmoe.calls.unpacking import plain_tensors
from briskmoe.checks.arguments import FP8, HALVES, MAX_WIDTH, check_choice, check_integer, check_tensor
from briskmoe.compat.aiter import _layer
from briskmoe.compat.aiter._arguments import check_mark, refuse
from briskmoe.compat.aiter._settings import activation_of, precision_of, read_settings
from briskmoe.compat.aiter._sorting import moe_sorting
from briskmoe.compat.aiter._weights import FP4, Weights, borrow
from briskmoe.compat.aiter.ops.enum import ActivationType, QuantType
from briskmoe.compat.aiter.ops.flydsl.moe_common import GateMode
from briskmoe.compat.aiter.ops.topk import fused_topk
from briskmoe.experts import Experts

__all__ = ["fused_moe", "fused_topk", "moe_sorting", "to_experts"]

_INPUTS = (*HALVES, *FP8, *FP4, torch.int8)


def fused_moe(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weight: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_mask: torch.Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    a1_scale: torch.Tensor | None = None,
    a2_scale: torch.Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: torch.Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: GateMode | str = "separated",
    shared_w1: torch.Tensor | None = None,
    shared_w2: torch.Tensor | None = None,
    shared_w1_scale: torch.Tensor | None = None,
    shared_w2_scale: torch.Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: object = None,
    quant_dtype_a: torch.dtype | None = None,
) -> torch.Tensor:
    """AITER's MoE layer, on weights in its preshuffled layouts. Returns a new `[M, H]` tensor.

    The weights are read where they lie; `to_experts` packs them for the fastest kernels.
    `block_size_M`, `moe_sorting_dispatch_policy` and `splitk` steer only AITER's kernels and have no effect.
    Padding holds zero weights, and is multiplied like the rest.
    """
    refuse(stage2_scatter=stage2_scatter is not None)
    settings = read_settings(
        w1,
        w2,
        activation,
        quant_type,
        doweight_stage1,
        swiglu_limit,
        beta,
        linear_beta,
        gate_mode,
        quant_dtype_a,
    )
    check_integer("hidden_pad", hidden_pad, 0, MAX_WIDTH)
    check_integer("intermediate_pad", intermediate_pad, 0, MAX_WIDTH)
    check_tensor("hidden_states", hidden_states, _INPUTS)
    if dtype is None and hidden_states.dtype in HALVES:
        dtype = hidden_states.dtype
    if dtype not in HALVES:
        check_choice("dtype", dtype, HALVES)
    assert dtype is not None
    check_mark("shared_w1", shared_w1, shuffled=True)
    check_mark("shared_w2", shared_w2, shuffled=True)
    routing = topk_weight, topk_ids, expert_mask
    scales = w1_scale, w2_scale, a1_scale, a2_scale
    shared = shared_w1, shared_w2, shared_w1_scale, shared_w2_scale
    given = _layer.Tensors(hidden_states, w1, w2, *routing, *scales, num_local_tokens, bias1, bias2, *shared)
    if not ops.tracing(hidden_states):
        return refuse_backward(_layer.run(given, settings, dtype, shared_expert_id), *given)
    result = _layer.run_as_op(ops.detached(*given), dtype, shared_expert_id, *settings)
    return refuse_backward(result, *given)


def to_experts(
    w1: torch.Tensor,
    w2: torch.Tensor,
    *,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    a1_scale: torch.Tensor | None = None,
    a2_scale: torch.Tensor | None = None,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: GateMode | str = "separated",
) -> Experts:
    """A native layer from the arguments of `fused_moe` that belong to the model.

    It keeps no reference to them, so they can be freed. Its precision is AITER's for long batches.
    """
    settings = read_settings(
        w1, w2, activation, quant_type, doweight_stage1, swiglu_limit, beta, linear_beta, gate_mode
    )
    smooth = _layer.smooth_scale(settings, a1_scale, a2_scale, bias1)
    weights = Weights(*ops.detached(w1, w2, w1_scale, w2_scale, None, None, smooth))
    specs, stacks = borrow(weights, settings.layout)
    plain: dict[str, Any] = {"format": settings.format}
    for name, spec, stack in zip(("w1", "w2"), specs, stacks):
        plain |= plain_tensors(name, spec, stack, w1.device)
    if settings.format == "fp8_tensor":
        plain.update(input_scale=a1_scale, intermediate_scale=a2_scale)
    return Experts.from_quantized(
        **plain,
        precision=precision_of(settings, math.inf),
        activation=activation_of(settings, specs[0].gated),
        w1_bias=bias1,
        w2_bias=bias2,
        weight_on_input=settings.weight_on_input,
    )
