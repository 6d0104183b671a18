"""AITER's `fused_moe`, on weights that are shuffled as its tests shuffle them for FP8 activations."""

import importlib
from typing import Any

import torch

from briskmoe.specs import target_of
from briskmoe.tools.bench.job import Job, Variants

_QUANT_TYPES = {"fp8_channel": "per_Token", "fp8_block": "per_128x128"}


def fused_moe(job: Job, package: str = "aiter") -> Variants:
    aiter, moe, shuffle = (
        importlib.import_module(package + name) for name in ("", ".fused_moe", ".ops.shuffle")
    )
    format = job.spec.up.format
    model: dict[str, Any] = {
        "quant_type": getattr(aiter.QuantType, _QUANT_TYPES.get(format.name, "per_1x32"))
    }
    for name, is_gated in (("w1", True), ("w2", False)):
        codes, scale = job.tensors[name], job.tensors[f"{name}_scale"]
        if codes.dtype == torch.float8_e4m3fn and codes.is_cuda and target_of(job.device).arch == "gfx942":
            codes, scale = as_fnuz(codes, scale)  # AITER takes only the card's own encoding
        if format.is_mx:
            codes = codes.view(torch.float4_e2m1fn_x2) if format.bits == 4 else codes
            codes = shuffle.shuffle_weight_a16w4(codes, 16, is_gated)
            scale = scale.view(torch.float8_e8m0fnu).flatten(0, 1)
            scale = shuffle.shuffle_scale_a16w4(scale, job.shape.experts, is_gated)
            model["gate_mode"] = "interleave"
        else:
            codes = shuffle.shuffle_weight(codes)
        model |= {name: codes, f"{name}_scale": scale, f"bias{name[1]}": job.tensors.get(f"{name}_bias")}
    return lambda tokens: [
        lambda x, _, weights, ids: moe.fused_moe(x, topk_weight=weights, topk_ids=ids, **model)
    ]


def as_fnuz(codes: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The same bits are worth half as much, but for negative zero, which would be NaN."""
    bits = codes.view(torch.uint8)
    doubled = scale + 1 if scale.dtype == torch.uint8 else 2 * scale
    return bits.masked_fill(bits == 0x80, 0).view(torch.float8_e4m3fnuz), doubled
