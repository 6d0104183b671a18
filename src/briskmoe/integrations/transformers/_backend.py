"""The experts implementation that transformers calls."""

import ctypes
import json
from dataclasses import astuple

import torch

from briskmoe.calls.borrowing import borrowed_moe
from briskmoe.integrations.transformers._modules import ExpertsModule, arguments_of, check_module, settings_of
from briskmoe.moe import fused_moe

NAME = "briskmoe"
_RECOGNISED = "_briskmoe_activation"


def experts_forward(
    module: ExpertsModule, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    x = for_kernels(hidden_states)
    if hasattr(module, "packed"):
        y = fused_moe(x, module.packed, top_k_weights, top_k_index)
    else:
        given = arguments_of(module) | {"activation": _activation(id(module), settings_of(module))}
        y = borrowed_moe(x, top_k_weights, top_k_index, given)
    return y.to(hidden_states.dtype)


def for_kernels(x: torch.Tensor) -> torch.Tensor:
    """On a GPU they take 16 bits."""
    return x.bfloat16() if x.dtype == torch.float32 and x.device.type != "cpu" else x


@torch.compiler.assume_constant_result  # torch.compile runs it while tracing, and guards `settings`
def _activation(module_id: int, settings: tuple[object, ...]) -> str:
    """Recognising it takes milliseconds, so that is done only when the module's settings have changed."""
    module = ctypes.cast(module_id, ctypes.py_object).value  # torch 2.11 passes such a function no module
    if getattr(module, _RECOGNISED, [None])[0] != settings:
        setattr(module, _RECOGNISED, (settings, json.dumps(astuple(check_module(module, in_place=True)))))
    return getattr(module, _RECOGNISED)[1]


def drop_weights(module: ExpertsModule) -> None:
    for name in list(module._parameters):
        delattr(module, name)
