"""Everything that differs between the supported releases of vLLM. Importing this refuses any other."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import vllm

SUPPORTED = ("0.26", "0.35")
RELEASE = ".".join(vllm.__version__.split(".")[:2])
if RELEASE not in SUPPORTED:
    raise RuntimeError(
        f"briskmoe supports vLLM {' and '.join(SUPPORTED)}, not {vllm.__version__}; "
        "install one of those, or unset BRISKMOE_VLLM"
    )
_OLD = RELEASE == "0.26"


def without_kernel_choice(make_method: Callable[[], Any]) -> Any:
    """vLLM's method, which needs no kernel of its own for this GPU. 0.26 always asks for one."""
    if _OLD:
        return make_method()
    from vllm.model_executor.layers.quantization.online import requantization

    try:
        with requantization.skip_checkpoint_backend_selection():
            return make_method()
    except AssertionError:  # the method for INT4 by channel insists that Marlin was chosen
        return make_method()


def block_shape(fp8_method: Any) -> list[int]:
    """0.35 refines the blocks that a tensor-parallel shard cuts."""
    return fp8_method.weight_block_size if _OLD else fp8_method.moe_block_shape


def has_own_decode(config: Any) -> bool:
    return not _OLD and config.kernel_config.monokernel


def is_gpt_oss(layer: Any) -> bool:
    if _OLD:
        return layer.quant_config.get_name() == "gpt_oss_mxfp4"
    return type(layer).__name__ == "GptOssRoutedExperts"


def has_bias(layer: Any) -> bool:
    """In 0.35, a GPTQ checkpoint can bring biases that the model does not declare."""
    has_any = layer.moe_config.has_bias or (not _OLD and layer._loaded_expert_biases)
    return bool(has_any) and getattr(layer, "w13_bias", None) is not None


def padded_rows_format() -> Any:
    """Rows with their ids, where an unused row has the ids -1."""
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat

    return FusedMoEActivationFormat.Standard if _OLD else FusedMoEActivationFormat.PaddedStandard


def dispatches_by_expert(moe: Any) -> bool:
    return (moe.moe_parallel_config if _OLD else moe).use_batched_activation_format


def fill_before_reloading(parameter: Any, blank: int) -> None:
    """For the sake of its padding. 0.35 zeroes that, but 0.26 reloads into memory that may hold anything."""
    if not _OLD or not hasattr(parameter, "weight_loader"):
        return
    load = parameter.weight_loader

    @functools.wraps(load)
    def fill_and_load(param: Any, *arguments: Any, **options: Any) -> Any:
        if not param.is_meta and not hasattr(param, "_was_filled"):
            param.data.fill_(blank)
            param._was_filled = True
        return load(param, *arguments, **options)

    parameter.weight_loader = fill_and_load


def routes_by_hash(moe: Any, config: Any) -> bool:
    """0.26 tells only the router, so there this holds for every layer of a model that has such a router."""
    if _OLD:
        return bool(config.model_config and getattr(config.model_config.hf_config, "num_hash_layers", 0))
    return moe.has_hash_routing


def router_skips_padding(router: Any, tokens: int) -> bool:
    """Whether vLLM's router would give the rows that pad this batch the id -1."""
    if _OLD:
        return False
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    return router.masks_padding and get_moe_padding_mask(tokens) is not None


@contextlib.contextmanager
def running_beside(shared_experts: Any, x: Any) -> Iterator[None]:
    """Runs vLLM's shared experts around the routed ones as its runner does: on a second stream, or first."""
    from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

    if _OLD:
        shared_experts.maybe_sync_shared_experts_stream(x)
    is_running = not _OLD and shared_experts.maybe_forward_async(x)
    shared_experts(x, SharedExpertsOrder.NO_OVERLAP)  # does nothing unless that is the order that it wants
    yield
    if _OLD:
        shared_experts(x, SharedExpertsOrder.MULTI_STREAM_OVERLAPPED)
    elif is_running:
        shared_experts.wait()
