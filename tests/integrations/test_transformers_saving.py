"""save_pretrained writes a standard checkpoint that reads back bit for bit, or nothing."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from briskmoe import Experts
from briskmoe.integrations.transformers import convert_experts, load_model
from support.checkpoint_writers import MAKERS, MODULE, assert_same
from support.tiny_models import distance, experts_of, logits_of, tiny_model

RECIPES = {
    "fp8_tensor": ("fp8_tensor", {}),
    "static_scales": ("fp8_channel", {"input_scale": 0.01, "intermediate_scale": 0.3}),
    "fp8_channel_at_a16": ("fp8_channel", {"precision": "a16"}),
    "fp8_block": ("fp8_block", {}),
    "small_blocks": ("fp8_block", {"block_size": 32}),
    "mxfp8": ("mxfp8", {}),
    "mxfp4": ("mxfp4", {}),
    "mxfp4_at_a4": ("mxfp4", {"precision": "a4"}),
    "nvfp4": ("nvfp4", {}),
    "int4_group": ("int4_group", {"precision": "a8"}),
    "zero_points": ("int4_group", {"zero_points": True}),
    "int4_channel": ("int4_channel", {}),
    "int8_group": ("int8_group", {}),
    "int8_zero_points": ("int8_group", {"zero_points": True}),
    "int8_channel": ("int8_channel", {}),
}


def assert_reads_back(model, folder):
    model.save_pretrained(folder)
    loaded = load_model(folder, dtype=model.dtype)
    for ours, theirs in zip(experts_of(loaded), experts_of(model), strict=True):
        assert_same(ours.packed, theirs.packed)
    assert torch.equal(logits_of(loaded), logits_of(model))
    return loaded


def decoded_by_compressed_tensors(folder, module):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(settings).config_groups.values()
    assert any(re.match(target.removeprefix("re:"), module) for target in scheme.targets)
    stored = load_file(folder / "model.safetensors").items()
    parts = {name.removeprefix(f"{module}."): each for name, each in stored if name.startswith(f"{module}.")}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"].float()


@pytest.mark.parametrize(("format", "options"), RECIPES.values(), ids=RECIPES)
def test_every_format(tmp_path, format, options):
    model = convert_experts(tiny_model("qwen3_moe", num_hidden_layers=1), format, **options)
    assert_reads_back(model, tmp_path)
    w1, w2 = experts_of(model)[0].packed.dequantize()
    for name, expected in {"gate_proj": w1[3, :96], "up_proj": w1[3, 96:], "down_proj": w2[3]}.items():
        decoded = decoded_by_compressed_tensors(tmp_path, f"{MODULE}.3.{name}")
        torch.testing.assert_close(decoded, expected, rtol=2**-6, atol=0)  # it decodes some formats in bf16


@pytest.mark.parametrize("format", ["unquantized", "mxfp4"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {}),
        ("granitemoe", {"tie_word_embeddings": True}),
        ("nemotron_h", {"n_routed_experts": 4, "layers_block_type": ["attention", "moe"]}),
    ],
)
def test_biases_stacks_and_experts_without_a_gate(tmp_path, family, settings, format):
    model = convert_experts(tiny_model(family, **settings), format)
    assert_reads_back(assert_reads_back(model, tmp_path / "first"), tmp_path / "second")


def test_layers_of_several_formats(tmp_path):
    model = convert_experts(tiny_model("qwen3_moe", num_hidden_layers=3))
    for module, format in zip(experts_of(model), ("int4_group", "fp8_block")):
        module.packed = Experts.from_float(*module.packed.dequantize(), format)
    assert_reads_back(model, tmp_path)


def test_saving_over_the_checkpoint_that_was_loaded(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    loaded = load_model(tmp_path, dtype=torch.float32)
    for _ in range(2):  # over shards, and then over the one file that is mapped
        loaded = assert_reads_back(loaded, tmp_path)
    assert distance(logits_of(loaded), logits_of(model)) < 1e-4


def test_a_model_that_transformers_dequantized(tmp_path):
    convert_experts(tiny_model("qwen3_moe"), "fp8_channel").save_pretrained(tmp_path / "fp8")
    assert_reads_back(convert_experts(AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")), tmp_path)


def test_the_state_dict_that_is_given_is_saved(tmp_path):
    model, other = (
        convert_experts(tiny_model("qwen3_moe", initializer_range=r), "mxfp4") for r in (0.1, 0.2)
    )
    experts_of(other)[0].packed = experts_of(other)[1].packed
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits_of(load_model(tmp_path, dtype=torch.float32)), logits_of(other))
    with pytest.raises(ValueError, match=r"state_dict: expected model\.layers\.0\.mlp\.experts\.packed\.w1"):
        model.save_pretrained(tmp_path, state_dict={})


def test_the_model_inside_saves_alike(tmp_path):
    model = convert_experts(tiny_model("qwen3_moe"), "mxfp4")
    model.model.save_pretrained(tmp_path)
    assert_same(Experts.from_checkpoint(tmp_path, 1), experts_of(model)[1].packed)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp8_channel", {"fp8_dtype": torch.float8_e4m3fnuz}, "no format for fp8_channel in .*fnuz"),
        ("mxfp4", {"activation": "gelu"}, "cannot tell of the activation"),
        ("mxfp4", {"w2_bias": torch.ones(4, 128)}, "cannot tell of the biases"),
    ],
)
def test_what_no_standard_holds_is_refused_before_anything_is_written(tmp_path, format, options, message):
    model = convert_experts(tiny_model("qwen3_moe"), format, **options)
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_other_layers_in_transformers_own_fp8_are_refused(tmp_path):
    model = tiny_model("qwen3_moe")
    model.model.layers[1].self_attn.q_proj.requires_grad_(False).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.q_proj is in another library's"):
        convert_experts(model).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_short_last_group_is_saved_as_smaller_groups(tmp_path):
    model = convert_experts(tiny_model("qwen3_moe", intermediate=192, num_experts=2, num_hidden_layers=1))
    experts_of(model)[0].packed = experts = Experts.from_checkpoint(MAKERS / "gptqmodel_int4_short_group", 0)
    model.save_pretrained(tmp_path)
    saved = Experts.from_checkpoint(tmp_path, 0)
    torch.testing.assert_close(saved.dequantize(), experts.dequantize(), rtol=0, atol=0)
