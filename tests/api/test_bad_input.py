"""Bad input gets an error that names the argument, what came and what was expected."""

import types

import pytest
import torch

import briskmoe
from briskmoe import Activation, Experts, LinearWeight
from support.layers import FN, FNUZ, random_inputs, random_model
from support.public import experts_of, run

NAN = float("nan")


def ones(*shape, dtype=torch.float32, device="cpu"):
    return torch.ones((), dtype=dtype, device=device).expand(shape)


def refused(name):
    return pytest.raises((TypeError, ValueError), match=rf"^{name}: got .+; expected .+")


def each(*cases):
    """Each case is the argument to blame, then what to change in a good call."""
    return pytest.mark.parametrize(("name", "changes"), cases, ids=[name for name, _ in cases])


@each(
    ("w1", dict(w1=[[1.0]])),
    ("w1", dict(w1=ones(128, 64))),
    ("w1", dict(w1=ones(2, 128, 64, dtype=FN))),
    ("w1", dict(w1=ones(2, 128, 64).to_sparse())),
    ("w1", dict(w1=ones(2, 128, 48), w2=ones(2, 48, 64))),
    ("w1", dict(w1=ones(0, 128, 64), w2=ones(0, 64, 64))),
    ("w1", dict(w1=ones(4097, 128, 64), w2=ones(4097, 64, 64))),
    ("w1", dict(w1=ones(4096, 128, 65568), w2=ones(4096, 65568, 64))),
    ("w1", dict(w1=ones(2, 128, 64) * NAN)),
    ("w1", dict(w1=ones(2, 128, 64) * 3.4e38, format="unquantized")),
    ("w2", dict(w2=ones(2, 64, 64) * torch.inf)),
    ("w2", dict(w2=ones(3, 64, 64))),
    ("w2", dict(w2=ones(2, 64, 96))),
    ("w2", dict(w2=ones(2, 64))),
    ("w2", dict(w1=ones(2, 80, 64), w2=ones(2, 64, 40))),
    ("w2", dict(w2=ones(2, 64, 64, dtype=torch.float16))),
    ("w2", dict(w2=ones(2, 64, 64, device="meta"))),
    ("format", dict(format="fp8")),
    ("format", dict(format=FN)),
    ("group_size", dict(group_size=32)),
    ("group_size", dict(format="int4_group", group_size=16)),
    ("group_size", dict(format="int4_group", group_size=128)),
    ("group_size", dict(format="int4_group", group_size=32.0)),
    ("block_size", dict(block_size=128)),
    ("block_size", dict(format="fp8_block", block_size=48)),
    ("block_size", dict(format="fp8_block", block_size=[128, 128])),
    ("zero_points", dict(format="int4_channel", zero_points=True)),
    ("truncate", dict(truncate=True)),
    ("scale_rounding", dict(scale_rounding="even")),
    ("scale_rounding", dict(format="mxfp4", scale_rounding="floor")),
    ("fp8_dtype", dict(fp8_dtype=torch.float8_e5m2)),
    ("fp8_dtype", dict(format="mxfp4", fp8_dtype=FNUZ)),
    ("precision", dict(precision="fp8")),
    ("activation", dict(activation="tanh")),
    ("activation", dict(activation=torch.nn.SiLU())),
    ("interleaved", dict(interleaved="no")),
    ("interleaved", dict(w1=ones(2, 64, 64), interleaved=True)),
    ("weight_on_input", dict(weight_on_input=None)),
    ("w1_bias", dict(w1_bias=ones(2, 64))),
    ("w2_bias", dict(w2_bias=ones(2, 64) * NAN)),
    ("intermediate_scale", dict(input_scale=1.0)),
    ("input_scale", dict(input_scale=0.0, intermediate_scale=1.0)),
    ("input_scale", dict(input_scale=1e-60, intermediate_scale=1.0)),
    ("input_scale", dict(input_scale=ones(2), intermediate_scale=1.0)),
    ("input_scale", dict(input_scale=1.0, intermediate_scale=1.0, format="unquantized")),
    ("device", dict(device="gpu")),
    ("device", dict(device="mps")),
    ("device", dict(device="cuda:99")),
    ("device", dict(w1=ones(2, 128, 64, device="meta"), w2=ones(2, 64, 64, device="meta"), device="cpu")),
    ("w1_bias", dict(w1_bias=ones(2, 128, device="meta"))),
    ("bias", dict(bias=ones(2, 64))),
)
def test_from_float(name, changes):
    with refused(name):
        Experts.from_float(**dict(w1=ones(2, 128, 64), w2=ones(2, 64, 64), format="fp8_channel") | changes)


