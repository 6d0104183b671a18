"""Each quantization method's checkpoints are loaded by vLLM, packed unchanged, and saved as they were."""

from unittest.mock import Mock

import pytest
import torch
from vllm.config import LoadConfig
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.model_loader import ShardedStateLoader

from briskmoe import Activation, Experts
from briskmoe.integrations.vllm import _kernel
from support import checkpoint_writers as writers
from support import engine_checkpoints as checkpoints
from support import vllm_layers as vllm
from support.checkpoint_writers import MAKERS
from support.tiny_models import tiny_model

SIZES = {"experts": 4, "hidden": 256, "intermediate": 384}
# The plug-in does not serve the first two. The others are tested with compressed-tensors' own files.
OMITTED = (
    "w4afp8",
    "compressed_w4afp8",
    "compressed_zero_points",
    "compressed_int8_zero_points",
    "compressed_nvfp4",
)


def assert_served(folder, expected):
    """Also that the packed weights are the layer's parameters, and that its state is what was loaded."""
    layer = vllm.build_layer(folder, expected.num_experts, expected.hidden_size, expected.intermediate_size)
    vllm.load_weights(layer, folder)
    as_loaded = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    experts = vllm.experts_of(vllm.process(layer))
    assert experts.format == expected.format
    assert all(map(torch.equal, experts.dequantize(), expected.dequantize()))
    vllm.assert_matches(vllm.run(layer), expected)

    held = {parameter.data_ptr(): parameter.nbytes for parameter in layer.parameters()}
    assert all(
        held.get(tensor.data_ptr()) == tensor.nbytes for tensor in experts._operands if tensor is not None
    )
    assert sum(held.values()) < 1.03 * experts.nbytes

    saved = layer.state_dict()
    assert saved.keys() == as_loaded.keys()
    for name in (name for name in saved if "g_idx" not in name):
        assert (saved[name].shape, saved[name].dtype) == (as_loaded[name].shape, as_loaded[name].dtype)
        assert torch.equal(*(state[name].contiguous().view(torch.uint8) for state in (saved, as_loaded))), (
            name
        )
    return layer


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        *((name, None) for name in checkpoints.CONVENTIONS if name not in OMITTED),
        ("awq", "moe_wna16"),
        ("gptq", "moe_wna16"),
        ("gptq_int8", "moe_wna16"),
    ],
)
def test_each_convention(name, quantization, tmp_path, monkeypatch):
    monkeypatch.setattr(AutoAWQConfig, "get_min_capability", lambda: -1)  # that of a CPU
    expected = checkpoints.save(name, tmp_path, intermediate=384)
    model = vllm.model_config(tmp_path)
    model.quantization = quantization or model.quantization  # its constructor allows that only on GPUs
    with vllm.configured(model_config=model):
        layer = assert_served(tmp_path, expected)
    state = vllm.experts_of(layer).state_dict()
    static = {name: state[name].item() for name in checkpoints.STATIC if name in state}
    assert static == (checkpoints.STATIC if checkpoints.CONVENTIONS[name].is_static else {})


@pytest.mark.parametrize(
    ("preset", "weights"),
    [
        *((preset, None) for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4", "NVFP4")),
        ("W4A16", None),
        ("W4A16_ASYM", None),
        *((preset, {"strategy": "channel", "group_size": None}) for preset in ("W4A16", "W8A16")),
        ("W8A8", None),
    ],
)
def test_files_from_compressed_tensors(preset, weights, tmp_path):
    with torch.compiler.set_stance("force_eager"):  # older releases take a minute to compile their rounding
        written = writers.compressed_tensors(preset, weights, **SIZES)
    for name in [name for name in written.tensors if name.endswith("up_proj.input_scale")]:
        written.tensors[name] = written.tensors[name.replace("up_proj", "gate_proj")]  # as vLLM demands
    if preset.startswith(("W4A16", "W8A16")):  # vLLM holds these scales in the model's dtype
        written.tensors |= {
            name: scale.bfloat16() for name, scale in written.tensors.items() if "scale" in name
        }
    with vllm.configured():
        assert_served(written.save(tmp_path), Experts.from_checkpoint(tmp_path, 0))


@pytest.mark.parametrize(
    "name", ["quark_fp8_channel", "quark_mxfp4", "modelopt_nvfp4", "transformers_fp8_block"]
)
def test_files_from_other_quantizers(name, test_data):
    folder = (MAKERS if name == "quark_fp8_channel" else test_data / "checkpoints") / name
    with vllm.configured(model_config=vllm.model_config(folder)):
        assert_served(folder, Experts.from_checkpoint(folder, 0))


def test_a_sharded_state_of_gpt_oss_loads_again(tmp_path):
    folder = writers.save_gpt_oss_model(tiny_model("gpt_oss", torch.bfloat16), tmp_path)
    with vllm.configured(model_config=vllm.model_config(folder)):
        ShardedStateLoader.save_model(vllm.load_model(), str(folder))
    with vllm.configured(
        model_config=vllm.model_config(folder), load_config=LoadConfig(load_format="sharded_state")
    ):
        vllm.assert_matches(vllm.run(vllm.moe_of(vllm.load_model())), Experts.from_checkpoint(folder, 0))


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({"swiglu_limit": 1.0}, {"activation": Activation("silu", 1.0)}),
        ({"activation": "gelu_tanh"}, {"activation": "gelu_tanh"}),
        ({"activation": "swiglustep", "swiglu_limit": 0.5}, {"activation": Activation("swiglustep", 0.5)}),
        ({"apply_router_weight_on_input": True}, {"weight_on_input": True}),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 2.0,
                "swiglu_alpha": 1.5,
                "swiglu_beta": 1.0,
            },
            {"activation": Activation("swiglu", 2.0, 1.5)},
        ),
        (
            {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
            {"activation": Activation("situv2", beta=2.0, linear_beta=3.0)},
        ),
    ],
)
def test_the_layers_options_reach_the_kernels(options, model, tmp_path):
    plain = checkpoints.save("compressed_channel", tmp_path).state_dict()
    with vllm.configured():
        output = vllm.run(vllm.load_layer(tmp_path, **options))
    vllm.assert_matches(output, Experts.from_quantized(**plain, format="fp8_channel", **model))


def test_a_layer_warms_up_once_for_the_longest_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(_kernel, "warm_up", Mock(wraps=_kernel.warm_up))
    checkpoints.save("fp8_block", tmp_path)
    with vllm.configured() as config:
        vllm.process(vllm.load_layer(tmp_path))
    _kernel.warm_up.assert_called_once()
    assert _kernel.warm_up.call_args.kwargs["max_tokens"] == config.scheduler_config.max_num_batched_tokens
