"""Copies of an SGLang layer: one without storage, which shows its parameters, and small ones that can run."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher, StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput

from briskmoe.integrations.engines import self_check
from briskmoe.integrations.engines.declining import reason_of
from briskmoe.integrations.engines.rehearsal import blank_copy
from briskmoe.integrations.engines.scheme import Scheme
from briskmoe.integrations.sglang import _native
from briskmoe.integrations.sglang._activation import activation_of
from briskmoe.integrations.sglang._logging import warn_once
from briskmoe.integrations.sglang._method import BriskMoEMethod


def on_meta(layer: Any) -> tuple[Any, Scheme]:
    """With the parameters that SGLang's method makes for one expert."""
    rehearsed = _copy(layer)
    with torch.device("meta"):
        return rehearsed, _native.create_plain_weights(rehearsed, **_options(rehearsed, experts=1))


def kernel_of(layer: Any) -> str:
    """The runner that SGLang would use, which its method chooses only after it has made the parameters."""
    rehearsed = _copy(layer)
    native = _native.method_of(rehearsed)
    try:
        with torch.device("meta"):
            _build(rehearsed, native, experts=1)
    except Exception as error:  # where SGLang has no kernel, an owner can still force ours
        return f"a method that fails ({reason_of(error)})"
    runner = rehearsed.runner_backend
    return type(rehearsed.scheme or native).__name__ if runner is None else runner.value


def check_against_sglang(layer: Any, native: Any, scheme: Scheme) -> None:
    config = layer.moe_runner_config
    options = activation_of(config), config.is_gated, config.apply_router_weight_on_input, config.no_combine
    kind = type(native), type(layer.scheme), scheme, options, self_check.flags_of(layer)
    top_k = self_check.top_k_for(config.apply_router_weight_on_input)
    self_check.check(kind, _SmallLayers(layer, scheme.precision, top_k), scheme.format, warn_once)


def _copy(layer: Any, config: dict[str, int] | None = None, **changes: Any) -> Any:
    blank = blank_copy(layer, scheme=None, weight_load_method=None, **changes)
    blank.moe_runner_config = dataclasses.replace(layer.moe_runner_config, layer=blank, **config or {})
    return blank


def _options(layer: Any, experts: int) -> dict[str, Any]:
    """Those of `create_weights`."""
    return dict(
        num_experts=experts,
        hidden_size=layer.hidden_size,
        intermediate_size_per_partition=layer.intermediate_size_per_partition,
        moe_intermediate_size=layer.intermediate_size_per_partition * layer.moe_tp_size,
        params_dtype=layer.params_dtype,
        weight_loader=layer.weight_loader,
        with_bias=layer.with_bias,
    )


def _build(layer: Any, method: Any, experts: int) -> Any:
    """The steps that the constructor takes with its method."""
    vars(layer)["quant_method"] = method  # an assignment would make briskmoe choose again
    method.create_weights(layer=layer, **_options(layer, experts))
    method.create_moe_runner(layer, layer.moe_runner_config)
    layer.runner_backend = layer.moe_runner_config.runner_backend = method.get_moe_runner_backend(layer)
    layer._set_runner_flags()
    layer.dispatcher = StandardDispatcher(layer.moe_runner_config)
    return layer


@dataclasses.dataclass
class _SmallLayers:
    layer: Any
    precision: str | None
    top_k: int

    def __post_init__(self) -> None:
        held = next(self.layer.parameters(), None)
        self._device = torch.get_default_device() if held is None else held.device

    def ours(self) -> tuple[Any, Scheme]:
        scheme = on_meta(self._blank())[1]  # on one rank, FP8 blocks are whole
        with self._device:
            method = BriskMoEMethod(dataclasses.replace(scheme, precision=self.precision), check=None)
            return _build(self._blank(), method, self_check.EXPERTS), scheme

    def theirs(self) -> Any:
        small = self._blank()
        with self._device:
            return _build(small, _native.method_of(small), self_check.EXPERTS)

    def run(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        layer.quant_method.process_weights_after_loading(layer)
        logits = weights.new_zeros(len(x), self_check.EXPERTS)
        received = StandardDispatchOutput(x, None, StandardTopKOutput(weights, ids, logits))
        return layer.quant_method.apply(layer=layer, dispatch_output=received).hidden_states

    def _blank(self) -> Any:
        """A whole layer on one rank. Some runners would leave a routed scaling factor to the top-k."""
        sizes = dict.fromkeys(("num_experts", "num_local_experts"), self_check.EXPERTS)
        sizes |= dict(hidden_size=self_check.HIDDEN, intermediate_size_per_partition=self_check.INTERMEDIATE)
        sizes |= dict(top_k=self.top_k, num_fused_shared_experts=0)
        ranks = dict(moe_tp_size=1, moe_tp_rank=0, moe_ep_size=1, moe_ep_rank=0)
        config = sizes | {"routed_scaling_factor": 1}
        return _copy(self.layer, config, **sizes, **ranks, hidden_size_unpadded=self_check.HIDDEN)
