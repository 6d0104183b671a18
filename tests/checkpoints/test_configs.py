"""A config names the layers and shards that the loader makes."""

import json
from dataclasses import replace

import pytest

from briskmoe import Activation, Experts
from briskmoe.checkpoints.shapes import read_shapes
from briskmoe.cli.main import main
from briskmoe.plans.shape import Shape
from briskmoe.tools.synthetic import meta_layer
from briskmoe.tools.tuning.presets import PRESETS
from support import checkpoint_writers as writers

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 12,
    "first_k_dense_replace": 1,
    "quantization_config": BLOCK_FP8,
}
GPT_OSS = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}, "hidden_size": 2880}
GPT_OSS |= {"intermediate_size": 2880, "num_local_experts": 128, "num_experts_per_tok": 4}

_CLAMPED, _RELU2 = {"activation": Activation("silu", 10)}, {"activation": Activation("relu2"), "gated": False}
_OSS = {"activation": Activation("swiglu"), "bias_dtype": "bfloat16"}
# The start of a model's name: (H, I, E, k), its format unless the name ends in another, and other details.
PUBLISHED = {
    "DeepSeek-R1": ((7168, 2048, 256, 8), "fp8_block", {}),
    "DeepSeek-V3": ((7168, 2048, 256, 8), "fp8_block", {}),
    "DeepSeek-V4-Flash": ((4096, 2048, 256, 6), "mxfp4", _CLAMPED),
    "DeepSeek-V4-Pro": ((7168, 3072, 384, 6), "mxfp4", _CLAMPED),
    "GLM-5": ((6144, 2048, 256, 8), "unquantized", {}),
    "gpt-oss-120b": ((2880, 2880, 128, 4), "mxfp4", _OSS),
    "gpt-oss-20b": ((2880, 2880, 32, 4), "mxfp4", _OSS),
    "Kimi-K2-": ((7168, 2048, 384, 8), "fp8_block", {}),
    "Kimi-K2.": ((7168, 2048, 384, 8), "int4_group", {}),
    "Kimi-K3": ((3584, 3072, 896, 16), "mxfp4", {"activation": Activation("situv2", beta=4, linear_beta=25)}),
    "Llama-4-Maverick": ((5120, 8192, 128, 1), "unquantized", {"weight_on_input": True}),
    "Llama-4-Scout": ((5120, 8192, 16, 1), "unquantized", {"weight_on_input": True}),
    "MiMo-V2": ((4096, 2048, 256, 8), "fp8_block", {}),
    "MiniMax-M2": ((3072, 1536, 256, 8), "fp8_block", {}),
    "MiniMax-M3": ((6144, 3072, 128, 4), "unquantized", {"activation": Activation("swiglu")}),
    "Mixtral-8x22B": ((6144, 16384, 8, 2), "unquantized", {}),
    "Mixtral-8x7B": ((4096, 14336, 8, 2), "unquantized", {}),
    "NVIDIA-Nemotron-3-Nano": ((2688, 1856, 128, 6), "unquantized", _RELU2),
    "NVIDIA-Nemotron-3-Super": ((1024, 2688, 512, 22), "unquantized", _RELU2),
    "NVIDIA-Nemotron-3-Ultra": ((2048, 5120, 512, 22), "unquantized", _RELU2),
    "Qwen3-235B": ((4096, 1536, 128, 8), "unquantized", {}),
    "Qwen3-30B": ((2048, 768, 128, 8), "unquantized", {}),
    "Qwen3-Coder": ((6144, 2560, 160, 8), "unquantized", {}),
    "Qwen3-VL-235B": ((4096, 1536, 128, 8), "unquantized", {}),
    "Qwen3-VL-30B": ((2048, 768, 128, 8), "unquantized", {}),
    "Qwen3.5-122B": ((3072, 1024, 256, 8), "unquantized", {}),
    "Qwen3.5-35B": ((2048, 512, 256, 8), "unquantized", {}),
    "Qwen3.5-397B": ((4096, 1024, 512, 10), "unquantized", {}),
    "Qwen3.6-35B": ((2048, 512, 256, 8), "unquantized", {}),
    "Step-3.7": ((4096, 1280, 288, 8), "unquantized", {}),
}


def configured(folder, config, side=None, **options):
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    if side:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": side}))
    return read_shapes(folder, **options)


def test_published_configs(test_data):
    folders = sorted((test_data / "model-configs").iterdir())
    assert folders
    for folder in folders:
        name = folder.name.partition("--")[2]
        ((sizes, format, details),) = (facts for start, facts in PUBLISHED.items() if name.startswith(start))
        if name.endswith("-FP8") and "Nemotron" in name:
            format, details = "fp8_tensor", details | {"static_scales": True}
        else:
            format = {"NVFP4": "nvfp4", "FP8": "fp8_block"}.get(name.rpartition("-")[2], format)
        assert read_shapes(folder) == [Shape(format, *sizes, **details)], name


