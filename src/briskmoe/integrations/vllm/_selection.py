"""Decides, layer by layer, whether briskmoe or vLLM's own method serves the experts."""

import dataclasses
import enum
import functools
import inspect
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts, UnquantizedFusedMoEMethod

from briskmoe.activation import Activation
from briskmoe.checks.arguments import HALVES, WIDTH_STEP
from briskmoe.integrations.engines import declining, rehearsal, speed
from briskmoe.integrations.engines.declining import NotServed
from briskmoe.integrations.engines.environment import architecture_of
from briskmoe.integrations.engines.scheme import Scheme, check_sizes
from briskmoe.integrations.vllm import _features, _kernel, _rehearsal
from briskmoe.integrations.vllm._logging import logger
from briskmoe.integrations.vllm._method import Serving, method_for
from briskmoe.specs.target import reserve_sms

# Other subclasses change what the experts compute.
_LAYER_CLASSES = ("RoutedExperts", "GptOssRoutedExperts")
# These take over another engine's weights, already laid out for its kernels.
_PROCESSED_LOAD_FORMATS = ("ipc_cache", "modelexpress", "tensorizer")
# These leave the communication, or the moving of weights, to experts that are made for them.
_COUPLED_ALL2ALL_BACKENDS = ("moonep", "passthrough")
_TESTED_ALL2ALL_BACKENDS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")
# On B200 and B300, vLLM gives these models decode kernels of their own without being asked.
_OWN_DECODE_ON_SM_10X = ("flint", "glm5_next", "kimi_linear", "minimax_m3")
# Where vLLM's name for a kernel is not the one in beaten.csv.
_KERNEL_NAMES = {"Mxfp4MoeBackend.TRITON": "triton_kernels", "Fp8MoeBackend.VLLM_CUTLASS": "cutlass"}


def install(precision: str | None) -> None:
    """Wraps the base class's choice, because `register_oot` misses subclasses such as GPT-OSS's."""
    vllm_choice = inspect.unwrap(RoutedExperts._get_quant_method)

    @functools.wraps(vllm_choice)
    def choose(layer: RoutedExperts, *arguments: Any, **options: Any) -> Any:
        native = vllm_choice(layer, *arguments, **options)
        try:
            serving = _serving_for(layer, native, precision)
            method = method_for(native, serving)
        except Exception as error:  # whatever a release has changed, vLLM's own method still works
            logger.info_once("briskmoe leaves experts to vLLM: %s", declining.reason_of(error))
            return native
        logger.info_once("briskmoe serves %s experts", serving.scheme.format)
        return method

    RoutedExperts._get_quant_method = choose


def _serving_for(layer: RoutedExperts, native: Any, precision: str | None) -> Serving:
    moe, config = layer.moe_config, get_current_vllm_config()
    arch = architecture_of(torch.device(moe.device))
    _check_model(layer, native, config, arch)
    _check_setup(moe, config)
    activation = _activation_of(moe)
    rehearsed, scheme = _rehearsal.on_meta(layer, native)
    _check_layer(layer, native, scheme)
    stacks = rehearsal.stacks_of(rehearsed, scheme)
    doubt = speed.why_not_faster(arch, stacks, _kernel_of(native)) or _doubt_about_setup(moe)
    declining.check_doubt(doubt, logger.warning_once)

    if config.parallel_config.use_ubatching:
        reserve_sms(_features.communication_sms(config))
    is_dummy = config.load_config.load_format == "dummy"
    will_change = is_dummy or config.weight_transfer_config is not None
    scheme = scheme.as_served(precision, will_change, config.parallel_config.enable_eplb)
    serving = Serving(scheme, activation, is_dummy)
    if _features.is_tested() and arch in (None, "sm_90"):  # no other GPU has run the kernels
        return serving
    check = functools.partial(_rehearsal.check_against_vllm, native=native, serving=serving, config=config)
    check(layer)
    return dataclasses.replace(serving, self_check=check)


def _kernel_of(native: Any) -> str:
    """Each method keeps an enum of its own for the backend that vLLM chose."""
    for name, value in vars(native).items():
        if name.endswith("backend") and isinstance(value, enum.Enum):
            return _KERNEL_NAMES.get(f"{type(value).__name__}.{value.name}", value.name.lower())
    return type(native).__name__


