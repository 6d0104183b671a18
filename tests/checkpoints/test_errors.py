"""A checkpoint that cannot be read as its maker meant is refused, by name."""

import json

import pytest
import torch
from safetensors.torch import load_file

from briskmoe import Experts
from support import checkpoint_writers as writers
from support.checkpoint_writers import MODULE, assert_same

INDEX = "model.safetensors.index.json"


def assert_refused(folder, message, layer=0, **shard):
    with pytest.raises(ValueError, match=message):
        Experts.from_checkpoint(folder, layer, **shard)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("2.up_proj.weight_scale_inv", r"experts\.2\.up_proj\.weight_scale_inv is missing"),
        ("experts.3.", r"experts\.3\.down_proj\.weight is missing"),
        ("gate_proj", "gate_proj is missing"),
        ("scale_inv", "weight_scale_inv is missing"),
    ],
)
def test_missing_tensors(tmp_path, lost, message):
    written = writers.block_fp8()
    written.tensors = {name: tensor for name, tensor in written.tensors.items() if lost not in name}
    assert_refused(written.save(tmp_path), message)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("down_proj_scales", "scale"), ("gate_up_proj_blocks", "weight"), ("down_proj_bias", "bias")],
)
def test_missing_stacked_tensors(tmp_path, lost, message):
    written = writers.gpt_oss()
    del written.tensors[f"{MODULE}.{lost}"]
    assert_refused(written.save(tmp_path), f"{message}.* is missing")


@pytest.mark.parametrize(
    ("preset", "lost"),
    [("NVFP4", "input_global_scale"), ("W4A16", "weight_shape"), ("FP8", "input_zero_point")],
)
def test_a_tensor_that_is_of_no_use_may_be_missing(tmp_path, preset, lost):
    written = writers.compressed_tensors(preset, experts=2)
    whole = Experts.from_checkpoint(written.save(tmp_path / "whole"), 0)
    written.tensors[f"{MODULE}.0.up_proj.{lost}"] = torch.zeros(1)
    written.tensors.pop(f"{MODULE}.1.up_proj.{lost}", None)
    written.tensors[f"{MODULE}.e_score_correction_bias"] = torch.zeros(2)  # the router's
    assert_same(Experts.from_checkpoint(written.save(tmp_path), 0), whole)


def test_an_input_scale_is_needed_only_where_it_is_used(tmp_path, test_data):
    written = writers.compressed_tensors("FP8", experts=2)
    del written.tensors[f"{MODULE}.1.up_proj.input_scale"]
    assert_refused(written.save(tmp_path), r"1\.up_proj\.input_scale is missing")
    assert Experts.from_checkpoint(tmp_path, 0, ep_size=2).num_experts == 1

    folder = test_data / "checkpoints/modelopt_nvfp4"
    written.tensors = load_file(folder / "model.safetensors")
    written.config = json.loads((folder / "config.json").read_text())
    del written.tensors[f"{MODULE}.1.up_proj.input_scale"]  # as for an expert that calibration never reached
    assert_same(Experts.from_checkpoint(written.save(tmp_path), 0), Experts.from_checkpoint(folder, 0))