def test_a_config_is_cut_as_the_loader_cuts_it(tmp_path):
    assert configured(tmp_path, DEEPSEEK, tp=8, fuse_shared=True) == [PRESETS["dsv3-fp8block"][0]]
    one_of_eight = Shape("fp8_block", 7168, 2048, 32, 8, expert_ranks=8)
    assert configured(tmp_path, {"text_config": DEEPSEEK}, ep=8) == [one_of_eight]
    assert [shape.experts for shape in configured(tmp_path, DEEPSEEK, ep=3)] == [86, 85]
    assert [shape.group for shape in configured(tmp_path, DEEPSEEK, tp=32)] == [64]
    assert [shape.format for shape in configured(tmp_path, DEEPSEEK, format="mxfp4")] == ["mxfp4"]


@pytest.mark.parametrize(("tp", "widths"), [(1, [2880]), (4, [736, 704]), (8, [384, 352])])
def test_gpt_oss_has_shards_of_two_widths(tmp_path, tp, widths):
    whole = PRESETS["gptoss-120b"][0]
    assert configured(tmp_path, GPT_OSS, tp=tp) == [replace(whole, intermediate=width) for width in widths]


@pytest.mark.parametrize(
    ("preset", "model", "options"),
    [
        ("qwen3-30b", "Qwen--Qwen3-30B-A3B-FP8", {}),
        ("qwen3.5-35b", "Qwen--Qwen3.5-35B-A3B", {"format": "fp8_block"}),
        ("qwen3.5-397b-tp8", "Qwen--Qwen3.5-397B-A17B", {"format": "fp8_block", "tp": 8}),
        ("glm5-tp8", "zai-org--GLM-5.2-FP8", {"tp": 8}),
        ("glm5-ep8", "zai-org--GLM-5.2-FP8", {"ep": 8}),
        ("dsv3-tp8", "deepseek-ai--DeepSeek-V3", {"tp": 8}),
        ("dsv3-ep8", "deepseek-ai--DeepSeek-V3", {"ep": 8}),
        ("kimi-k2.5-tp8", "moonshotai--Kimi-K2.5", {"tp": 8}),
        ("gptoss-20b", "openai--gpt-oss-20b", {}),
        *[(f"gptoss-120b-tp{tp}", "openai--gpt-oss-120b", {"tp": tp}) for tp in (2, 4, 8)],
    ],
)
def test_a_served_preset_is_its_published_config(test_data, preset, model, options):
    assert read_shapes(test_data / "model-configs" / model, **options) == list(PRESETS[preset])


