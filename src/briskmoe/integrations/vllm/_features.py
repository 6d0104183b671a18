"""What some releases of vLLM have and others lack. Each is found by looking for it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import vllm
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat

RELEASE = ".".join(vllm.__version__.split(".")[:2])
# On any other, each kind of layer must pass the self-check, and routing stays with vLLM.
TESTED_RELEASES = ["0.33", "0.34", "0.35", "0.36"]


def is_tested() -> bool:
    return RELEASE in TESTED_RELEASES


def is_gpt_oss(layer: Any) -> bool:
    return type(layer).__name__ == "GptOssRoutedExperts"


def has_bias(layer: Any) -> bool:
    """A GPTQ checkpoint can bring biases that the model does not declare."""
    return bool(layer.moe_config.has_bias or getattr(layer, "_loaded_expert_biases", None))


def padded_rows_format() -> Any:
    """Rows with their ids, where an unused row has the ids -1."""
    return getattr(FusedMoEActivationFormat, "PaddedStandard", FusedMoEActivationFormat.Standard)


def dispatches_by_expert(moe: Any) -> bool:
    holder = moe if hasattr(moe, "use_batched_activation_format") else moe.moe_parallel_config
    return holder.use_batched_activation_format


def fill_before_reloading(parameter: Any, blank: int) -> None:
    """For the sake of its padding, unless vLLM zeroes that. It reloads into memory that may hold anything."""
    if hasattr(RoutedExperts, "_flag_padding_for_reload") or not hasattr(parameter, "weight_loader"):
        return
    load = parameter.weight_loader

    @functools.wraps(load)
    def fill_and_load(param: Any, *arguments: Any, **options: Any) -> Any:
        if not param.is_meta and not hasattr(param, "_was_filled"):
            param.data.fill_(blank)
            param._was_filled = True
        return load(param, *arguments, **options)

    parameter.weight_loader = fill_and_load


def communication_sms(config: Any) -> int:
    """Those that dual-batch overlap keeps from the GEMMs."""
    from vllm.v1.worker.ubatch_utils import create_sm_control_context

    return create_sm_control_context(config.parallel_config).comm_sms


def padding_of(tokens: int) -> Any:
    """The marks of the rows that pad this batch, if vLLM has made any and wants those rows skipped."""
    marks = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    return marks[:tokens] if marks is not None and len(marks) >= tokens else None


@contextlib.contextmanager
def running_beside(shared_experts: Any, x: Any) -> Iterator[None]:
    """Runs vLLM's shared experts around the routed ones as its runner does: on a second stream, or first."""
    from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

    is_running = shared_experts.maybe_forward_async(x)
    shared_experts(x, SharedExpertsOrder.NO_OVERLAP)  # does nothing unless that is the order that it wants
    yield
    if is_running:
        shared_experts.wait()
