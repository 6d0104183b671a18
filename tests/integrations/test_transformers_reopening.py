"""from_pretrained gives the model that was saved. Without the integration it may raise instead."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from briskmoe import Experts
from briskmoe.integrations.transformers import convert_experts, load_model
from support.tiny_models import distance, experts_of, logits_of, prompt, random_model, tiny_config, tiny_model

DECODED = 0.02  # transformers decodes some formats in bf16
LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 64, "head_dim": 32}


def converted(family, format, **options):
    settings = LLAMA4 if family == "llama4_text" else {}
    return convert_experts(tiny_model(family, **settings), format, precision="a16", **options)


def mixed(*formats):
    model = convert_experts(tiny_model("qwen3_moe"))
    for module, format in zip(experts_of(model), formats):
        module.packed = Experts.from_float(*module.packed.dequantize(), format)
    return model


def multimodal(format):
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
    text = tiny_config("qwen3_5_moe_text").to_dict()
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    return convert_experts(random_model(AutoModelForImageTextToText, config), format)


READ_BY_TRANSFORMERS = {
    "stacks_unquantized": lambda: converted("gpt_oss", "unquantized"),
    "fp8_tensor": lambda: converted("qwen3_moe", "fp8_tensor"),
    "fp8_channel": lambda: converted("qwen3_moe", "fp8_channel"),
    "mxfp4": lambda: converted("deepseek_v3", "mxfp4"),
    "int4_group": lambda: converted("mixtral", "int4_group"),
    "int4_channel": lambda: converted("mixtral", "int4_channel"),
    "int8_group": lambda: converted("mixtral", "int8_group"),
    "llama4": lambda: converted("llama4_text", "fp8_channel"),
    "multimodal": lambda: multimodal("fp8_channel"),
}
GUARDED = {
    "nvfp4": lambda: converted("qwen3_moe", "nvfp4"),
    "fp8_block": lambda: converted("qwen3_moe", "fp8_block"),
    "mxfp8": lambda: converted("qwen3_moe", "mxfp8"),
    "zero_points": lambda: converted("qwen3_moe", "int4_group", zero_points=True),
    "stacks": lambda: converted("granitemoe", "fp8_channel"),
    "biases": lambda: converted("gpt_oss", "mxfp4"),
    "llama4_nvfp4": lambda: converted("llama4_text", "nvfp4"),
    "two_formats": lambda: mixed("fp8_channel", "int4_group"),
    "one_layer_plain": lambda: mixed("unquantized", "mxfp4"),
    "multimodal_nvfp4": lambda: multimodal("nvfp4"),
}
WITHOUT_BRISKMOE = """
import pathlib, sys, torch, transformers
root = pathlib.Path(sys.argv[1])
ids, results = torch.load(root / "prompt.pt"), {}
for folder in filter(pathlib.Path.is_dir, root.iterdir()):
    classes = [transformers.AutoModelForCausalLM]
    if folder.name.startswith("multimodal"):
        classes += [transformers.AutoModelForImageTextToText, transformers.Qwen3_5MoeForCausalLM]
    for each in classes:
        try:
            results[folder.name, each.__name__] = each.from_pretrained(folder)(ids).logits.detach()
        except ValueError as error:
            results[folder.name, each.__name__] = str(error)
assert "briskmoe" not in sys.modules
torch.save(results, root / "results.pt")
"""


def test_a_process_without_briskmoe_gets_the_model_or_an_error(tmp_path):
    expected = {}
    for name, make in (READ_BY_TRANSFORMERS | GUARDED).items():
        (model := make()).save_pretrained(tmp_path / name)
        expected[name] = logits_of(model)
    torch.save(prompt(), tmp_path / "prompt.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_BRISKMOE, tmp_path], check=True)
    results = torch.load(tmp_path / "results.pt")
    assert {name for name, _ in results} == expected.keys()
    for (name, model_class), result in results.items():
        if name in GUARDED:
            assert "import briskmoe.integrations.transformers" in result, (name, model_class)
        else:
            assert distance(result, expected[name]) < DECODED, (name, model_class)


@pytest.mark.parametrize("name", GUARDED)
def test_with_the_integration_it_comes_back_packed(tmp_path, name):
    model = GUARDED[name]()
    model.save_pretrained(tmp_path / "first", max_shard_size="200KB")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    assert torch.equal(logits_of(loaded), logits_of(model))
    loaded.save_pretrained(tmp_path / "second", variant="small")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "second", variant="small")
    assert torch.equal(logits_of(again), logits_of(model))


@pytest.mark.parametrize("name", ["nvfp4", "biases", "llama4_nvfp4"])
def test_another_implementation_gets_floats(tmp_path, name):
    model = GUARDED[name]()
    model.save_pretrained(tmp_path / "packed")
    dequantize = transformers.CompressedTensorsConfig(dequantize=True)
    for options in {"experts_implementation": "eager"}, {"quantization_config": dequantize}:
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", **options)
        assert experts_of(loaded)[0].down_proj.dtype == torch.float32
        assert distance(logits_of(loaded), logits_of(model)) < 1e-4
    loaded.save_pretrained(tmp_path / "floats")
    assert torch.equal(
        logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "floats")), logits_of(loaded)
    )


def test_a_checkpoint_without_the_guard_is_known_too(test_data, tmp_path):
    released = test_data / "released/a0e433a/saved-model"
    assert "transformers_weights" not in json.loads((released / "config.json").read_text())
    shutil.copytree(released, tmp_path / "model")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(torch.tensor([[3, 4, 5, 6]])).logits
    assert distance(logits, torch.load(released.with_suffix(".pt"))) < 0.03


def test_what_cannot_be_honoured_is_refused(tmp_path):
    GUARDED["nvfp4"]().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantization_config: got"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=transformers.Mxfp4Config())
    kept = load_file(tmp_path / "model.safetensors").items()
    kept = {name: each.clone() for name, each in kept if "layers.1.mlp.experts" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"the tensors of model\.layers\.1\.mlp\.experts are missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="missing"):
        load_model(tmp_path)
