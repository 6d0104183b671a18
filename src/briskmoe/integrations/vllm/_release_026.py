"""All that only vLLM 0.26, the last for torch 2.11, needs. Each function replaces the one in _features."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from briskmoe.integrations.vllm import _features


def install() -> None:
    for function in (communication_sms, is_gpt_oss, routes_by_hash, running_beside):
        setattr(_features, function.__name__, function)


def communication_sms(config: Any) -> int:
    from vllm.v1.worker.gpu_ubatch_wrapper import UBatchWrapper

    return UBatchWrapper._create_sm_control_context(config).comm_sms


def is_gpt_oss(layer: Any) -> bool:
    return layer.quant_config.get_name() == "gpt_oss_mxfp4"


def routes_by_hash(moe: Any, config: Any) -> bool:
    """Only the router is told, so this holds for every layer of a model that has such a router."""
    return bool(config.model_config and getattr(config.model_config.hf_config, "num_hash_layers", 0))


@contextlib.contextmanager
def running_beside(shared_experts: Any, x: Any) -> Iterator[None]:
    shared_experts.maybe_sync_shared_experts_stream(x)
    shared_experts(x, SharedExpertsOrder.NO_OVERLAP)
    yield
    shared_experts(x, SharedExpertsOrder.MULTI_STREAM_OVERLAPPED)