def test_missing_zero_points(tmp_path):
    written = writers.compressed_tensors("W4A16_ASYM", experts=1)
    written.tensors = {name: tensor for name, tensor in written.tensors.items() if "zero" not in name}
    assert_refused(written.save(tmp_path), "weight_zero_point is missing")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (
            "0.up_proj.weight_scale_inv",
            torch.ones(3, 3),
            r"0\.up_proj has a scale of shape \[3, 3\]; expected \[1, 2\]",
        ),
        (
            "0.up_proj.weight_scale_inv",
            torch.ones(128, 1),
            r"0\.up_proj is fp8_channel .* expected fp8_block",
        ),
        ("0.up_proj.weight", torch.zeros(128, 224).to(torch.float8_e4m3fn), r"\[128, 224\] matrix"),
        ("0.up_proj.weight", torch.zeros(128, 256, dtype=torch.int8), "torch.int8 weights"),
        ("0.up_proj.weight", torch.zeros(128, 256), "saved compressed"),
        ("0.up_proj.weight_g_idx", torch.arange(256), "activation reordering"),
        ("0.up_proj.pre_quant_scale", torch.ones(256), "pre_quant_scale"),
        ("0.norm.weight", torch.ones(256), r"0\.norm\.weight is not supported"),
        ("down_proj", torch.ones(1, 256, 128), "stacked and per-expert"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, name, tensor, message):
    written = writers.block_fp8(experts=1)
    written.tensors[f"{MODULE}.{name}"] = tensor
    assert_refused(written.save(tmp_path), message)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 2}, "bits is 2"),
        ({"quant_method": "awq", "bits": 8}, "bits is 8"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotations"),
        ({"quant_method": "auto-round", "bits": 4, "rotation_config": {"block_size": 32}}, "rotations"),
        ({"quant_method": "auto-round", "bits": 6, "data_type": "mx_fp"}, "at 6 bits"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:fake"}, "packing_format"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "activation reordering"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*experts.*": {"bits": 3}}}, "bits is 3"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "awq", "bits": 4, "group_size": 16}, "group_size is 16"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "expert_dtype is 'fp6'"),
        ({"quant_method": "fp8", "modules_to_not_convert": "lm_head"}, "not a list"),
        ({"quant_method": "fp8", "weight_block_size": [128, 64]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
        ({"quant_method": "quark"}, "global_quant_config"),
        (compressed(actorder="group"), "activation reordering"),
        (compressed(num_bits=6), "int6"),
        ("fp8", "quantization_config is 'fp8'"),
    ],
)
def test_schemes_that_have_no_kernels(tmp_path, quantization, message):
    written = writers.unquantized(experts=1)
    written.config["quantization_config"] = quantization
    assert_refused(written.save(tmp_path), message)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_act": "mish"},
        {"swiglu_limit": "7"},
        {"swiglu_limits": 7.0},
        {"swiglu_limits": [7.0], "hidden_act": "gelu"},
        {"swiglu_beta": 0.5, "swiglu_alpha": 1.702},
        {"mlp_gate_softcap": 4.0},
        {"activation_clamp_value": 16.0},
        {"moe_swiglu_scale": 2},
        {"model_type": "muse_spark_text"},
    ],
    ids=str,
)
def test_activations_that_have_no_kernels(tmp_path, settings):
    written = writers.unquantized(experts=1)
    written.config |= settings
    assert_refused(written.save(tmp_path), next(iter(settings)))


@pytest.mark.parametrize("count", ["4", 4.0])
def test_a_count_that_is_not_an_integer_is_not_ignored(tmp_path, count):
    written = writers.unquantized(experts=3)
    written.config["num_local_experts"] = count
    assert_refused(written.save(tmp_path), f"num_local_experts is {count!r}; expected an integer")


def test_layers_and_ranks_that_do_not_exist(tmp_path):
    written = writers.unquantized()
    written.tensors["model.layers.1.mlp.up_proj.weight"] = torch.ones(2, 2)
    written.save(tmp_path)
    assert_refused(tmp_path, "layer 1 .* is a dense layer.*expected one of 0", layer=1)
    assert_refused(tmp_path, "layer 2 .* does not exist", layer=2)
    assert_refused(tmp_path, "layer: got -1", layer=-1)
    assert_refused(tmp_path, "tp_size: got 5; expected 1 to 4", tp_size=5)
    assert_refused(tmp_path, "ep_size: got 5; expected 1 to 4", ep_size=5)
    assert_refused(tmp_path, "ep_rank: got 2; expected 0 to 1", ep_rank=2, ep_size=2)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("part-1.safetensors", lambda data: data[:-100], "part-1.safetensors is truncated"),
        ("part-1.safetensors", lambda data: b"", "part-1.safetensors is truncated"),
        ("part-1.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("part-1.safetensors", None, "part-1.safetensors is missing"),
        ("config.json", None, "no config.json"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "expected a JSON object"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        (INDEX, lambda data: data.replace(b"part-1", b"part-0"), "cannot read .*experts.* from part-0"),
    ],
)
def test_damaged_files(tmp_path, file, damage, message):
    path = writers.unquantized().save(tmp_path, files=2) / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert_refused(tmp_path, message)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_loads(tmp_path, encoding):
    written = writers.unquantized(experts=1)
    (written.save(tmp_path) / "config.json").write_text(json.dumps({"hidden_act": "gelu"}), encoding)
    assert Experts.from_checkpoint(tmp_path, 0).activation.name == "gelu"


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_is_not_followed_out_of_its_folder(tmp_path, absolute):
    written = writers.unquantized(experts=1)
    elsewhere = written.save(tmp_path / "other") / "model.safetensors"
    folder = written.save(tmp_path / "model")
    target = str(elsewhere) if absolute else "../other/model.safetensors"
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(written.tensors, target)}))
    assert_refused(folder, "in the same folder")


