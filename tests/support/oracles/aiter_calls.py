"""The golden vectors as AITER's callers would pass them."""

import pytest
import torch

from briskmoe.compat import aiter
from support.oracles import goldens

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def read(test_data, name, device="cpu"):
    """Like `goldens.read`, with every tensor in its real dtype."""
    tensors, meta = goldens.read(test_data, name)
    moved = {key: tensor.view(torch.uint8).to(device, copy=True) for key, tensor in tensors.items()}
    return {key: data.view(getattr(torch, meta["dtypes"][key])) for key, data in moved.items()}, meta


def moe_call(test_data, name, device="cpu"):
    """The keyword arguments of `fused_moe` for a moe_* file, and all of the file's tensors."""
    tensors, meta = read(test_data, f"moe_{name}", device)
    for key, shuffled in meta["is_shuffled"].items():
        if shuffled:
            tensors[key].is_shuffled = True
    call = dict(meta["kwargs"], topk_weight=tensors["topk_weights"])
    call["quant_type"] = aiter.QuantType[call["quant_type"]]
    call["activation"] = aiter.ActivationType[call["activation"]]
    call |= {key: tensors.get(f"aiter_{key}") for key in ("w1", "w2", "w1_scale", "w2_scale")}
    call |= {key: tensors.get(key) for key in ("hidden_states", "topk_ids", "bias1", "bias2", "expert_mask")}
    return call, tensors


def model_arguments(call):
    """Those that `to_experts` takes."""
    batch = "hidden_states", "topk_weight", "topk_ids", "expert_mask", "hidden_pad", "intermediate_pad"
    return {key: value for key, value in call.items() if key not in batch}


def gemm_operands(tokens, rows, depth, blocks=False, device="cpu", fp8=torch.float8_e4m3fn):
    """XQ, WQ, their scales, and the exact product."""
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(count, depth, generator=generator).to(fp8) for count in (tokens, rows))
    groups, step = (depth // 128, 128) if blocks else (1, 1)
    x_scale, w_scale = (torch.rand(n, groups, generator=generator) + 0.1 for n in (tokens, -(-rows // step)))
    x_values = x.double() * x_scale.repeat_interleave(depth // groups, 1)
    w_values = w.double() * w_scale.repeat_interleave(depth // groups, 1).repeat_interleave(step, 0)[:rows]
    return [tensor.to(device) for tensor in (x, w, x_scale, w_scale, x_values @ w_values.T)]


def same_bytes(got, want):
    if got.dtype != want.dtype or got.shape != want.shape:
        return False
    return torch.equal(got.view(torch.uint8).cpu(), want.view(torch.uint8).cpu())
