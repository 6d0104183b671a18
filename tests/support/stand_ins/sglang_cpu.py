"""SGLang without a server: its configuration, process groups, layers and loaders. It needs no GPU."""

import contextlib
import json
import os
from unittest import mock

import torch
from safetensors.torch import load_file

from support.ranks import LOOPBACK

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def start(folder):
    """Loads the plug-ins as a scheduler does, and makes this process a world of one rank."""
    os.environ |= {"BRISKMOE_SGLANG": "1", "BRISKMOE_FORCE": "1"}  # nothing was measured on a CPU
    os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": LOOPBACK}
    if not torch.version.cuda:  # SGLang imports torchvision, whose library then cannot load and define these
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.layers import quantization, rotary_embedding
    from sglang.srt.layers.moe.token_dispatcher import standard
    from sglang.srt.layers.quantization import marlin_utils, modelopt_quant, moe_wna16
    from sglang.srt.layers.quantization.awq import awq
    from sglang.srt.model_loader import loader
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    # Attention is never run here, and its rotary embedding wants a kernel as soon as it is built.
    for module in (rotary_embedding, rotary_embedding.factory):
        module.get_rope = module.get_rope_wrapper = mock.MagicMock()
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config  # listed only where there is a GPU
    marlin_utils.get_device_capability = moe_wna16.get_device_capability = lambda: (9, 0)
    modelopt_quant.is_cuda, modelopt_quant._worker_device_capability = lambda: True, lambda: (9, 0)
    awq.verify_marlin_supported = mock.Mock()  # its table of types comes with the kernels
    loader.get_device_capability = lambda: (None, None)  # as on a CPU; it refuses MXFP8 before sm_100
    standard.get_device = lambda: DEVICE
    load_plugins()
    from briskmoe.integrations.sglang import _routing

    _routing.TESTED_RELEASES.append(_routing.RELEASE)  # these are its tests
    publish(ServerArgs(model_path="dummy", device=DEVICE), role="test", ranks=SpawnRanks(world_rank=0))
    init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
    initialize_model_parallel(backend="gloo")


def load_model(folder, load_format="auto"):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import get_model

    settings = dict(load_config=LoadConfig(load_format), device_config=DeviceConfig(DEVICE))
    return get_model(model_config=ModelConfig(str(folder)), **settings)


def layer_of(model):
    return model.model.layers[0].mlp.experts


def quant_config_of(folder, method=None):
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    settings = json.loads((folder / "config.json").read_text()).get("quantization_config")
    if settings and settings.get("quant_algo") == "NVFP4":
        method = "modelopt_fp4"
    return settings and QUANTIZATION_METHODS[method or settings["quant_method"]].from_config(settings)


def build_layer(quant_config=None, hidden=256, intermediate=256, **options):
    """The class that SGLang's models would choose, with four experts and top-2."""
    from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class

    sizes = dict(num_experts=4, top_k=2, hidden_size=hidden, intermediate_size=intermediate, layer_id=0)
    options = {"params_dtype": torch.bfloat16, "prefix": "model.layers.0.mlp.experts"} | options
    return get_moe_impl_class(quant_config)(**sizes, quant_config=quant_config, **options)


def load_layer(layer, folder):
    """As a model's `load_weights` does, and then its loader."""
    parameters = dict(layer.named_parameters())
    mapping = layer.make_expert_params_mapping("gate_proj", "down_proj", "up_proj", 4)
    for name, tensor in load_file(folder / "model.safetensors").items():
        for target, source, expert, shard in mapping:
            if source in name:
                held = name.replace(source, target).rpartition(".")[2]
                held = held if held in parameters else held.removesuffix("_packed")  # as Kimi-K3 renames it
                parameters[held].weight_loader(parameters[held], tensor, held, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def batch(tokens=9, hidden=256):
    generator = torch.Generator().manual_seed(tokens)
    weights, ids = torch.randn(tokens, 4, generator=generator).softmax(1).topk(2)
    return torch.randn(tokens, hidden, generator=generator).bfloat16(), weights, ids.int()


def forward(layer, x, weights, ids):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    return layer(x, StandardTopKOutput(weights, ids, None))


@contextlib.contextmanager
def as_rank(rank, tp=1, ep=1):
    """The layer's share. Its result is not reduced, so no other process is needed."""
    from sglang.srt.runtime_context import get_parallel

    split = dict(moe_tp_size=tp, moe_tp_rank=rank % tp, moe_ep_size=ep, moe_ep_rank=rank // tp)
    attention = dict(attn_tp_size=tp * ep, attn_tp_rank=rank)
    groups = dict.fromkeys(("attn_tp_group", "moe_tp_group", "moe_ep_group", "tp_group"))
    with get_parallel().override(tp_size=tp * ep, tp_rank=rank, **split, **attention, **groups):
        yield


def updater_of(model, folder):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

    hooks = dict.fromkeys(("update_model_fields", "recapture_cuda_graph", "get_model_runner"), mock.Mock())
    config = ModelConfig(str(folder))
    return WeightUpdater(
        tp_rank=0,
        device=DEVICE,
        gpu_id=0,
        model_config=config,
        custom_weight_loaders={},
        get_model=lambda: model,
        **hooks,
    )