@pytest.mark.parametrize(
    ("storage", "name", "value"),
    [
        ("bf16", "w1", ones(2, 256, 128)),
        ("bf16", "w1_scale", ones(2, 256)),
        ("fp8_channel", "w1", ones(2, 256, 128, dtype=torch.uint8)),
        ("fp8_channel", "w2", ones(2, 128, 128, dtype=FNUZ)),
        ("fp8_channel", "w1_scale", None),
        ("fp8_channel", "w1_scale", ones(2, 1, 256)),
        ("fp8_channel", "w1_scale", ones(2, 256, device="meta")),
        ("fp8_channel", "w2_scale", ones(2, 128) * NAN),
        ("fp8_channel", "w2_scale", ones(0)),
        ("fp8_channel", "w1_global_scale", ones(2)),
        ("fp8_tensor", "w2_scale", ones(2, 2)),
        ("fp8_block", "w1_scale", ones(2, 4, 2)),
        ("fp8_block", "interleaved", True),
        ("mxfp4", "w2", ones(2, 128, 32, dtype=torch.uint8)),
        ("mxfp4", "w1_scale", ones(2, 256, 4)),
        ("mxfp4", "w1_scale", ones(512, 4, dtype=torch.uint8)),
        ("mxfp8", "w1_scale", ones(2, 256, 4, dtype=torch.uint8) * 255),
        ("nvfp4", "w1_scale", ones(2, 256, 4, dtype=FN)),
        ("nvfp4", "w1_scale", (ones(2, 256, 8) * NAN).to(FN)),
        ("nvfp4", "w2_global_scale", None),
        ("nvfp4", "w1_global_scale", ones(2, 3)),
        ("int4_group", "w1_scale", ones(2, 256, 8)),
        ("int4_group", "w1_scale", ones(2, 4, 256)),
        ("int4_group", "w1_zero_point", ones(2, 256, 2, dtype=torch.uint8)),
        ("int4_group", "w1_zero_point", ones(2, 256, 4, dtype=torch.uint8) * 16),
        ("int4_channel", "w1_zero_point", ones(2, 256, 1, dtype=torch.uint8)),
    ],
)
def test_from_quantized(storage, name, value):
    with refused(name):
        experts_of(random_model(storage, 2, 128, 128), **{name: value})


@each(
    ("limit", dict(limit=0)),
    ("limit", dict(limit=NAN)),
    ("limit", dict(limit="7")),
    ("alpha", dict(alpha=1.0)),
    ("beta", dict(name="situv2", beta=0)),
    ("linear_beta", dict(name="swiglu", linear_beta=25)),
)
def test_activation(name, changes):
    with refused(name):
        Activation(**changes)


@each(
    ("x", dict(x=None)),
    ("x", dict(x=ones(4, 32))),
    ("x", dict(x=ones(1, 4, 64))),
    ("x", dict(x=ones(4, 64, dtype=torch.float64))),
    ("x", dict(x=ones(4, 64, device="meta"))),
    ("weights", dict(weights=ones(4, 3))),
    ("weights", dict(weights=ones(4, 2, dtype=torch.int32), ids=ones(4, 2))),
    ("weights", dict(weights=ones(4, 2, device="meta"))),
    ("ids", dict(ids=ones(4, 2))),
    ("ids", dict(ids=ones(5, 2, dtype=torch.int32))),
    ("ids", dict(ids=ones(4, dtype=torch.int32))),
    ("ids", dict(ids=ones(4, 65, dtype=torch.int32), weights=ones(4, 65))),
    ("precision", dict(precision=8)),
    ("path", dict(path="fast")),
    ("deterministic", dict(deterministic=None)),
    ("expert_map", dict(expert_map=ones(4, dtype=torch.bool))),
    ("expert_map", dict(expert_map=ones(2, 2, dtype=torch.int32))),
    ("expert_map", dict(expert_map=ones(0, dtype=torch.int32))),
    ("row_count", dict(row_count=3)),
    ("row_count", dict(row_count=ones(2, dtype=torch.int32))),
    ("x_scale", dict(x_scale=ones(4, 1))),
    ("x_scale", dict(x=ones(4, 64, dtype=FN))),
    ("x_scale", dict(x=ones(4, 64, dtype=FN), x_scale=ones(3))),
    ("x_scale", dict(x=ones(4, 64, dtype=FN), x_scale=ones(4, 4))),
    ("x_scale", dict(x=ones(4, 64, dtype=FN), x_scale=ones(4, 0))),
    ("out", dict(out=torch.zeros(4, 64))),
    ("out", dict(out=torch.zeros(5, 64, dtype=torch.bfloat16))),
    ("out", dict(out=ones(4, 64, dtype=torch.bfloat16))),
)
def test_fused_moe(name, changes):
    model, out = random_model("fp8_channel", 2, 64, 64), torch.ones(4, 64, dtype=torch.bfloat16)
    with refused(name):
        run(experts_of(model), random_inputs(model, 4, 2), **{"out": out} | changes)
    assert (out == 1).all()


