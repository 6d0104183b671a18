"""The experts implementation, and the conversion that leaves only packed weights in a model."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from briskmoe.integrations.transformers._modules import (
    ExpertsModule,
    check_module,
    experts_modules,
    pack_module,
)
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
    x = hidden_states
    if x.dtype == torch.float32 and x.device.type != "cpu":  # the kernels take 16 bits
        x = x.bfloat16()
    return fused_moe(x, experts, top_k_weights, top_k_index).to(hidden_states.dtype)


@torch.compiler.assume_constant_result  # torch.compile runs it while tracing, and leaves it out of the graph
def _refresh_copy(module: ExpertsModule) -> None:
    """Packs the module's weights, unless they are the ones that were packed last time."""
    weights = [
        (tensor.data_ptr(), tensor.dtype, tensor.is_inference() or tensor._version)
        for tensor in module._parameters.values()
        if tensor is not None
    ]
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


def convert_experts(model: PreTrainedModel, format: str | None = None, **options: Any) -> PreTrainedModel:
    """Packs the model's experts as `format`, a layer at a time, frees the originals and returns the model.

    With no `format` the weights keep the one that they have. `options` go to `Experts.from_float`.
    If a layer fails, it and the later ones keep their weights, and the model still runs.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model: got {type(model).__name__}; expected a transformers PreTrainedModel")
    modules = {
        name: module for name, module in experts_modules(model).items() if not hasattr(module, "packed")
    }
    if not modules:
        raise ValueError(
            "model: its experts are already converted, by convert_experts or load_model; "
            "expected one that has its original weights, as from_pretrained gives"
        )
    for name, module in modules.items():
        check_module(module)
        # transformers sums the ranks' outputs only while the module holds sharded parameters.
        if any(isinstance(tensor, DTensor) or tensor.is_meta for tensor in module.parameters()):
            raise ValueError(
                f"model: {name} is sharded or offloaded; expected weights that lie whole on a device"
            )
    for module in modules.values():
        experts = pack_module(module, format, **options)
        model.set_experts_implementation(NAME)
        drop_weights(module)
        module.packed = experts
    return model
