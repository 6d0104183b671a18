"""Which servers and layers briskmoe serves. Each check raises NotServed with its reason."""

import functools
from typing import Any

import torch
from sglang.srt.layers.moe.utils import (
    get_deepep_mode,
    get_moe_a2a_backend,
    get_moe_runner_backend,
    is_moe_runner_backend_explicit,
    is_sbo_enabled,
    is_tbo_enabled,
)
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel
from sglang.srt.utils import is_cpu, is_hip

from briskmoe.checks.arguments import HALVES
from briskmoe.integrations.engines import declining, rehearsal, speed
from briskmoe.integrations.engines.environment import architecture_of
from briskmoe.integrations.engines.scheme import check_sizes
from briskmoe.integrations.sglang import _rehearsal
from briskmoe.integrations.sglang._activation import activation_of, is_interleaved
from briskmoe.integrations.sglang._logging import warn_once
from briskmoe.integrations.sglang._method import BriskMoEMethod

# Other subclasses change what the experts compute.
_LAYER_CLASSES = ("FusedMoE", "DeepEPMoE")
# The others take over weights that are already laid out for SGLang's kernels, or quantize them again.
_LOAD_FORMATS = [
    "auto",
    "dummy",
    "fastsafetensors",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
]
# SGLang's own choices for a model that change nothing outside the experts.
_REPLACEABLE_RUNNERS = ("auto", "deep_gemm", "marlin", "triton")


def method_for(layer: Any, native: Any, model_type: str, precision: str | None) -> BriskMoEMethod:
    """In place of `native`, which SGLang has just chosen. The layer has no parameters yet."""
    arch = architecture_of(torch.get_default_device())
    _check_model(layer, model_type)
    _check_setup(layer.moe_runner_config)
    activation_of(layer.moe_runner_config)
    rehearsed, scheme = _rehearsal.on_meta(layer)
    interleaved = is_interleaved(layer)
    step = 1 if interleaved and scheme.format == "mxfp4" else None  # GPT-OSS's loader cuts between groups
    check_sizes(scheme, layer.hidden_size, layer.intermediate_size_per_partition, interleaved, step)
    stacks = rehearsal.stacks_of(rehearsed, scheme)
    doubt = speed.why_not_faster(arch, stacks, _rehearsal.kernel_of(layer)) or _doubt_about_setup()
    declining.check_doubt(doubt, warn_once)
    scheme = scheme.as_served(precision, get_model().load_format == "dummy", get_exec().moe.enable_eplb)
    # No release has run as a whole server with the plug-in, so each gets the self-check.
    check = functools.partial(_rehearsal.check_against_sglang, native=native, scheme=scheme)
    check(layer)
    return BriskMoEMethod(scheme, check)


def _check_model(layer: Any, model_type: str) -> None:
    """What some models do to a layer after it is built cannot be seen in it, so they are named here."""
    declining.check_model_type("sglang", model_type)
    quantization = layer.quant_config
    declining.check_obstacles(
        {
            f"the layer is a {type(layer).__name__}": type(layer).__name__ not in _LAYER_CLASSES,
            f"the model's dtype is {layer.params_dtype}": layer.params_dtype not in HALVES,
            "this rank holds none": not layer.num_local_experts,
            "the model sums the experts' sorted rows itself": layer.moe_runner_config.no_combine_rows,
            "--quantization is humming": quantization and quantization.get_name() == "humming",
        }
    )


def _doubt_about_setup() -> str | None:
    return declining.first_that_applies(
        {
            "the self-check cannot send rows through DeepEP": get_moe_a2a_backend().is_deepep(),
            "it has not been measured against SGLang's deterministic kernels": (
                get_exec().deterministic.enable_deterministic_inference
            ),
            "its kernels take the SMs that two-batch overlap reserves": is_tbo_enabled(),
        }
    )


def _check_setup(config: Any) -> None:
    settings, model = get_exec(), get_model()
    moe, offload, runner, a2a = (
        settings.moe,
        settings.offload,
        get_moe_runner_backend(),
        get_moe_a2a_backend(),
    )
    is_low_latency = a2a.is_deepep() and get_deepep_mode().enable_low_latency()
    load_format = getattr(model.load_format, "value", model.load_format)
    obstacles = {
        "SGLang has its own layouts on ROCm and in its CPU engine": is_hip() or is_cpu(),
        f"the MoE runner is {runner.value}; --moe-runner-backend triton lets briskmoe replace it": (
            runner.value not in _REPLACEABLE_RUNNERS
            or (is_moe_runner_backend_explicit(runner) and not runner.is_triton())
        ),
        f"the all-to-all backend is {a2a.value}": not (a2a.is_none() or a2a.is_deepep()),
        f"DeepEP sends {moe.deepep_dispatcher_output_dtype}": (
            a2a.is_deepep() and moe.deepep_dispatcher_output_dtype not in ("auto", "bf16", "fp8")
        ),
        "LoRA is on": get_lora().enable_lora or get_lora().lora_paths,
        "single-batch overlap is on": is_sbo_enabled(),
        "elastic expert parallelism is on": moe.elastic_ep_backend is not None,
        "weights are offloaded, paged or gathered from other ranks": (
            offload.cpu_offload_gb > 0
            or offload.offload_group_size > 0
            or moe.enable_paged_experts
            or moe.kt_weight_path is not None
            or get_parallel().dwdp_size > 1
        ),
        f"--load-format is {load_format}": load_format not in _LOAD_FORMATS,
        "the weight cache is on": model.weight_cache_mode != "off",
        "the bits must be a trainer's": settings.deterministic.rl_on_policy_target is not None,
        "deterministic inference meets DeepEP's low-latency mode": (
            settings.deterministic.enable_deterministic_inference and is_low_latency
        ),
        "the routing weights multiply the input, which DeepEP's low-latency mode cannot do": (
            config.apply_router_weight_on_input and is_low_latency
        ),
    }
    declining.check_obstacles(obstacles)
