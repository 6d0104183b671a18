"""load_model gives the model that from_pretrained gives, with its experts packed."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from briskmoe import Activation, Experts
from briskmoe.integrations.transformers import convert_experts, load_model
from support import checkpoint_writers as writers
from support.tiny_models import (
    VOCABULARY,
    distance,
    eager_twin,
    experts_of,
    logits_of,
    prompt,
    random_model,
    tiny_config,
    tiny_model,
)

EXACT = 1e-4  # float32 on both sides, summed in different orders

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 128,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
_GEMMA = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
# model_type: (the text model's type, its settings, the vision tower's settings)
WRAPPERS = {
    "gemma4": ("gemma4_text", _GEMMA | {"head_dim": 32, "global_head_dim": 32}, None),
    "kimi_k25": ("deepseek_v3", {}, _VISION | {"pos_emb_height": 2, "pos_emb_width": 2}),
    "llama4": (
        "llama4_text",
        {"num_local_experts": 4, "intermediate_size_mlp": 64, "head_dim": 32},
        _VISION | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32),
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe_text",
        {"num_experts": 4, "head_dim": 32, "rope_parameters": _MROPE},
        _QWEN_VISION | {"deepstack_visual_indexes": []},
    ),
    "step3p7": (
        "step3p5",
        {"n_routed_experts": 4, "head_dim": 32, "share_expert_dim": 32, "swiglu_limits": [0, 2.0]}
        | {"mlp_layer_types": ["sparse"] * 2, "sliding_window": 16},
        _VISION,
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, _QWEN_VISION),
}


def wrapper(model_type):
    family, settings, vision = WRAPPERS[model_type]
    text = tiny_config(family, vocab_size=VOCABULARY + 1, pad_token_id=VOCABULARY, **settings).to_dict()
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return random_model(AutoModelForImageTextToText, config)


def skip_without_dispatch(model):
    if type(model).__name__.startswith(("Aria", "Step")) and not model._can_set_experts_implementation():
        pytest.skip("this older transformers gives the model no experts_implementation")


def formats_of(model):
    return [module.packed.format for module in experts_of(model)]


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("folder", "format", "bound"),
    [
        ("bf16", "unquantized", 0),
        ("ct_W4A16", "int4_group", 0.12),
        ("modelopt_nvfp4", "nvfp4", 0.10),
        ("quark_mxfp4", "mxfp4", 0.125),
        ("transformers_fp8_block", "fp8_block", 0.03),
    ],
)
def test_load_model_keeps_experts_packed_and_dequantizes_the_rest(test_data, folder, format, bound):
    model = load_model(test_data / "checkpoints" / folder, dtype=torch.float32, precision="a16")
    twin = AutoModelForCausalLM.from_pretrained(test_data / "checkpoints/bf16", dtype=torch.float32)
    dense = dict(model.named_parameters())
    assert dense.keys() == {name for name, _ in twin.named_parameters() if "experts" not in name}
    for name, weight in dense.items():
        assert (weight - twin.get_parameter(name)).norm() <= bound * weight.norm(), name
    twin.load_state_dict(dense, strict=False)
    assert distance(logits_of(model), logits_of(eager_twin(twin, model))) < EXACT
    assert formats_of(model) == [format]


def test_load_model_serves_gpt_oss_mxfp4(tmp_path):
    writers.save_gpt_oss_model(tiny_model("gpt_oss", torch.bfloat16), tmp_path)
    expanded = AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="eager", quantization_config=Mxfp4Config(dequantize=True)
    ).float()
    model = load_model(tmp_path, dtype=torch.float32)
    assert distance(logits_of(model), logits_of(expanded)) < EXACT
    assert formats_of(model) == ["mxfp4"] * 2
    assert model.generate(prompt(), max_new_tokens=2).shape == (2, 11)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3", "qwen3_5_moe_text"])
def test_load_model_follows_transformers_renamings(tmp_path, family):
    model = tiny_model(family, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    assert distance(logits_of(load_model(tmp_path, dtype=torch.float32)), logits_of(model)) < EXACT


def test_load_model_names_a_missing_tensor(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.self_attn.q_proj.weight"))
    with pytest.raises(ValueError, match=r"missing: model\.layers\.1\.self_attn\.q_proj"):
        load_model(tmp_path)


@pytest.mark.parametrize("model_type", [name for name in WRAPPERS if name != "qwen3_5_moe"])
def test_multimodal_wrappers(tmp_path, model_type):
    model = wrapper(model_type)
    skip_without_dispatch(model)
    model.save_pretrained(tmp_path / "original")
    loaded = load_model(tmp_path / "original", dtype=torch.float32)
    assert type(loaded) is type(model)
    assert set(formats_of(loaded)) == {"unquantized"}
    assert distance(logits_of(loaded), logits_of(model)) < EXACT

    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(
        logits_of(type(model).from_pretrained(tmp_path / "again", experts_implementation="eager")),
        logits_of(model),
    )
    convert_experts(model, "mxfp4").save_pretrained(tmp_path / "quantized")
    assert torch.equal(logits_of(load_model(tmp_path / "quantized", dtype=torch.float32)), logits_of(model))


def test_qwen3_5_loads_as_its_text_model_unless_a_class_is_given(tmp_path):
    model = wrapper("qwen3_5_moe")
    model.save_pretrained(tmp_path)
    for given, expected in ((None, transformers.Qwen3_5MoeForCausalLM), (type(model), type(model))):
        loaded = load_model(tmp_path, model_class=given, dtype=torch.float32)
        assert type(loaded) is expected
        assert distance(logits_of(loaded), logits_of(model)) < EXACT
    with pytest.raises(TypeError, match="model_class: got 'auto'"):
        load_model(tmp_path, model_class="auto")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("laguna", {"num_experts": 4, "head_dim": 32}),  # its router's bias lies among the experts
        ("nemotron_h", {"n_routed_experts": 4, "layers_block_type": ["attention", "moe"]}),  # JSON has no inf
        ("aria_text", {"moe_num_experts": 4}),
    ],
)
def test_checkpoints_with_habits_of_their_own(tmp_path, family, settings):
    model = tiny_model(family, **settings)
    skip_without_dispatch(model)
    model.save_pretrained(tmp_path)
    assert distance(logits_of(load_model(tmp_path, dtype=torch.float32)), logits_of(model)) < EXACT


def test_experts_that_transformers_splits_by_modality(tmp_path):
    sizes = {"hidden": 256, "intermediate": 64, "moe_intermediate_size": [96, 32], "moe_num_experts": 4}
    text = tiny_config("ernie4_5_vl_moe_text", **sizes).to_dict()
    config = AutoConfig.for_model("ernie4_5_vl_moe", text_config=text, vision_config=_QWEN_VISION)
    model = random_model(AutoModelForImageTextToText, config)
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path, dtype=torch.float32)
    assert [module.packed.intermediate_size for module in experts_of(loaded)] == [96, 32]
    assert distance(logits_of(loaded), logits_of(model)) < EXACT
    writers.assert_same(Experts.from_checkpoint(tmp_path, 1), experts_of(loaded)[0].packed)


def test_an_encoder_and_a_decoder_share_their_experts(tmp_path):
    settings = {"num_experts": 4, "top_k_experts": 2, "head_dim": 32, "global_head_dim": 32}
    text = tiny_config("diffusion_gemma_text", **settings).to_dict()
    config = AutoConfig.for_model("diffusion_gemma", text_config=text, vision_config=_VISION)
    model = random_model(AutoModelForImageTextToText, config)
    model.save_pretrained(tmp_path)
    packed = [module.packed for module in experts_of(load_model(tmp_path))]
    assert packed[:2] == packed[2:]
    assert torch.equal(packed[1].dequantize()[1], experts_of(model)[1].down_proj)


def test_the_files_of_a_draft_layer_are_never_opened(tmp_path):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    for name in ("mlp.experts.0.down_proj.weight", "eh_proj.weight", "eh_proj.weight_scale_inv"):
        index["weight_map"][f"model.layers.2.{name}"] = "absent.safetensors"
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert distance(logits_of(load_model(tmp_path, dtype=torch.float32)), logits_of(model)) < EXACT


@pytest.mark.parametrize("maker", ["autoawq", "gptqmodel"])
def test_awq_and_gptq_layers_outside_the_experts_are_dequantized(tmp_path, maker):
    model = tiny_model(
        "qwen3_moe", hidden=64, intermediate=32, num_experts=2, num_hidden_layers=1, head_dim=16
    )
    model.save_pretrained(tmp_path)
    stored = load_file(writers.MAKERS / maker / "model.safetensors")
    w1, _ = stored.pop("decoded.w1"), stored.pop("decoded.w2")
    query, gate = "model.layers.0.self_attn.q_proj", f"{writers.MODULE}.0.gate_proj"  # both are [32, 64]
    stored |= {name.replace(gate, query): each.clone() for name, each in stored.items() if gate in name}
    kept = load_file(tmp_path / "model.safetensors").items()
    stored |= {name: each for name, each in kept if not name.startswith((query, writers.MODULE))}
    save_file(stored, tmp_path / "model.safetensors")
    model.config.quantization_config = json.loads((writers.MAKERS / maker / "config.json").read_text())[
        "quantization_config"
    ]
    model.config.save_pretrained(tmp_path)
    loaded = load_model(tmp_path, dtype=torch.float16)
    assert formats_of(loaded) == ["int4_group"]
    assert torch.equal(loaded.get_submodule(query).weight, w1[0, :32])


def test_scales_that_calibration_left_beside_a_float_weight_hide_nothing(tmp_path):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    router = "model.layers.1.mlp.gate"  # it also has e_score_correction_bias
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{router}.input_scale": torch.ones(1)}))
    assert distance(logits_of(load_model(tmp_path, dtype=torch.float32)), logits_of(model)) < EXACT


def test_fp8_weights_whose_scale_is_lost_are_refused(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    name = "model.layers.1.self_attn.q_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    with pytest.raises(ValueError, match=r"q_proj\.weight is torch\.float8_e4m3fn, but its scale is missing"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "model.layers.0.mlp.gate.weight",
            lambda t: t[:1],
            r"gate\.weight has shape \[1, 128\]; .*\[4, 128\]",
        ),
        ("model.norm.weight", lambda t: t[:1], r"norm\.weight has shape \[1\]"),
        ("lm_head.weight", lambda t: t.T.contiguous(), r"lm_head\.weight has shape \[128, 96\]"),
        ("lm_head.weight", lambda t: t.int(), r"lm_head\.weight is torch\.int32"),
    ],
)
def test_other_layers_tensors_must_fit_the_config(tmp_path, name, change, message):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_an_impossible_scale_outside_the_experts_is_refused(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    name = "model.layers.1.self_attn.q_proj.weight"
    fp8 = {name: torch.ones(128, 128).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(float("nan"))}
    edit_tensors(tmp_path, lambda tensors: tensors.update(fp8))
    with pytest.raises(ValueError, match="q_proj has a weight_scale that holds NaN"):
        load_model(tmp_path)


def test_experts_of_another_size_than_the_configs_are_refused(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    tiny_config("mixtral", intermediate=64).save_pretrained(tmp_path)
    with pytest.raises(
        ValueError, match=r"= \(4, 128, 96, True\); expected the config's \(4, 128, 64, True\)"
    ):
        load_model(tmp_path)


def test_a_state_dict_under_briskmoes_names_is_no_checkpoint(tmp_path):
    model = convert_experts(tiny_model("qwen3_moe"), "mxfp4")
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="saved after convert_experts"):
        load_model(tmp_path)


def test_converting_and_loading_show_progress(tmp_path, capsys):
    convert_experts(tiny_model("qwen3_moe", torch.bfloat16), "mxfp4").save_pretrained(tmp_path)
    load_model(tmp_path)
    shown = capsys.readouterr().err
    assert "Packing experts: 100%" in shown and "Loading experts: 100%" in shown


def test_exaones_clamps_hold_though_transformers_has_none(tmp_path):
    sizes = {"num_experts": 4, "first_k_dense_replace": 1, "layer_types": ["full_attention"] * 2}
    tiny_model("exaone_moe", swiglu_limits=[0.1, 0.2], **sizes).save_pretrained(tmp_path)
    loaded = load_model(tmp_path, dtype=torch.float32)
    dense, block = (layer.mlp for layer in loaded.model.layers)
    assert block.experts.packed.activation == Activation("silu", 0.2)
    x = torch.randn(8, 128)
    for mlp, limit in (dense, 0.1), (block.shared_experts, 0.2):
        gate, up = x @ mlp.gate_proj.weight.T, x @ mlp.up_proj.weight.T
        hidden = torch.nn.functional.silu(gate.clamp_max(limit)) * up.clamp(-limit, limit)
        torch.testing.assert_close(mlp(x), mlp.down_proj(hidden))
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(logits_of(load_model(tmp_path / "again", dtype=torch.float32)), logits_of(loaded))
