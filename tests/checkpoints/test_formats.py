"""Every supported format and naming loads with the values that its maker meant."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from briskmoe import Activation, Experts, fused_moe
from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.layer import read_layer
from briskmoe.checkpoints.shapes import read_shapes
from briskmoe.checkpoints.sources import open_source
from briskmoe.plans.shape import Shape
from support import checkpoint_writers as writers
from support.checkpoint_writers import MAKERS, MODULE
from support.tiny_models import distance, tiny_model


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


@pytest.mark.parametrize(
    ("preset", "weights", "format", "precision"),
    [
        ("FP8", None, "fp8_tensor", "a8"),
        ("FP8_BLOCK", None, "fp8_block", "a8"),
        ("W4A16_ASYM", None, "int4_group", "a16"),
        ("W4A16", {"strategy": "channel", "group_size": None}, "int4_channel", "a16"),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}, "int4_group", "a16"),
        ("W4A16", {"actorder": "weight"}, "int4_group", "a16"),
        ("W4AFP8", None, "int4_group", "a8"),
        ("W4AFP8", {"symmetric": False}, "int4_group", "a8"),
        ("W8A8", None, "int8_channel", "a16"),
        ("W8A8", {"symmetric": False}, "int8_group", "a16"),
        ("W8A16", {"strategy": "group", "group_size": 64, "symmetric": False}, "int8_group", "a16"),
        ("W8A16", {"strategy": "tensor", "group_size": None}, "int8_channel", "a16"),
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


@pytest.mark.parametrize(
    ("maker", "has_zero_points"),
    [
        ("autoawq", True),
        ("autogptq", False),
        ("autogptq_asymmetric", True),
        ("gptqmodel", True),
        ("gptqmodel_v2", True),
    ],
)
def test_awq_and_gptq_decode_as_their_makers_decode_them(maker, has_zero_points):
    experts, stored = (
        Experts.from_checkpoint(MAKERS / maker, 0),
        load_file(MAKERS / maker / "model.safetensors"),
    )
    for name, values in zip(("w1", "w2"), experts.dequantize()):
        assert torch.equal(values.half(), stored[f"decoded.{name}"])
    zero_points = {"w1_zero_point", "w2_zero_point"} if has_zero_points else set()
    assert experts.state_dict().keys() == {"w1", "w1_scale", "w2", "w2_scale"} | zero_points


def as_written(maker):
    tensors = load_file(MAKERS / maker / "model.safetensors")
    config = json.loads((MAKERS / maker / "config.json").read_text())
    return writers.Written(tensors, config, *Experts.from_checkpoint(MAKERS / maker, 0).dequantize())


@pytest.mark.parametrize(
    ("maker", "file"), [("autoawq", "quant_config.json"), ("autogptq", "quantize_config.json")]
)
def test_int4_settings_in_a_file_of_their_own(tmp_path, maker, file):
    written = as_written(maker)
    settings = written.config.pop("quantization_config")
    del settings["quant_method"]
    (written.save(tmp_path) / file).write_text(json.dumps(settings))
    assert_exact(tmp_path, written)


def test_the_file_beside_the_config_names_gptqs_maker(tmp_path):
    written = as_written("gptqmodel")
    meta = written.config["quantization_config"].pop("meta")
    (written.save(tmp_path) / "quantize_config.json").write_text(json.dumps({"meta": meta}))
    assert_exact(tmp_path, written)


@pytest.mark.parametrize("method", [None, "w8a8_int8", "blockwise_int8"])
def test_sglangs_int8(tmp_path, method):
    tensors, values, is_blocks = {}, {}, method == "blockwise_int8"
    for name, matrix in writers.float_matrices(intermediate=192).items():
        rows, columns = matrix.shape
        codes = torch.randint(-128, 128, matrix.shape, dtype=torch.int8)
        scale = torch.rand(2, 2) if is_blocks else torch.rand(rows, 1)
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale{'_inv' * is_blocks}": scale}
        values[name] = codes * (scale.kron(torch.ones(128, 128))[:rows, :columns] if is_blocks else scale)
    settings = method and {"quant_method": method, "weight_block_size": [128, 128]}
    written = writers.written_from(tensors, settings, values)
    assert_exact(written.save(tmp_path), written)


def test_vllms_int8_by_group(tmp_path):
    tensors, values = {}, {}
    for name, matrix in writers.float_matrices().items():
        codes = torch.randint(-128, 128, matrix.shape, dtype=torch.int8)
        scale = torch.rand(len(matrix), matrix.shape[1] // 32)
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale": scale}
        values[name] = codes * scale.repeat_interleave(32, 1)
    written = writers.written_from(tensors, {"quant_algo": "INT8_PB_WO", "group_size": 32}, values)
    assert_exact(written.save(tmp_path), written)


def test_mistrals_own_files(tmp_path):
    written = writers.block_fp8()
    renames = {"model.": "", "mlp.": "", "weight_scale_inv": "qscale_weight"}
    for old, new in (renames | dict(zip(writers.PROJECTIONS, ("w1", "w3", "w2")))).items():
        written.tensors = {name.replace(old, new): tensor for name, tensor in written.tensors.items()}
    written.config = {
        "dim": 256,
        "n_layers": 1,
        "moe": {"num_experts": 4, "num_experts_per_tok": 2, "expert_hidden_dim": 128},
        "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "BLOCK", "qscheme_weight": "BLOCK"},
    }
    (written.save(tmp_path) / "config.json").rename(tmp_path / "params.json")
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    assert_exact(tmp_path, written)
    assert read_shapes(tmp_path) == [Shape("fp8_block", 256, 128, 4, 2)]


def test_gptq_tensors_that_contradict_the_config_are_refused(tmp_path):
    written = as_written("autogptq_asymmetric")
    written.config["quantization_config"]["sym"] = True
    with pytest.raises(ValueError, match="qzeros other than 8"):
        Experts.from_checkpoint(written.save(tmp_path), 0)
    written = as_written("autogptq")
    del written.tensors[f"{MODULE}.1.gate_proj.qzeros"], written.tensors[f"{MODULE}.1.gate_proj.g_idx"]
    assert_exact(written.save(tmp_path), written)
    written.tensors[f"{MODULE}.1.up_proj.g_idx"] = written.tensors[f"{MODULE}.1.up_proj.g_idx"].flip(0)
    with pytest.raises(ValueError, match=r"1\.up_proj has a g_idx that is out of order"):
        Experts.from_checkpoint(written.save(tmp_path), 0)


@pytest.mark.parametrize(
    "side",
    [None, {}, {"quantized_layers": {MODULE: {"quant_algo": "W4A8_AWQ"}}}],
    ids=["own", "bare", "listed"],
)
def test_w4afp8(tmp_path, side):
    written = writers.w4afp8()
    if side is not None:
        written.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        side = {"quantization": {"quant_algo": "MIXED_PRECISION"} | side}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    assert_exact(written.save(tmp_path), written)
    assert Experts.from_checkpoint(tmp_path, 0).precision == "a8"


def test_the_experts_number_after_the_projection(tmp_path):
    written = writers.compressed_tensors("FP8_DYNAMIC")
    renamed = (re.sub(r"experts\.(\d+)\.(\w+)", r"experts.\2.\1", name) for name in written.tensors)
    written.tensors = dict(zip(renamed, written.tensors.values()))
    assert_exact(written.save(tmp_path), written)
    del written.tensors[f"{MODULE}.up_proj.2.weight_scale"]
    with pytest.raises(ValueError, match=r"up_proj\.2\.weight_scale is missing"):
        Experts.from_checkpoint(written.save(tmp_path), 0)


@pytest.mark.parametrize("intermediate", [128, 256])
def test_steps_separate_stacks(tmp_path, intermediate):
    written = writers.block_fp8(intermediate=intermediate)
    written.tensors = {
        f"model.layers.0.moe.{name}.{suffix}": torch.stack(
            [written.tensors[f"{MODULE}.{expert}.{name}.{suffix}"] for expert in range(4)]
        )
        for name in writers.PROJECTIONS
        for suffix in ("weight", "weight_scale_inv")
    } | {"model.layers.0.moe.gate.weight": torch.ones(4, 256)}
    written.config["model_type"] = "step3p5"
    assert_exact(written.save(tmp_path), written)


@pytest.mark.parametrize(
    "stored",
    [
        lambda w1, w2: {f"{MODULE}.fc1.weight": w1.mT, f"{MODULE}.fc2.weight": w2.mT},
        lambda w1, w2: {
            f"{MODULE}.w13_weight": w1.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
            f"{MODULE}.w2_weight": w2,
        },
        lambda w1, w2: {
            f"transformer.blocks.0.ffn.experts.mlp.{name}": stack.flatten(0, 1)
            for name, stack in zip(("w1", "v1", "w2"), (*w1.chunk(2, 1), w2.mT))
        },
        lambda w1, w2: {
            "model.layers.0.mlp.input_linear.weight": w1,
            "model.layers.0.mlp.output_linear.weight": w2,
            "model.layers.0.self_attention.experts.input_linear.weight": w2,
        },
        lambda w1, w2: {f"{MODULE}.fc": w1, f"{MODULE}.proj": w2},
        lambda w1, w2: {
            f"model.layers.0.zaya_block.experts.local_experts.{expert}.linear_fc{number}.weight": matrix
            for number, stack in ((1, w1), (2, w2))
            for expert, matrix in enumerate(stack)
        },
    ],
    ids=["aria", "inkling", "dbrx", "jetmoe", "iquest", "zaya"],
)
def test_other_stacks(tmp_path, stored):
    written = writers.unquantized(intermediate=96)
    written.tensors = stored(written.w1.bfloat16(), written.w2.bfloat16())
    assert_exact(written.save(tmp_path), written)


def test_static_activation_scales_are_the_largest_of_any_expert(tmp_path):
    arguments = read_layer(Checkpoint(open_source(writers.compressed_tensors("FP8").save(tmp_path))), 0)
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
        ({"swiglu_limits": [7.0, 0]}, Activation("swiglustep", 7)),
        ({"expert_swiglu_limit_list": [0, 4], "share_expert_swiglu_limit_list": [5, 5]}, Activation("silu")),
        ({"per_layer_config": {"00": {"swiglu_limit": 3}}}, Activation("silu", 3)),
        (
            {"model_type": "git", "architectures": ["Grok1ForCausalLM"], "hidden_act": None},
            Activation("gelu"),
        ),
        *(
            ({"model_type": None, "architectures": [name], "hidden_act": None}, Activation("silu"))
            for name in ("QuantMixtralForCausalLM", "LingV3ForCausalLMDSparkMLA")
        ),
        ({"model_type": "exaone_moe", "swiglu_limits": [7.0]}, Activation("silu", 7)),
        ({"model_type": "gigachat3_5", "swiglu_limit": 5}, Activation("swiglustep", 5)),
        ({"model_type": "gigachat4"}, Activation("swiglustep", 10)),
        ({"model_type": "unheard_of", "hidden_act": "gelu"}, Activation("gelu")),
        ({"model_type": "deepseek_v4"}, Activation("silu", 10)),
        ({"mlp_gate_softcap": 4, "mlp_up_softcap": 25}, Activation("situv2", beta=4, linear_beta=25)),
        ({"final_logit_softcapping": 30, "time_step_limit": [0, 1], "clip_qkv": 8}, Activation("silu")),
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


def test_a_clamp_after_silu_that_is_listed_by_layer(tmp_path):
    written = writers.unquantized(experts=1)
    written.tensors = {name.replace("layers.0", "layers.1"): value for name, value in written.tensors.items()}
    written.config |= {"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [0, 1]}
    x = torch.randn(8, 256)
    gate, up = (x @ written.w1[0].T).chunk(2, 1)
    expected = (torch.nn.functional.silu(gate).clamp(max=1) * up.clamp(-1, 1)) @ written.w2[0].T
    experts = Experts.from_checkpoint(written.save(tmp_path), 1)
    assert distance(fused_moe(x, experts, torch.ones(8, 1), torch.zeros(8, 1).int()), expected) < 1e-5


@pytest.mark.parametrize(
    "settings", [{"model_type": "llama4_text"}, {"moe_apply_router_weight_on_input": True}]
)
def test_the_routing_weight_on_the_input(tmp_path, settings):
    written = writers.unquantized(experts=1)
    written.config |= settings
    assert read_layer(Checkpoint(open_source(written.save(tmp_path))), 0)["weight_on_input"] is True
