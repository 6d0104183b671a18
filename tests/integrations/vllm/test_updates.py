"""Reloading, sleeping, checksums and load balancing, which all work through the layer's parameters."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import LoadConfig, WeightTransferConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

import briskmoe
from support import engine_checkpoints as checkpoints
from support import vllm_layers as vllm
from support.tiny_models import distance

NAMES = (
    "bf16",
    "fp8_static",
    "fp8_block",
    "compressed_channel",
    "modelopt_mxfp8",
    "modelopt_nvfp4",
    "awq",
    "gptq",
    "compressed_mxfp4",
    "gptq_channel",
    "compressed_w8a8",
    "gptq_int8",
)
pytestmark = pytest.mark.usefixtures("hoppers_layout")


def configured(folder, mode="layerwise", **settings):
    transfer = WeightTransferConfig() if mode == "direct" else None
    return vllm.configured(
        model_config=vllm.model_config(folder), weight_transfer_config=transfer, **settings
    )


def update(layer, folder, mode):
    with vllm.reloading(layer, mode):
        vllm.load_weights(layer, folder)


def what_graphs_hold(layer):
    experts = vllm.experts_of(layer)
    addresses = {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}
    return (
        addresses,
        [tensor.data_ptr() for tensor in experts._operands if tensor is not None],
        experts._description,
    )


@pytest.mark.parametrize("mode", vllm.RELOAD_MODES)
@pytest.mark.parametrize("name", NAMES)
def test_weights_arrive_after_a_dummy_start_and_again_after_sleep(name, mode, tmp_path):
    sizes = {"intermediate": 256 if name == "fp8_block" else 192}  # Hopper's layout pads 192
    checkpoints.save(name, tmp_path, **sizes)
    with configured(tmp_path, mode, load_config=LoadConfig(load_format="dummy")) as config:
        layer = vllm.build_layer(tmp_path, **sizes)
        DummyModelLoader(config.load_config).load_weights(layer, config.model_config)
        held = what_graphs_hold(vllm.process(layer))
        for seed in (1, 2):
            expected = checkpoints.save(name, tmp_path, seed, **sizes)
            update(layer, tmp_path, mode)
            vllm.assert_matches(vllm.run(layer), expected)
            assert what_graphs_hold(layer) == held
            for parameter in layer.parameters():  # level-2 sleep discards them
                parameter.data.untyped_storage().fill_(255)
    experts = vllm.experts_of(layer)
    if name == "fp8_block":
        assert experts.precision == "a8" and all(stack.folds_to_fp8 for stack in experts._layer.spec.stacks)
    if name == "modelopt_mxfp8":
        assert experts.precision == "a16"


@pytest.mark.parametrize("name", NAMES)
def test_a_whole_model_loads_and_reloads(name, tmp_path):
    expected = checkpoints.save(name, tmp_path)
    with configured(tmp_path):
        model = vllm.load_model()
        x, output = vllm.run_block(model)
        assert distance(output, vllm.block_in_float32(x, tmp_path, expected)) < vllm.BF16_ROUNDING
        assert model.model.layers[0].mlp.experts._forward_impl.gate is not None
        vllm.assert_matches(vllm.run(vllm.moe_of(model)), expected)
        expected = checkpoints.save(name, tmp_path, seed=1)
        vllm.reload_model(model, tmp_path)
        vllm.assert_matches(vllm.run(vllm.moe_of(model)), expected)


@pytest.mark.parametrize("mode", vllm.RELOAD_MODES)
def test_padding_stays_blank(mode, tmp_path, monkeypatch):
    expected = checkpoints.save("bf16", tmp_path, intermediate=64)
    narrowed = {
        name: (tensor[:, :40] if "down_proj" in name else tensor[:40]).contiguous()
        if "experts" in name
        else tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(narrowed, tmp_path / "model.safetensors")
    w1, w2 = expected.dequantize()
    w2[..., 40:] = 0
    # New memory may hold anything; this makes it NaN.
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)
    try:
        with configured(tmp_path, mode):
            layer = vllm.load_layer(tmp_path, intermediate=40)
            vllm.assert_matches(vllm.run(layer), briskmoe.Experts.from_float(w1, w2))
            update(layer, tmp_path, mode)
            vllm.assert_matches(vllm.run(layer), briskmoe.Experts.from_float(w1, w2))
    finally:
        torch.use_deterministic_algorithms(False)


def test_scales_that_the_captured_kernels_cannot_take_are_refused(tmp_path):
    checkpoints.save("fp8_block", tmp_path)
    with configured(tmp_path):
        layer = vllm.load_layer(tmp_path)
        tensors = load_file(tmp_path / "model.safetensors")
        tensors["model.layers.0.mlp.experts.1.up_proj.weight_scale_inv"][0, 0] = 1e-20
        save_file(tensors, tmp_path / "model.safetensors")
        with pytest.raises(RuntimeError, match=r"span too wide a range .* BRISKMOE_VLLM=a16"):
            update(layer, tmp_path, "layerwise")


def test_loading_into_packed_weights_is_refused(tmp_path):
    expected = checkpoints.save("bf16", tmp_path)
    with configured(tmp_path):
        layer = vllm.load_layer(tmp_path)
        with pytest.raises(RuntimeError, match="load_weights cannot write into them"):
            vllm.load_weights(layer, tmp_path)
        vllm.assert_matches(vllm.run(layer), expected)


@vllm.reloads_directly
def test_checksums_follow_the_weights(tmp_path):
    from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests

    digests = []
    checkpoints.save("fp8_block", tmp_path)
    with configured(tmp_path, "direct"):
        layer = vllm.load_layer(tmp_path)
        for seed in (0, 1, 0):
            checkpoints.save("fp8_block", tmp_path, seed)
            update(layer, tmp_path, "direct")
            digests.append(compute_tensor_digests(layer))
    assert digests[0] == digests[2]
    assert all(digest != digests[1][name] for name, digest in digests[0].items() if "weight" in name)


@pytest.mark.parametrize("name", NAMES)
def test_load_balancing_moves_whole_experts(name, tmp_path):
    expected, order = checkpoints.save(name, tmp_path), torch.tensor([2, 0, 3, 1])
    with configured(tmp_path) as config:
        config.parallel_config.enable_eplb = True  # its constructor allows that only on GPUs
        layer = vllm.load_layer(tmp_path, enable_eplb=True).routed_experts
    for rows in layer.get_expert_weights():
        rows.data.view(torch.uint8)[order] = rows.view(torch.uint8).clone()
    x, logits = vllm.batch(4, 256)
    weights, ids = vllm.route_with_padding(x, logits, vllm.TOP_K, False)
    vllm.assert_matches(layer.forward_modular(x, weights, order[ids].where(ids >= 0, -1).int()), expected)
    assert "input_scale" not in layer.quant_method.experts.state_dict()
