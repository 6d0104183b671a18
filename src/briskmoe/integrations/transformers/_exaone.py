"""K-EXAONE's config lists a clamp for each layer, which transformers' code for it leaves out."""

import re
from functools import partial

import torch
import torch.nn.functional as F

from briskmoe.checkpoints.activations import limit_of_layer


def add_clamps(model: torch.nn.Module) -> None:
    """As in vLLM, a layer's limit holds for its routed experts, its shared ones and a dense MLP."""
    for name, module in model.named_modules():
        kind, layer = type(module).__name__, re.search(r"layers\.(\d+)\.", name)
        if kind not in ("ExaoneMoeExperts", "ExaoneMoeMLP") or not layer:
            continue
        limit = limit_of_layer(vars(module.config), ("swiglu_limits",), int(layer[1]))
        if limit and kind == "ExaoneMoeExperts":
            vars(module).update(swiglu_limit=limit, _apply_gate=partial(_clamped_silu, limit))
        elif limit:
            module.gate_proj.register_forward_hook(partial(_clamp_output, None, limit))
            module.up_proj.register_forward_hook(partial(_clamp_output, -limit, limit))


def _clamped_silu(limit: float, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate.clamp_max(limit)) * up.clamp(-limit, limit)


def _clamp_output(
    low: float | None, high: float, _module: object, _x: object, y: torch.Tensor
) -> torch.Tensor:
    return y.clamp(low, high)