def test_pickles_are_not_opened(tmp_path):
    written = writers.unquantized(experts=1)
    (written.save(tmp_path) / "model.safetensors").unlink()
    torch.save(written.tensors, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "no safetensors files")


def test_a_source_that_is_not_a_folder(tmp_path):
    assert_refused(tmp_path / "absent", "is not a folder")
    assert_refused("", "is not a folder")
    with pytest.raises(TypeError, match="source: got NoneType"):
        Experts.from_checkpoint(None, 0)
    assert_refused(tmp_path, "revision: got 'main' with the folder", revision="main")


DAMAGE = {
    "NaN": lambda scale: torch.full_like(scale, torch.nan),
    "negative": lambda scale: (-scale.float()).to(scale.dtype),
    "integer": lambda scale: torch.ones_like(scale, dtype=torch.int32),
    "empty": lambda scale: scale.new_empty(0),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("preset", "suffix"),
    [
        *(("FP8", suffix) for suffix in ("weight_scale", "input_scale")),
        *(("NVFP4", suffix) for suffix in ("weight_scale", "weight_global_scale", "weight_scale_2")),
        ("FP8_DYNAMIC", "weight_scale"),
    ],
)
def test_impossible_scales(tmp_path, preset, suffix, damage):
    written = writers.compressed_tensors(preset, experts=2, hidden=32, intermediate=32)
    if suffix == "weight_scale_2":
        written.tensors = {
            name.replace("global_scale", "scale_2"): each
            for name, each in written.tensors.items()
            if "input" not in name
        }
    name = f"{MODULE}.1.up_proj.{suffix}"
    written.tensors[name] = DAMAGE[damage](written.tensors[name])
    assert_refused(written.save(tmp_path), r"experts\.1\.up_proj")


@pytest.mark.parametrize(("preset", "suffix"), [("FP8", "weight_scale"), ("NVFP4", "weight_global_scale")])
def test_a_scale_of_zero_for_a_whole_matrix(tmp_path, preset, suffix):
    written = writers.compressed_tensors(preset, experts=2, hidden=32, intermediate=32)
    written.tensors[f"{MODULE}.1.up_proj.{suffix}"].zero_()
    assert_refused(written.save(tmp_path), "zero")
    if preset == "FP8":  # a pruned expert
        written.tensors[f"{MODULE}.1.up_proj.weight"].zero_()
        assert not Experts.from_checkpoint(written.save(tmp_path), 0).dequantize()[0][1, 32:].any()


def test_two_scales_for_one_matrix(tmp_path):
    written = writers.block_fp8()
    written.tensors |= {
        name[:-4]: 1 / each for name, each in written.tensors.items() if name.endswith("_inv")
    }
    assert_refused(written.save(tmp_path), "another tensor for the same thing")


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("weight_scale", lambda scale: scale[:1]),
        ("weight_zero_point", lambda words: words.T),
        ("weight_zero_point", lambda words: words[None]),
        ("weight_zero_point", lambda words: words[:0]),
    ],
)
def test_integers_whose_other_tensors_do_not_fit(tmp_path, suffix, damage):
    written = writers.compressed_tensors("W4A16_ASYM", experts=1)  # down_proj has one group to a row
    name = f"{MODULE}.0.down_proj.{suffix}"
    written.tensors[name] = damage(written.tensors[name])
    assert_refused(written.save(tmp_path), r"0\.down_proj has .* of shape")


def test_scales_for_another_group_size_than_the_configs(tmp_path):
    written = writers.compressed_tensors("W4A16", {"group_size": 64}, experts=1)
    written.config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 128
    assert_refused(
        written.save(tmp_path), r"scale, for groups of 128, of shape \[256, 2\]; expected \[256, 1\]"
    )


def test_a_square_stack_does_not_take_its_orientation_from_a_damaged_one(tmp_path):
    written = writers.unquantized()  # H = 2I
    written.tensors = {f"{MODULE}.gate_up_proj": written.w1.mT, f"{MODULE}.down_proj": written.w2}
    written.config["model_type"] = "llama4_text"
    assert_refused(written.save(tmp_path), "as this family stores them")
