"""What each library's own pipeline saved lies within rounding of the model that it was given."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from briskmoe import Experts
from briskmoe.integrations.transformers import load_model
from support import checkpoint_writers as writers
from support import maker_models
from support.tiny_models import tiny_model

# A folder is named maker_scheme. The first start of the scheme's name decides.
SCHEMES = {
    "fp8_channel": ("fp8_channel", 0.03),
    "fp8_block": ("fp8_block", 0.03),
    "fp8": ("fp8_tensor", 0.03),
    "mxfp8": ("mxfp8", 0.035),
    "mxfp4": ("mxfp4", 0.125),
    "nvfp4": ("nvfp4", 0.10),
    "int4_channel": ("int4_channel", 0.14),
    "int4_fp8": ("int4_channel", 0.14),
    "int4_short_group": ("int4_group", 0.16),
    "int4": ("int4_group", 0.105),
    "int8_channel": ("int8_channel", 0.009),
    "int8_tensor": ("int8_channel", 0.016),
    "int8": ("int8_group", 0.007),
}
FOLDERS = [
    folder.name
    for maker in ("autoround", "gptqmodel", "llmcompressor", "modelopt", "quark", "transformers")
    for folder in sorted(writers.MAKERS.glob(f"{maker}_*"))
    if folder.name != "gptqmodel_v2"  # its packer's alone
]


def expected_of(name):
    scheme = name.partition("_")[2].removeprefix("llama4_").replace("fp8_static", "fp8_channel")
    return next(facts for start, facts in SCHEMES.items() if scheme.startswith(start))


def error(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())


@pytest.mark.parametrize("name", FOLDERS)
def test_the_experts(name):
    format, bound = expected_of(name)
    experts = Experts.from_checkpoint(writers.MAKERS / name, 0)
    sizes = {"hidden": experts.hidden_size, "intermediate": experts.intermediate_size}
    original = writers.unquantized(experts=2, **sizes)
    assert experts.format == format
    assert max(map(error, experts.dequantize(), (original.w1, original.w2))) < bound


@pytest.mark.parametrize("name", [name for name in FOLDERS if "short_group" in name])
@pytest.mark.parametrize("tp", [2, 4])
def test_shards_of_a_short_group_hold_the_same_values(name, tp):
    folder = writers.MAKERS / name
    shards = [Experts.from_checkpoint(folder, 0, tp_rank=rank, tp_size=tp) for rank in range(tp)]
    w2 = torch.cat([shard.dequantize()[1] for shard in shards], 2)
    assert torch.equal(w2, Experts.from_checkpoint(folder, 0).dequantize()[1])


@pytest.mark.parametrize(
    "name", [name for name in FOLDERS if not any(word in name for word in ("block", "short", "llama4"))]
)
def test_the_rest_of_the_model(name):
    loaded = load_model(writers.MAKERS / name).state_dict()
    attention = {"autoround_int4_int8_attention": "_int8", "autoround_int8": "_int4"}.get(name, name)
    bound = expected_of(attention)[1]
    for key, original in maker_models.model(*maker_models.SMALL).state_dict().items():
        if ".experts." not in key:
            assert error(loaded[key], original) < 1.1 * bound, key


def test_a_dense_layer_with_a_padded_last_group(tmp_path):
    """It is one of AutoRound's experts, in a layer that the config calls dense."""
    folder, expert = writers.MAKERS / "autoround_int4_short_group", "layers.0.mlp.experts.0."
    sizes = {"num_experts": 2, "mlp_only_layers": [0]}
    tiny_model("qwen3_moe", torch.bfloat16, *maker_models.SHORT_GROUP, **sizes).save_pretrained(tmp_path)
    tensors = {
        key: each for key, each in load_file(tmp_path / "model.safetensors").items() if "0.mlp" not in key
    }
    stored = load_file(folder / "model.safetensors")
    tensors |= {key.replace(expert, "layers.0.mlp."): each for key, each in stored.items() if expert in key}
    save_file(tensors, tmp_path / "model.safetensors")
    config, made = (json.loads((each / "config.json").read_text()) for each in (tmp_path, folder))
    config["quantization_config"] = made["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    want = Experts.from_checkpoint(folder, 0).dequantize()[1][0].bfloat16()
    assert torch.equal(load_model(tmp_path).model.layers[0].mlp.down_proj.weight, want)