def _check_model(layer: RoutedExperts, native: Any, config: Any, arch: str | None) -> None:
    """What some models do to a layer after it is built cannot be seen in it, so they are named here."""
    model_type = config.model_config.hf_text_config.model_type if config.model_config else ""
    declining.check_model_type("vllm", model_type)
    quantization, method = layer.quant_config, type(native)
    declining.check_obstacles(
        {
            f"the layer is a {type(layer).__name__}": type(layer).__name__ not in _LAYER_CLASSES,
            f"their config is a {type(layer.moe_config).__name__}": (
                type(layer.moe_config) is not FusedMoEConfig
            ),
            f"the model brings its own method, {method.__name__}": (
                not method.__module__.startswith("vllm.model_executor.layers.")
            ),
            "online quantization is on": (
                getattr(quantization, "online_quantization_config", None) is not None
                or getattr(native, "uses_meta_device", False)
            ),
            "--quantization is humming": quantization and quantization.get_name() == "humming",
            "the model's own decode kernels read their weights": (
                getattr(config.kernel_config, "monokernel", False)
                or (model_type.startswith(_OWN_DECODE_ON_SM_10X) and arch in ("sm_100", "sm_103"))
            ),
        }
    )


def _check_setup(moe: Any, config: Any) -> None:
    backend, offload = moe.moe_parallel_config.all2all_backend, config.offload_config
    load_format = config.load_config.load_format
    declining.check_obstacles(
        {
            f"--moe-backend is {moe.moe_backend}": moe.moe_backend != "auto",
            "LoRA is on": moe.is_lora_enabled,
            "elastic expert parallelism is on": config.parallel_config.enable_elastic_ep,
            "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            f"the all-to-all backend is {backend}": backend in _COUPLED_ALL2ALL_BACKENDS,
            f"the model's dtype is {moe.in_dtype}": moe.in_dtype not in HALVES,
            f"--load-format is {load_format}": load_format in _PROCESSED_LOAD_FORMATS,
            # There vLLM's runner gathers the rows, but not the token ids that they are routed by.
            "hash routing is on with context parallelism, and expert parallelism is off": (
                moe.pcp_size > 1 and not moe.use_ep and moe.has_hash_routing
            ),
            f"batch invariance is on with {backend}": (
                envs.VLLM_BATCH_INVARIANT and _features.dispatches_by_expert(moe)
            ),
        }
    )


def _doubt_about_setup(moe: Any) -> str | None:
    parallel = moe.moe_parallel_config
    return declining.first_that_applies(
        {
            f"it has not been tested with the all-to-all backend {parallel.all2all_backend}": (
                parallel.use_all2all_kernels and parallel.all2all_backend not in _TESTED_ALL2ALL_BACKENDS
            ),
            f"the self-check cannot send rows between ranks, and vLLM {_features.RELEASE} is untested": (
                _kernel.is_dispatched(moe) and not _features.is_tested()
            ),
            "it has not been measured against vLLM's batch-invariant kernels": envs.VLLM_BATCH_INVARIANT,
        }
    )


def _activation_of(moe: Any) -> Activation:
    name, alpha, beta = moe.activation.value, moe.swiglu_alpha, moe.swiglu_beta
    limit = moe.swiglu_limit or None
    if name in ("silu", "swiglustep") and alpha in (None, 1) and not beta:
        return Activation(name, limit)
    if name == "swigluoai" and beta in (None, 1):
        return Activation("swiglu", limit, alpha or Activation.alpha)
    if name == "swigluoai_uninterleave" and limit and alpha and beta == 1:
        return Activation("swiglu", limit, alpha)
    if name == "situ" and moe.activation_situ_beta and (moe.activation_situ_linear_beta or 0) > 0:
        return Activation(
            "situv2", beta=moe.activation_situ_beta, linear_beta=moe.activation_situ_linear_beta
        )
    if name.removesuffix("_no_mul") in ("silu", "gelu", "gelu_tanh", "relu2") and limit is alpha is None:
        return Activation(name.removesuffix("_no_mul"))
    raise NotServed(f"their activation is {name} with alpha {alpha}, beta {beta} and limit {limit}")


def _check_layer(layer: RoutedExperts, native: Any, scheme: Scheme) -> None:
    moe = layer.moe_config
    if moe.activation.value == "swigluoai":
        # GPT-OSS's loader pads only MXFP4, and then cuts its shards between groups.
        is_padded = scheme.format == "mxfp4" and _features.is_gpt_oss(layer)
        shard = moe.intermediate_size if is_padded else moe.intermediate_size_per_partition
        check_sizes(scheme, moe.hidden_dim, shard, interleaved=True, step=WIDTH_STEP)
    else:
        check_sizes(scheme, moe.hidden_dim, moe.intermediate_size_per_partition, interleaved=False)
    declining.check_obstacles(
        {
            f"their method is {type(native).__name__}": (
                scheme.format == "unquantized" and not isinstance(native, UnquantizedFusedMoEMethod)
            ),
            # On every rank, because all must dispatch rows alike.
            "some ranks hold none": moe.num_experts < moe.ep_size,
            "MoRI EPv2 cannot send rows in FP8": (
                scheme.format == "fp8_block" and getattr(moe, "use_mori_epv2_kernels", False)
            ),
        }
    )
