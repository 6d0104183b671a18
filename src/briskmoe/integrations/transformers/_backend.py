"""The experts implementation that transformers calls."""

from collections.abc import Iterable

import torch

from briskmoe.calls.gradients import refuse_backward
from briskmoe.integrations.transformers._modules import ExpertsModule, pack_module
from briskmoe.moe import fused_moe

NAME = "briskmoe"
# Kept outside the module's children, so that its state_dict and `.to()` do not see the copy.
_COPY = "_briskmoe_copy"
_COPY_OF = "_briskmoe_copy_of"


def experts_forward(
    module: ExpertsModule, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if hasattr(module, "packed"):
        experts = module.packed
    else:
        _refresh_copy(module)
        experts = getattr(module, _COPY)
    y = fused_moe(for_kernels(hidden_states), experts, top_k_weights, top_k_index)
    return refuse_backward(y, *module._parameters.values()).to(hidden_states.dtype)


def for_kernels(x: torch.Tensor) -> torch.Tensor:
    """On a GPU they take 16 bits."""
    return x.bfloat16() if x.dtype == torch.float32 and x.device.type != "cpu" else x


def versions_of(tensors: Iterable[torch.Tensor | None]) -> list[tuple[object, ...]]:
    """Differs after any of them has moved or been written to."""
    return [
        (tensor.data_ptr(), tensor.dtype, tensor.is_inference() or tensor._version)
        for tensor in tensors
        if tensor is not None
    ]


@torch.compiler.assume_constant_result  # torch.compile runs it while tracing, and leaves it out of the graph
def _refresh_copy(module: ExpertsModule) -> None:
    """Packs the module's weights, unless they are the ones that were packed last time."""
    weights = versions_of(module._parameters.values())
    if weights != module.__dict__.get(_COPY_OF):
        _drop_copy(module)
        with torch.inference_mode(False), torch.no_grad():
            module.__dict__.update({_COPY: pack_module(module), _COPY_OF: weights})


def _drop_copy(module: ExpertsModule) -> None:
    for name in (_COPY, _COPY_OF):
        module.__dict__.pop(name, None)


def drop_weights(module: ExpertsModule) -> None:
    _drop_copy(module)
    for name in list(module._parameters):
        delattr(module, name)
