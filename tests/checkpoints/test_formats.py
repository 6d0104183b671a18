"""Every supported format and naming loads with the values that its maker meant."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from briskmoe import Activation, Experts, fused_moe
from briskmoe.checkpoints import read_layer, read_top_k
from support import checkpoint_writers as writers
from support.checkpoint_writers import MODULE
from support.tiny_models import distance, tiny_model

QUARK = Path(__file__).parent / "quark_ptpc"


def error(experts, w1, w2):
    return max(
        float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(experts.dequantize(), (w1, w2))
    )


def assert_exact(folder, written):
    w1, w2 = Experts.from_checkpoint(folder, 0).dequantize()
    assert torch.equal(w1, written.w1)
    assert torch.equal(w2, written.w2)


@pytest.mark.parametrize(
    ("folder", "format", "precision", "bound"),
    [
        ("bf16", "unquantized", "a16", 0),
        ("ct_FP8_DYNAMIC", "fp8_channel", "a8", 0.03),
        ("ct_MXFP8", "mxfp8", "a8", 0.03),
        ("ct_W4A16", "int4_group", "a16", 0.12),
        ("modelopt_nvfp4", "nvfp4", "a16", 0.10),
        ("quark_mxfp4", "mxfp4", "a4", 0.12),
        ("transformers_fp8_block", "fp8_block", "a8", 0.03),
    ],
)
def test_one_model_from_each_maker(test_data, folder, format, precision, bound):
    plain = load_file(test_data / "checkpoints/bf16/model.safetensors")
    gate, up, down = (
        torch.stack([plain[f"{MODULE}.{expert}.{name}.weight"] for expert in range(4)]).float()
        for name in writers.PROJECTIONS
    )
    experts = Experts.from_checkpoint(test_data / "checkpoints" / folder, layer=0)
    assert (experts.format, experts.precision) == (format, precision)
    assert error(experts, torch.cat([gate, up], 1), down) <= bound
    assert read_top_k(test_data / "checkpoints" / folder) == 2


def test_quark_per_channel_fp8():
    original = writers.unquantized(experts=2, hidden=64, intermediate=32)
    experts = Experts.from_checkpoint(QUARK, 0)
    assert (experts.format, experts.precision) == ("fp8_channel", "a8")
    assert error(experts, original.w1, original.w2) < 0.03


@pytest.mark.parametrize(
    ("preset", "weights", "format", "precision"),
    [
        ("FP8", None, "fp8_tensor", "a8"),
        ("FP8_BLOCK", None, "fp8_block", "a8"),
        ("W4A16_ASYM", None, "int4_group", "a16"),
        ("W4A16", {"strategy": "channel", "group_size": None}, "int4_channel", "a16"),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}, "int4_group", "a16"),
        ("W4A16", {"actorder": "weight"}, "int4_group", "a16"),
        ("MXFP4", None, "mxfp4", "a4"),
        ("NVFP4", None, "nvfp4", "a16"),
    ],
)
def test_compressed_tensors(tmp_path, preset, weights, format, precision):
    written = writers.compressed_tensors(preset, weights)
    experts = Experts.from_checkpoint(written.save(tmp_path, files=3), 0)
    assert (experts.format, experts.precision) == (format, precision)
    rounding = 2**-6 if preset == "NVFP4" else 1e-6  # it decodes NVFP4 in bf16
    torch.testing.assert_close(experts.dequantize(), (written.w1, written.w2), rtol=rounding, atol=0)


def test_static_activation_scales_are_the_largest_of_any_expert(tmp_path):
    arguments = read_layer(writers.compressed_tensors("FP8").save(tmp_path), 0)
    assert (float(arguments["input_scale"]), float(arguments["intermediate_scale"])) == (11 / 64, 12 / 64)


@pytest.mark.parametrize(
    "write",
    [lambda: writers.block_fp8("ue8m0"), writers.minimax_mxfp8, writers.gpt_oss],
    ids=["ue8m0", "minimax", "gpt_oss"],
)
def test_power_of_two_scales(tmp_path, write):
    written = write()
    assert_exact(written.save(tmp_path), written)


def test_deepseek_v4_names(tmp_path):
    written = writers.compressed_tensors("MXFP4")
    renames = {"model.": "", "mlp": "ffn", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    for name in list(written.tensors):
        tensor = written.tensors.pop(name).view(torch.float8_e8m0fnu if "scale" in name else torch.int8)
        for old, new in (renames | {"weight_packed": "weight", "weight_scale": "scale"}).items():
            name = name.replace(old, new)
        written.tensors[name] = tensor
    written.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert_exact(written.save(tmp_path), written)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("intermediate", [128, 256, 384])
def test_stacked_block_fp8(tmp_path, intermediate, transposed):
    written = writers.block_fp8(intermediate=intermediate)
    separate, written.tensors = written.tensors, {}
    for stored, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
        gate, up, down = (
            torch.stack([separate[f"{MODULE}.{expert}.{name}.{stored}"] for expert in range(4)])
            for name in writers.PROJECTIONS
        )
        for name, stack in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
            written.tensors[f"model.language_model.layers.0.mlp.experts.{name}{suffix}"] = (
                stack.mT if transposed else stack
            )
    written.tensors["mtp.layers.0.mlp.experts.down_proj"] = torch.zeros(1)
    written.config = {"model_type": "qwen3_vl_moe", "text_config": written.config}
    assert_exact(written.save(tmp_path), written)


def test_experts_without_a_gate(tmp_path):
    written = writers.unquantized()
    written.tensors = {name: tensor for name, tensor in written.tensors.items() if "gate" not in name}
    written.config["mlp_hidden_act"] = "relu2"
    written.w1 = written.w1[:, 128:]
    assert_exact(written.save(tmp_path), written)
    experts = Experts.from_checkpoint(tmp_path, 0)
    assert (experts.gated, experts.activation.name) == (False, "relu2")


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "mixtral", "gpt_oss", "granitemoe"])
def test_a_saved_layer_computes_what_the_model_does(tmp_path, family, original_names):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, save_original_format=original_names, max_shard_size="500KB")
    module = next(
        module for name, module in model.model.layers[1].named_modules() if name.endswith(".experts")
    )
    x, weights, ids = torch.randn(16, 128), torch.rand(16, 2), torch.rand(16, 4).topk(2).indices
    with torch.no_grad():
        expected = module(x, ids, weights)
    assert distance(fused_moe(x, Experts.from_checkpoint(tmp_path, 1), weights, ids), expected) < 1e-5


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, Activation("gelu_tanh")),
        ({"swiglu_limit": 10}, Activation("silu", 10)),
        ({"swiglu_limit": 0}, Activation("silu")),
        ({"model_type": "minimax_m3_vl_text"}, Activation("swiglu", 7)),
        ({"hidden_act": "swigluoai", "swiglu_alpha": 1.5, "swiglu_limit": 6}, Activation("swiglu", 6, 1.5)),
        (
            {"hidden_act": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 25},
            Activation("situv2", beta=4, linear_beta=25),
        ),
    ],
)
def test_the_config_gives_the_activation(tmp_path, settings, activation):
    written = writers.unquantized(experts=1)
    written.config |= settings
    assert Experts.from_checkpoint(written.save(tmp_path), 0).activation == activation


def test_llama4_weights_the_input(tmp_path):
    written = writers.unquantized(experts=1)
    written.config["model_type"] = "llama4_text"
    assert read_layer(written.save(tmp_path), 0)["weight_on_input"] is True
