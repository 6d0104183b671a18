"""Copies of a vLLM layer: one without storage, which shows its parameters, and small ones that can run."""

import copy
import dataclasses
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEParallelConfig, RoutedExperts

from briskmoe.checks.arguments import WIDTH_STEP
from briskmoe.checks.sizes import round_up
from briskmoe.integrations.engines import self_check
from briskmoe.integrations.engines.rehearsal import blank_copy
from briskmoe.integrations.engines.scheme import Scheme, Settings, scheme_of
from briskmoe.integrations.vllm._logging import logger
from briskmoe.integrations.vllm._method import Serving, method_for


def on_meta(layer: RoutedExperts, native: Any) -> tuple[Any, Scheme]:
    """With the parameters that `native` makes for one expert."""
    rehearsed, native = blank_copy(layer), copy.copy(native)
    with torch.device("meta"):
        _create_weights(rehearsed, native, experts=1)
    return rehearsed, scheme_of(rehearsed, layer.moe_config.hidden_dim, Settings(native))


def check_against_vllm(layer: RoutedExperts, native: Any, serving: Serving, config: Any) -> None:
    kind = type(native), serving, layer.moe_config.has_bias, self_check.flags_of(layer)
    top_k = self_check.top_k_for(layer.apply_router_weight_on_input)
    with set_current_vllm_config(config):
        self_check.check(
            kind, _SmallLayers(layer, serving, config, top_k), serving.scheme.format, logger.warning_once
        )


def _create_weights(layer: RoutedExperts, method: Any, experts: int) -> None:
    moe = layer.moe_config
    width = round_up(moe.intermediate_size_per_partition, WIDTH_STEP)
    layer.quant_method, layer.intermediate_size_per_partition = method, width
    method.create_weights(
        layer=layer,
        num_experts=experts,
        global_num_experts=experts,
        hidden_size=moe.hidden_dim,
        unpadded_hidden_size=moe.hidden_dim,
        intermediate_size_per_partition=width,
        intermediate_size_full=moe.intermediate_size,
        params_dtype=layer.params_dtype,
        weight_loader=layer.weight_loader,
    )


@dataclasses.dataclass
class _SmallLayers:
    layer: RoutedExperts
    serving: Serving
    config: Any
    top_k: int

    def ours(self) -> tuple[Any, Scheme]:
        small, native = self._blank()
        scheme = on_meta(small, native)[1]  # on one rank, FP8 blocks are whole
        scheme = dataclasses.replace(scheme, precision=self.serving.scheme.precision)
        serving = dataclasses.replace(self.serving, scheme=scheme, is_rehearsal=True)
        return self._with_weights(small, method_for(native, serving)), scheme

    def theirs(self) -> Any:
        return self._with_weights(*self._blank())

    def run(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        method = layer.quant_method
        method.process_weights_after_loading(layer)
        layer._ensure_moe_quant_config_init()
        with set_forward_context(None, self.config):
            return layer.forward_modular(x, weights, ids.to(method.topk_indices_dtype or ids.dtype))

    def _with_weights(self, small: Any, method: Any) -> Any:
        with torch.device(small.moe_config.device):
            _create_weights(small, method, self_check.EXPERTS)
        return small

    def _blank(self) -> tuple[Any, Any]:
        """A whole layer on one rank, and vLLM's method for it."""
        experts, top_k = self_check.EXPERTS, self.top_k
        moe = dataclasses.replace(
            self.layer.moe_config,
            **dict.fromkeys(("num_experts", "num_local_experts", "num_logical_experts"), experts),
            experts_per_token=top_k,
            hidden_dim=self_check.HIDDEN,
            intermediate_size=self_check.INTERMEDIATE,
            hidden_dim_unpadded=None,
            intermediate_size_per_partition_unpadded=None,
            moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
        )
        moe.require_decomposed_backend = True  # a kernel that takes our ids, and does not route for itself
        sizes = dict(
            hidden_size=moe.hidden_dim, global_num_experts=experts, local_num_experts=experts, top_k=top_k
        )
        small = blank_copy(self.layer, moe_config=moe, _expert_map=None, expert_mask=None, **sizes)
        vllm_choice = RoutedExperts._get_quant_method.__wrapped__
        return small, vllm_choice(small, small.layer_name, small.quant_config, moe)
