"""Reads the outputs of AITER's PyTorch reference, and turns its conventions into ours."""

import json

import safetensors
import torch

from briskmoe import Activation
from briskmoe.formats.registry import FORMATS
from briskmoe.formats.stack import WeightStack
from support.layers import Inputs, Model

_FORMAT_OF_SCHEME = [
    "unquantized",
    "fp8_tensor",
    "fp8_channel",
    "int4_channel",
    "mxfp4",
    "fp8_block",
    "mxfp4",
    "mxfp4",
    "int4_group",
    "mxfp8",
]
_KEPT_AS_BYTES = ("float4_e2m1fn_x2", "float8_e8m0fnu", "int4")


def read(test_data, name):
    """The tensors and the metadata of one file."""
    with safetensors.safe_open(test_data / "golden" / f"{name}.safetensors", "pt") as file:
        meta = json.loads(file.metadata()["meta"])
        tensors = {key: file.get_tensor(key) for key in meta["dtypes"]}
    for key, dtype in meta["dtypes"].items():
        if dtype not in _KEPT_AS_BYTES:
            tensors[key] = tensors[key].view(getattr(torch, dtype))
    return tensors, meta


def nibbles_of(signed):
    """One int8 for each value, as offset nibbles."""
    pairs = (signed + 8).to(torch.uint8).unflatten(-1, (-1, 2))
    return pairs[..., 0] + 16 * pairs[..., 1]


def _stack(format, codes, scale, gated):
    if format.startswith("int4"):
        codes = nibbles_of(codes)
    if format.startswith("mx"):
        scale = scale.unflatten(0, codes.shape[:2])
    if format == "int4_group":
        scale = scale.transpose(1, 2)
    return WeightStack(FORMATS[format], codes, scale, block=128 * (format == "fp8_block"), gated=gated)


def moe_case(tensors, meta):
    """The model and the inputs of a moe_* file."""
    format, options = _FORMAT_OF_SCHEME[meta["scheme"]], meta["kwargs"]
    betas = {name: options[name] for name in ("beta", "linear_beta") if options[name]}
    model = Model(
        _stack(format, tensors["w1"], tensors.get("w1_scale"), meta["g1u1"]),
        _stack(format, tensors["w2"], tensors.get("w2_scale"), False),
        Activation(options["activation"].lower(), options["swiglu_limit"], **betas),
        tensors.get("bias1"),
        tensors.get("bias2"),
        options["doweight_stage1"],
    )
    mask = tensors.get("expert_mask")
    expert_map = None if mask is None else mask.cumsum(0) * mask - 1
    batch = (tensors[name] for name in ("hidden_states", "topk_weights", "topk_ids"))
    return model, Inputs(*batch, expert_map=expert_map)
