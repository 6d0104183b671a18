"""Runs a model's whole MoE blocks through `moe_block`. Their modules stay, so saving needs nothing new."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from briskmoe.block import Router, moe_block
from briskmoe.calls.gradients import refuse_backward
from briskmoe.integrations.transformers._backend import for_kernels
from briskmoe.integrations.transformers._modules import constant

Block = Any  # as with the experts, there is no base class


def _deepseek_options(block: Block) -> dict[str, Any]:
    gate = block.gate
    return dict(
        scoring="sigmoid",
        bias=gate.e_score_correction_bias,
        groups=gate.num_group,
        top_groups=gate.topk_group,
        renormalize=bool(gate.norm_topk_prob),
        scale=gate.routed_scaling_factor,
    )


# The options of `Router`, by the block's exact class: no attribute says how a router scores.
_OPTIONS: dict[str, Callable[[Block], dict[str, Any]]] = {
    "DeepseekV3MoE": _deepseek_options,
    "Glm4MoeMoE": _deepseek_options,
    "GptOssMLP": lambda block: {"logit_bias": block.router.bias},
    "GraniteMoeMoE": lambda block: {},
    "MixtralSparseMoeBlock": lambda block: {},
    "Qwen3MoeSparseMoeBlock": lambda block: {"renormalize": bool(block.gate.norm_topk_prob)},
    "Qwen3_5MoeSparseMoeBlock": lambda block: {},
}


def check_block(block: Block) -> None:
    """Raises ValueError unless `moe_block` computes what it does."""
    if (name := type(block).__name__) not in _OPTIONS:
        raise ValueError(
            f"fuse_blocks: got a model whose block is a {name}; expected one of {', '.join(_OPTIONS)}"
        )
    _router_of(block)


def fuse_block(block: Block) -> None:
    block.forward = functools.partial(_forward, block)


def _forward(block: Block, hidden_states: torch.Tensor) -> Any:
    gate = _gate_of(block)
    is_noisy = block.training and getattr(block, "jitter_noise", 0)  # as Mixtral is in training
    if is_noisy or not (_is_bare(gate) and _is_bare(block.experts)):
        return type(block).forward(block, hidden_states)
    x = hidden_states.flatten(0, -2)
    y, weights, _ = moe_block(for_kernels(x), _router_of(block), block.experts.packed, return_routing=True)
    if torch.is_grad_enabled():
        y = refuse_backward(y, *gate.parameters())
    y = y.to(x.dtype)
    if hasattr(block, "shared_expert_gate"):
        y = torch.addcmul(y, block.shared_expert(x), block.shared_expert_gate(x).sigmoid())
    elif hasattr(block, "shared_experts"):
        y = y + block.shared_experts(x)
    y = y.view(hidden_states.shape)
    return (y, weights) if type(block).__name__ == "GptOssMLP" else y


def _is_bare(part: torch.nn.Module) -> bool:
    """`moe_block` calls no module, so it would miss a hook, an adapter, or offloading's `forward`."""
    has_hooks = part._forward_hooks or part._forward_pre_hooks or "forward" in part.__dict__
    return not has_hooks and all(name in ("packed", "act_fn") for name in part._modules)


def _gate_of(block: Block) -> Any:
    return block.gate if hasattr(block, "gate") else block.router


def _router_of(block: Block) -> Router:
    """Made for each call, from the tensors and settings as they are now."""
    gate = _gate_of(block)
    options = _OPTIONS[type(block).__name__](block) | {"top_k": gate.top_k}
    return Router(gate.weight, **{name: constant(value) for name, value in options.items()})
