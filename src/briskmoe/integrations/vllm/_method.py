"""A vLLM quantization method that loads as vLLM's own does, then packs the weights and runs briskmoe."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from briskmoe import Activation, Experts, fused_moe
from briskmoe.checks.arguments import WIDTH_STEP
from briskmoe.checks.sizes import cdiv, round_up
from briskmoe.integrations.engines import checkpoint, self_check
from briskmoe.integrations.engines.parameters import PackedParameters, is_packed
from briskmoe.integrations.engines.scheme import Scheme
from briskmoe.integrations.vllm import _features, _kernel
from briskmoe.integrations.vllm._logging import logger

# vLLM's weight loaders read these from the layer's method.
_LOADER_ATTRIBUTES = ("weight_dtype", "weight_scale_refine", "use_global_sf", "uses_weight_scale_2_pattern")


@dataclass(frozen=True)
class Serving:
    scheme: Scheme
    activation: Activation
    starts_with_dummy_weights: bool
    self_check: Callable[[RoutedExperts], None] | None = None  # which the layer has passed
    is_rehearsal: bool = False  # a small layer of the self-check, which runs once


class BriskMoEMethod(FusedMoEMethodBase):
    supports_eplb = True

    def __init__(self, native: Any, serving: Serving) -> None:
        super().__init__(native.moe)
        self._native, self._serving = native, serving
        self._is_dispatched = _kernel.is_dispatched(self.moe)
        self._is_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        # The modular kernel is given w1 and w2, but reads only their number of experts.
        self._sizes = torch.empty(self.moe.num_local_experts, 0, 0, device="meta")
        self._packed: PackedParameters | None = None
        # The layer's runner is built after us, and enters itself here.
        self._runners = get_current_vllm_config().compilation_config.static_forward_context
        if _features.is_tested():
            from briskmoe.integrations.vllm import _routing

            _routing.watch_for_gates()
        self.experts: Experts
        for name in _LOADER_ATTRIBUTES:
            if hasattr(native, name):
                setattr(self, name, getattr(native, name))

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return super().topk_indices_dtype or torch.int32

    def maybe_roundup_sizes(self, *sizes_and_setup: Any) -> tuple[int, int]:
        hidden, intermediate = super().maybe_roundup_sizes(*sizes_and_setup)  # for the dispatcher
        return hidden, round_up(intermediate, WIDTH_STEP)

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        self._native.create_weights(layer=layer, **sizes)
        moe = self.moe
        unpadded = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
        is_padded = (moe.hidden_dim, moe.intermediate_size_per_partition) != unpadded
        for name, parameter in layer.named_parameters(recurse=False):
            # No loader writes the padding, and the dummy one leaves some integers as they are.
            blank = 1 if "scale" in name and parameter.is_floating_point() else 0
            if is_padded or self._serving.starts_with_dummy_weights:
                parameter.data.fill_(blank)
            if is_padded:
                _features.fill_before_reloading(parameter, blank)
        self._built_with = self_check.flags_of(layer)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> Any:
        return self.moe_quant_config

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        scheme = self._serving.scheme
        names = checkpoint.parameter_names(scheme, _features.has_bias(layer))
        if is_packed(getattr(layer, names["w1"])):
            return
        if self._packed is None and (check := self._serving.self_check):
            self_check.check_new_flags(layer, self._built_with, lambda: check(layer))
        are_dummy = self._packed is None and self._serving.starts_with_dummy_weights
        arguments = checkpoint.read_arguments(layer, scheme, names, are_dummy)
        if scheme.block_size:  # the padding's scales can be zero, which would rule out the FP8 GEMMs
            blocks = cdiv(self.moe.hidden_dim_unpadded, scheme.block_size)
            arguments["w1_scale"][:, :, blocks:] = arguments["w1_scale"][:, :, :1]
            arguments["w2_scale"][:, blocks:] = 1
        interleaved = self.moe.activation.value == "swigluoai"
        experts = Experts.from_quantized(
            **arguments,
            activation=self._serving.activation,
            interleaved=interleaved,
            weight_on_input=layer.apply_router_weight_on_input,
        )
        if self._packed is not None:
            self._packed.update(layer, experts, "BRISKMOE_VLLM")
            return
        group = get_ep_group() if self.moe.moe_parallel_config.enable_eplb else None
        self._packed = PackedParameters(layer, experts, scheme, names, interleaved, group)
        self.experts = experts
        self.moe_kernel = _kernel.make_kernel(layer, self.moe, experts)
        self.moe_quant_config = self.moe_kernel.fused_experts.quant_config
        if not self._serving.is_rehearsal:
            self.moe_kernel.fused_experts.warm_up(self.topk_indices_dtype, layer._expert_map)
            self._take_routing(layer)

    def _take_routing(self, layer: RoutedExperts) -> None:
        """That replaces a step of vLLM's runner, and no check would show what a release has added to it."""
        if not _features.is_tested():
            logger.info_once("briskmoe leaves routing to vLLM: vLLM %s is untested", _features.RELEASE)
            return
        from briskmoe.integrations.vllm import _routing

        _routing.take_routing(self._runners.get(layer.layer_name), self.experts)

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """vLLM's padding ids, -1, name no expert."""
        expert_map = layer._expert_map  # the public one can be AITER's mask of zeros and ones instead
        if not self._is_dispatched:  # the modular kernel would only add host time
            return fused_moe(
                x,
                self.experts,
                topk_weights,
                topk_ids,
                expert_map=expert_map,
                batch_invariant=self._is_invariant,
            )
        return self.moe_kernel.apply(
            x,
            self._sizes,
            self._sizes,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


def method_for(native: Any, serving: Serving) -> BriskMoEMethod:
    return _class_named(type(native).__name__)(native, serving)


@functools.cache
def _class_named(name: str) -> type[BriskMoEMethod]:
    """vLLM's loaders tell one checkpoint convention from another by the name of the method's class."""
    return type(name, (BriskMoEMethod,), {"__module__": __name__})
