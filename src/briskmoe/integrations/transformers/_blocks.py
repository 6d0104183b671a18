"""Runs a model's whole MoE blocks through `moe_block`. Their modules stay, so saving needs nothing new."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from briskmoe.block import Router, moe_block
from briskmoe.calls.gradients import refuse_backward
from briskmoe.experts import Experts
from briskmoe.integrations.transformers._backend import for_kernels, versions_of
from briskmoe.integrations.transformers._modules import check_module

Block = Any  # as with the experts, there is no base class
# Kept outside the block's children, so that its state_dict and `.to()` do not see them.
_PARTS, _PARTS_OF = "_briskmoe_parts", "_briskmoe_parts_of"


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
    "Qwen3_5MoeSparseMoeBlock": lambda block: {"shared_gate": block.shared_expert_gate.weight},
}


def check_block(block: Block) -> None:
    """Raises ValueError unless `moe_block` computes what it does."""
    if (name := type(block).__name__) not in _OPTIONS:
        raise ValueError(
            f"fuse_blocks: got a model whose block is a {name}; expected one of {', '.join(_OPTIONS)}"
        )
    _make_parts(block)


def fuse_block(block: Block) -> None:
    block.forward = functools.partial(_forward, block)


def _forward(block: Block, hidden_states: torch.Tensor) -> Any:
    # moe_block calls no module, so their hooks would not run. Mixtral adds noise in training.
    if _has_hooks(block) or (block.training and getattr(block, "jitter_noise", 0)):
        return type(block).forward(block, hidden_states)
    _refresh_parts(block)
    router, shared = getattr(block, _PARTS)
    x = for_kernels(hidden_states.flatten(0, -2))
    y, weights, _ = moe_block(x, router, block.experts.packed, shared, return_routing=True)
    if torch.is_grad_enabled():  # the router and the shared expert were made from these
        y = refuse_backward(y, *block.parameters())
    y = y.to(hidden_states.dtype).view(hidden_states.shape)
    return (y, weights) if type(block).__name__ == "GptOssMLP" else y


def _has_hooks(block: Block) -> bool:
    return any(
        part._forward_hooks or part._forward_pre_hooks for part in block.modules() if part is not block
    )


def _gate_of(block: Block) -> Any:
    return block.gate if hasattr(block, "gate") else block.router


@torch.compiler.assume_constant_result  # torch.compile runs it while tracing, and leaves it out of the graph
def _refresh_parts(block: Block) -> None:
    """Makes them again if the block's own tensors have moved or changed."""
    versions = versions_of([*block.parameters(), *block.buffers()])
    if versions != block.__dict__.get(_PARTS_OF):
        with torch.inference_mode(False), torch.no_grad():
            block.__dict__.update({_PARTS: _make_parts(block), _PARTS_OF: versions})


def _make_parts(block: Block) -> tuple[Router, Experts | None]:
    gate = _gate_of(block)
    for part in (gate, getattr(block, "shared_expert_gate", gate)):
        if next(part.children(), None) is not None:  # an adapter's wrapper shows the weight that it wraps
            raise ValueError(
                f"fuse_blocks: got a gate that is a {type(part).__name__}; expected the model's own"
            )
    router = Router(gate.weight, gate.top_k, **_OPTIONS[type(block).__name__](block))
    shared = getattr(block, "shared_expert", getattr(block, "shared_experts", None))
    if shared is None:
        return router, None
    layers = shared.gate_proj, shared.up_proj, shared.down_proj
    for layer in layers:
        if type(layer) is not torch.nn.Linear or layer.bias is not None:
            raise ValueError(
                f"fuse_blocks: got a shared expert with a {type(layer).__name__}; "
                "expected plain Linear layers without a bias"
            )
    w1, w2 = torch.cat([layer.weight for layer in layers[:2]]).detach(), layers[2].weight.detach()
    return router, Experts.from_float(w1[None], w2[None], activation=check_module(block.experts))
