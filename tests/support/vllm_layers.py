"""Builds real vLLM MoE layers on a CPU, without vLLM's compiled extensions."""

from support.stand_ins import vllm_cpu  # isort: skip  # noqa: F401

import contextlib
import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import (
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    get_current_vllm_config,
    set_current_vllm_config,
)
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model, reload
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import init_workspace_manager

import briskmoe
from briskmoe.integrations.vllm import _features
from support.checkpoint_writers import MODULE
from support.tiny_models import distance

TOP_K = 2
BF16_ROUNDING = 2**-7
make_layer = fused_moe.FusedMoEFactory
reloads_directly = pytest.mark.skipif(not hasattr(reload, "direct"), reason="this release lacks it")
RELOAD_MODES = ["layerwise", pytest.param("direct", marks=reloads_directly)]


def start(rank=0, size=1):
    """Joins vLLM to the process group, and lets it find the plug-in by its entry point."""
    os.environ |= {"BRISKMOE_VLLM": "1", "BRISKMOE_FORCE": "1"}  # nothing was measured on a CPU
    load_general_plugins()
    _features.TESTED_RELEASES.append(_features.RELEASE)  # these are its tests
    init_workspace_manager(torch.device("cpu"))
    with configured(size):
        init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
        initialize_model_parallel(size, 1)


@contextlib.contextmanager
def configured(size=1, device="cpu", **settings):
    parallel = ParallelConfig(tensor_parallel_size=size)
    config = VllmConfig(parallel_config=parallel, device_config=DeviceConfig(device), **settings)
    with set_current_vllm_config(config):
        yield config


# vLLM would import itself again in a new process, only to inspect the model's class.
@mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
def model_config(folder):
    return ModelConfig(
        str(folder), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=64, enforce_eager=True
    )


def route_with_padding(hidden_states, gating_output, topk, renormalize):
    """vLLM's own routers are compiled. Like them, this one gives padding rows (NaN here) the id -1."""
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights, ids.int().masked_fill(gating_output[:, :1].isnan(), -1)


def build_layer(folder, experts=4, hidden=256, intermediate=256, top_k=TOP_K, **options):
    """With the quantization of the current model, or else the one that the folder's config names."""
    quantization = get_current_vllm_config().quant_config
    settings = json.loads((folder / "config.json").read_text()).get("quantization_config")
    if settings and not quantization:
        quantization = get_quantization_config(settings["quant_method"]).from_config(settings)
    options = {"prefix": MODULE, "custom_routing_function": route_with_padding} | options
    layer = make_layer(
        experts,
        top_k,
        hidden,
        intermediate,
        params_dtype=torch.bfloat16,
        quant_config=quantization,
        **options,
    )
    reload.record_metadata_for_reloading(layer)
    return layer


def load_weights(layer, folder):
    tensors = load_file(folder / "model.safetensors")
    pairs = [(name.removeprefix(f"{MODULE}."), tensor) for name, tensor in tensors.items() if MODULE in name]
    pairs = [pair for pair in pairs if "g_idx" not in pair[0]]  # vLLM's models drop these
    assert list(layer.routed_experts.load_weights(pairs))


def process(layer):
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    config = get_current_vllm_config()
    process_weights_after_loading(layer, config.model_config or mock.Mock(), torch.device("cpu"))
    return layer


def load_layer(folder, *sizes, **options):
    layer = build_layer(folder, *sizes, **options)
    load_weights(layer, folder)
    return process(layer)


def experts_of(layer):
    return layer.routed_experts.quant_method.experts


def load_model():
    """Through vLLM's model class and its loader."""
    return get_model(vllm_config=get_current_vllm_config())


@contextlib.contextmanager
def reloading(module, mode):
    """Weights that are loaded within this are an update."""
    model_config, cpu = get_current_vllm_config().model_config, torch.device("cpu")
    with cpu:
        if mode == "direct":
            assert reload.direct.reloads_directly(module)
            reload.start_reload(module)
            yield
            reload.finish_reload(module, model_config, cpu)
        else:
            reload.initialize_layerwise_reload(module)
            yield
            reload.finalize_layerwise_reload(module, model_config)


def reload_model(model, folder, mode="layerwise"):
    with reloading(model, mode):
        model.load_weights(load_file(folder / "model.safetensors").items())


def moe_of(model):
    layer = model.model.layers[0].mlp.experts
    layer.gate = None  # the tests bring their own logits, and their own router
    layer._forward_entry = layer._select_forward()
    vars(layer).pop("_forward_impl", None)
    layer.router.select_experts = lambda hidden_states, router_logits, **unused: route_with_padding(
        hidden_states, router_logits, TOP_K, False
    )
    return layer


def batch(experts, hidden, seed=0):
    """Twelve tokens, then four rows of padding."""
    generator = torch.Generator().manual_seed(seed)
    x, logits = (torch.randn(16, width, generator=generator).bfloat16() for width in (hidden, experts))
    x[12:], logits[12:] = torch.nan, torch.nan
    return x, logits


@torch.inference_mode()
def run(layer, seed=0, **inputs):
    moe = layer.moe_config
    with set_forward_context(None, get_current_vllm_config()):
        return layer(*batch(moe.num_logical_experts, moe.hidden_dim_unpadded, seed), **inputs)


@torch.inference_mode()
def run_block(model, repeats=1):
    """A model's whole block, with its own gate, on copies of twelve rows. Gives its input too."""
    block = model.model.layers[0].mlp
    x = batch(1, block.experts.moe_config.hidden_dim)[0][:12].repeat(repeats, 1)
    with set_forward_context(None, get_current_vllm_config()):
        return x, block(x)


def block_in_float32(x, folder, experts):
    """With the gate in the checkpoint: Qwen3's, or GPT-OSS's with its bias."""
    tensors, mlp = load_file(folder / "model.safetensors"), "model.layers.0.mlp"
    weight = tensors.get(f"{mlp}.gate.weight", tensors.get(f"{mlp}.router.weight"))
    logits, ids = (x.float() @ weight.float().T + tensors.get(f"{mlp}.router.bias", 0)).topk(TOP_K)
    return briskmoe.fused_moe(x.float(), experts, logits.softmax(-1), ids)


def assert_matches(output, experts, seed=0, top_k=TOP_K, bound=BF16_ROUNDING):
    x, logits = batch(experts.num_experts, experts.hidden_size, seed)
    expected = briskmoe.fused_moe(x.float(), experts, *route_with_padding(x, logits, top_k, False))
    assert distance(output[:12], expected[:12]) < bound
    assert not output[12:].any()
