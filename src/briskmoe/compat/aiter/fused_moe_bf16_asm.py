"""The counterpart of AITER's single-kernel layer that weights the first stage."""

import torch

from briskmoe.compat.aiter._arguments import refuse
from briskmoe.compat.aiter.fused_moe import fused_moe
from briskmoe.compat.aiter.ops.enum import ActivationType, QuantType

__all__ = ["asm_moe_tkw1"]


def asm_moe_tkw1(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weight: torch.Tensor,
    topk_ids: torch.Tensor,
    fc1_scale: torch.Tensor | None = None,
    fc2_scale: torch.Tensor | None = None,
    fc1_smooth_scale: torch.Tensor | None = None,
    fc2_smooth_scale: torch.Tensor | None = None,
    a16: bool = False,
    per_tensor_quant_scale: torch.Tensor | None = None,
    expert_mask: torch.Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
) -> torch.Tensor:
    """`fused_moe` with `per_Token` and `doweight_stage1`. As in AITER, `fc1_smooth_scale` has no effect."""
    refuse(a16=a16, per_tensor_quant_scale=per_tensor_quant_scale is not None)
    layer = hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, activation
    return fused_moe(
        *layer, QuantType.per_Token, True, fc1_scale, fc2_scale, fc1_smooth_scale, fc2_smooth_scale
    )