def compressed(*groups, ignore=()):
    int4, fp8 = {"type": "int", "num_bits": 4, "group_size": 128}, {"type": "float", "num_bits": 8}
    weights = (int4, fp8 | {"strategy": "channel"})
    groups = {str(index): {"targets": each, "weights": weights[index]} for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def rotated_at(location):
    return {"transform_config": {"config_groups": {"R1": {"apply": [{"location": location}]}}}}


def mixed(**algorithms):
    layers = {
        f"model.layers.{name[1:]}.mlp.experts": {"quant_algo": each} for name, each in algorithms.items()
    }
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


_QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}
_QUARK_FP8 = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}
_AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
_INKLING_GROUP = {"compute_dtype": "nvfp4", "tensors": ["model.llm.layers.1.mlp.experts.w2_weight"]}
_INKLING_GROUP["tensors"].append("model.llm.layers.1.mlp.experts.w13_weight")
_INKLING = {"model": {"parameter_groups": [_INKLING_GROUP]}}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("quantization", "side", "formats"),
    [
        (None, {"quant_algo": "NVFP4"}, "nvfp4"),
        (None, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "unquantized"),
        (BLOCK_FP8, {"quant_algo": "NVFP4"}, "nvfp4"),
        (None, {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0*", "model.layers.12*"]}, "nvfp4"),
        (None, {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.11.*"]}, "nvfp4 unquantized"),
        (None, {"quant_algo": "NVFP4", "exclude_modules": ["*.mlp.experts"]}, "unquantized"),
        (None, mixed(_1="FP8", _2="NVFP4"), "fp8_tensor nvfp4 unquantized"),
        (BLOCK_FP8, mixed(_2="NVFP4", _3="W4A8_AWQ"), "fp8_block nvfp4 int4_group"),
        (BLOCK_FP8 | {"expert_dtype": "fp4"}, None, "mxfp4"),
        (BLOCK_FP8 | {"modules_to_not_convert": ["gate", "mlp.shared_experts"]}, None, "fp8_block"),
        (BLOCK_FP8 | {"modules_to_not_convert": ["model.layers.1."]}, None, "unquantized fp8_block"),
        (BLOCK_FP8 | {"ignored_layers": ["model.layers.3.mlp.experts"]}, None, "fp8_block unquantized"),
        (compressed(["Linear"], ignore=["re:.*gate", "re:.*shared_experts.*"]), None, "int4_group"),
        (compressed(["Linear"], ignore=[r"re:.*layers\.[1-3]\..*"]), None, "unquantized int4_group"),
        (compressed(["Linear"], ignore=[r"re:(?!.*\.mlp\.experts\.).*"]), None, "int4_group"),
        (compressed(["re:.*self_attn.*"]), None, "unquantized"),
        (compressed([r"re:.*experts\.\d+\..*"], ["Linear"]), None, "int4_group"),
        (compressed(["Linear"], [r"re:.*layers\.11\.mlp.*"]), None, "int4_group fp8_channel"),
        (_QUARK | {"layer_quant_config": {"*layers.1.*": _QUARK_FP8}}, None, "fp8_channel mxfp4"),
        (_QUARK | {"exclude": ["*mlp.gate", "model.layers.2.*"]}, None, "mxfp4 unquantized"),
        (_GPTQ | {"dynamic": {r"-:.*layers\.1\..*": {}}}, None, "unquantized int4_group"),
        (_GPTQ | {"group_size": -1, "desc_act": True}, None, "int4_channel"),
        (_AUTO_ROUND | {"extra_config": {r".*layers\.2\..*": {"bits": 8}}}, None, "int4_group int8_group"),
        (
            _AUTO_ROUND | {"extra_config": {"model.layers.1.mlp": {"bits": 16}}},
            None,
            "unquantized int4_group",
        ),
        (_AUTO_ROUND | {"block_name_to_quantize": "model.layers.1, visual"}, None, "int4_group unquantized"),
        (
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
            mixed(_1="W8A16"),
            "int8_channel unquantized",
        ),
        (None, {"quant_algo": "INT8_PB_WO", "group_size": 32}, "int8_group"),
        (compressed(["Linear"]) | rotated_at("weight_input"), None, "int4_group"),
        ({"quant_method": "inkling2"}, _INKLING, "nvfp4 unquantized"),
        ({"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["mlp.gate"]}, None, "int4_group"),
    ],
)
def test_each_layer_gets_its_own_format(tmp_path, quantization, side, formats):
    shapes = configured(tmp_path, DEEPSEEK | {"quantization_config": quantization}, side)
    assert [shape.format for shape in shapes] == formats.split()


def test_a_list_for_the_dense_mlp_beside_gemmas_experts_leaves_them_quantized(tmp_path):
    config = DEEPSEEK | {"model_type": "gemma4_text", "quantization_config": None}
    side = {"quant_algo": "NVFP4", "exclude_modules": ["model.language_model.layers.*.mlp*"]}
    assert [shape.format for shape in configured(tmp_path, config, side)] == ["nvfp4"]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"tp": 65}, "--tp: got 65; expected at most 64"),
        ({}, {"ep": 257}, "--ep: got 257; expected at most 256"),
        ({"n_routed_experts": None}, {}, "num_experts is None"),
        ({"enable_moe_block": False}, {}, "no layer has experts"),
        ({"num_experts_per_tok": None}, {}, "num_experts_per_tok is None"),
        ({"hidden_size": 10**12}, {}, "hidden: got 1000000000000"),
        ({"num_hidden_layers": 10**12}, {}, "at most 4096 layers"),
        ({"moe_intermediate_size": [2048]}, {}, "at least 2 entries"),
        ({"moe_intermediate_size": 100}, {}, "a multiple of 32"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "hqq"),
        ({"quantization_config": "fp8"}, {}, "a JSON object"),
        (
            {"quantization_config": compressed(["Linear"], ignore=["re:.*down_proj"])},
            {},
            "one format in a layer",
        ),
        ({"model_type": "unheard_of"}, {}, "no key names its activation"),
        ({"model_type": "moondream3"}, {}, "add 1 to the up projection"),
        ({"quantization_config": compressed(["Linear"]) | rotated_at("input")}, {}, "rotations"),
        *(
            ({"quantization_config": compressed(["Linear"], ignore=[pattern])}, {}, "quick to match")
            for pattern in ("re:(.*)*(.*)*(.*)*x$", "re:((a{999}){999}){999}", r"re:(.|\w|[^!])*(.)\2{9}")
        ),
        ({"quantization_config": compressed(["Linear"], ignore=["re:(gate"])}, {}, "a regular expression"),
        ({"n_shared_experts": None}, {"fuse_shared": True}, "has no shared expert"),
        ({"shared_expert_intermediate_size": 1024}, {"fuse_shared": True}, "1024 wide"),
        ({"moe_latent_size": 1024}, {"fuse_shared": True}, "7168 inputs"),
        ({"expert_dtype": "fp4"}, {"fuse_shared": True}, "fp8_block shared experts and mxfp4 routed"),
        ({"swiglu_limits_shared": [0, 16]}, {"fuse_shared": True}, "clamps its shared"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(settings, options, message, tmp_path):
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        configured(tmp_path, DEEPSEEK | settings, **options)


def test_the_caller_names_an_unknown_familys_activation(tmp_path, capsys):
    written = writers.unquantized(experts=2)
    written.config |= {"model_type": "unheard_of", "hidden_act": None}
    with pytest.raises(ValueError, match=r"'unheard_of', which is not known.*activation="):
        Experts.from_checkpoint(written.save(tmp_path), 0)
    assert Experts.from_checkpoint(tmp_path, 0, activation="gelu").activation == Activation("gelu")
    assert read_shapes(tmp_path, activation=Activation("relu2"))[0].activation.name == "relu2"
    info = ["info", "--config", str(tmp_path), "--arch", "sm_90", "--tokens", "1"]
    assert (main(info), main([*info, "--activation", "gelu"])) == (2, 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"ffn_hidden_size": 4096, "num_hidden_layers": 4, "num_experts": 16, "moe_router_topk": 1},
        {"ffn_hidden_size_list": [0, 4096, 0, 4096], "zaya_layers": ["a", 16, "a", 16]},
    ],
)
def test_zayas_first_configs_count_gate_and_up_in_one_width(tmp_path, settings):
    shapes = configured(tmp_path, {"model_type": "zaya", "hidden_size": 2048} | settings)
    assert shapes == [Shape("unquantized", 2048, 2048, 16, 1)]


def test_nemotron_shortcuts_soft_clamp_is_refused(tmp_path):
    with pytest.raises(ValueError, match="activation_clamp_value"):
        configured(tmp_path, DEEPSEEK | {"model_type": "nemotron4_text", "activation_clamp_value": 20.0})


def test_info_explains_each_layer_and_shard(tmp_path, capsys):
    config = DEEPSEEK | {"routed_expert_hidden_size": 256, "moe_intermediate_size": 160}
    configured(tmp_path, config | {"quantization_config": None}, mixed(_1="NVFP4"))
    assert main(["info", "--config", str(tmp_path), "--tp", "2", "--arch", "sm_90", "--tokens", "1"]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if " H=" in line] == [
        f"{format} H=256 I={width} E=256 k=8 a16" for format in ("nvfp4", "unquantized") for width in (96, 64)
    ]


def assert_names_what_loads(folder, tmp_path, tp=1):
    """Both beside the weights and apart from them."""
    alone = tmp_path / f"{folder.name}-alone"
    alone.mkdir()
    for file in folder.glob("*.json"):
        (alone / file.name).write_bytes(file.read_bytes())
    shards = (Experts.from_checkpoint(folder, 0, tp_rank=rank, tp_size=tp) for rank in range(tp))
    loaded = {(experts._layer.spec, experts.precision) for experts in shards}
    for shapes in (read_shapes(each, tp=tp) for each in (folder, alone)):
        assert {(meta_layer(shape, None).spec, shape.precision) for shape in shapes} == loaded, folder


def test_other_makers_configs_name_the_layers_that_load(test_data, tmp_path):
    for config in (test_data / "checkpoints").rglob("config.json"):
        assert_names_what_loads(config.parent, tmp_path)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in writers.MAKERS.glob("*/config.json")))
def test_the_makers_configs_name_the_layers_that_load(name, tmp_path):
    assert_names_what_loads(writers.MAKERS / name, tmp_path, tp=6 if "short_group" in name else 1)


@pytest.mark.parametrize("write", [writers.block_fp8, writers.w4afp8, writers.gpt_oss])
@pytest.mark.parametrize("tp", [2, 5])
def test_a_config_names_the_shards_that_load(tmp_path, write, tp):
    written = write(experts=1, hidden=128, intermediate=384)
    written.config["intermediate_size"] = 384
    assert_names_what_loads(written.save(tmp_path / "model"), tmp_path, tp)


def test_weights_beside_the_config_have_the_last_word(tmp_path):
    written = writers.unquantized(experts=1)
    written.config["quantization_config"] = compressed(["Linear"])  # fused experts are no Linear
    assert [shape.format for shape in read_shapes(written.save(tmp_path))] == ["unquantized"]