def test_plain_tensors_in_place_of_packed_weights():
    x = ones(4, 64)
    with refused("experts"):
        briskmoe.fused_moe(x, x, x, x)
    with refused("weight"):
        briskmoe.linear(x, x)
    with refused("weights"):
        briskmoe.explain(x, 1)
    with pytest.raises(TypeError, match="from_float"):
        Experts(x, x)


@each(
    ("logits", dict(logits=ones(8))),
    ("logits", dict(logits=ones(2, 4097))),
    ("logits", dict(logits=ones(2, 8, dtype=torch.int32))),
    ("top_k", dict(top_k=0)),
    ("top_k", dict(top_k=9)),
    ("top_k", dict(top_k=2.0)),
    ("top_k", dict(logits=ones(2, 128), top_k=65)),
    ("top_k", dict(top_k=3, groups=4, top_groups=1)),
    ("scoring", dict(scoring="relu")),
    ("bias", dict(bias=ones(2, 8))),
    ("groups", dict(groups=3, top_groups=1)),
    ("groups", dict(groups=8, top_groups=4, bias=ones(8))),
    ("top_groups", dict(groups=2)),
    ("top_groups", dict(groups=2, top_groups=3)),
    ("renormalize", dict(renormalize="yes")),
    ("scale", dict(scale=NAN)),
    ("shared_experts", dict(shared_experts=63)),
    ("shared_weight", dict(shared_weight=None)),
)
def test_route(name, changes):
    with refused(name):
        briskmoe.route(**dict(logits=ones(2, 8), top_k=2) | changes)


@each(
    ("weight", dict(weight=ones(32, 64))),
    ("weight", dict(weight=ones(1, 32, 64, dtype=FN))),
    ("weight", dict(weight=ones(40, 64, dtype=FN))),
    ("format", dict(format="mxfp4")),
    ("weight_scale", dict(weight_scale=ones(64))),
    ("weight_scale", dict(format="fp8_block")),
    ("block_size", dict(block_size=64)),
    ("bias", dict(bias=ones(64))),
    ("precision", dict(precision="a2")),
)
def test_linear_weight(name, changes):
    with refused(name):
        LinearWeight.from_quantized(**dict(weight=ones(32, 64, dtype=FN), weight_scale=ones(32)) | changes)


@each(("x", dict(x=ones(4, 32))), ("x", dict(x=ones())), ("out", dict(out=torch.zeros(4, 64))))
def test_linear(name, changes):
    with refused(name):
        briskmoe.linear(**dict(x=ones(4, 64), weight=LinearWeight.from_float(ones(32, 64))) | changes)


@each(
    ("tokens", dict(tokens=0)), ("top_k", dict(top_k=None)), ("top_k", dict(top_k=65)), ("path", dict(path=1))
)
def test_explain(name, changes):
    with refused(name):
        briskmoe.explain(experts_of(random_model("bf16", 2, 32, 32)), **dict(tokens=1, top_k=1) | changes)


def test_an_unsupported_gpu(monkeypatch):
    card = types.SimpleNamespace(name="Tesla T4", major=7, minor=5, gcnArchName="gfx906")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 64)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    with pytest.raises(ValueError, match="device: cuda:63 is a Tesla T4"):
        experts_of(random_model("bf16", 2, 32, 32), device="cuda:63")


def test_common_slips_are_told_the_way():
    w1, w2 = ones(2, 64, 32), ones(2, 32, 32)
    with pytest.raises(TypeError, match=r"groupsize: .* group_size, .* activation"):
        briskmoe.Experts.from_float(w1, w2, "int4_group", groupsize=64)
    experts = briskmoe.Experts.from_float(w1, w2, "fp8_channel")
    with pytest.raises(TypeError, match=r"w1: .* for format 'unquantized'"):
        briskmoe.Experts.from_quantized(**experts.state_dict())
    with pytest.raises(NotImplementedError, match=r"briskmoe\.fused_moe"):
        experts(ones(1, 32))
    with pytest.raises(NotImplementedError, match=r"briskmoe\.linear"):
        LinearWeight.from_float(w2[0])(ones(1, 32))
