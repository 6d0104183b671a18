"""An SGLang quantization method that loads as SGLang's own does, then packs the weights and runs briskmoe."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from briskmoe import Experts
from briskmoe.integrations.engines import checkpoint, dispatching, self_check
from briskmoe.integrations.engines.declining import reason_of
from briskmoe.integrations.engines.parameters import PackedParameters
from briskmoe.integrations.engines.routing import Gate
from briskmoe.integrations.engines.scheme import Scheme
from briskmoe.integrations.sglang import SWITCH, _native
from briskmoe.integrations.sglang._activation import activation_of, is_interleaved
from briskmoe.integrations.sglang._logging import log_once
from briskmoe.integrations.sglang._runner import Runner


class BriskMoEMethod(FusedMoEMethodBase):
    """It has no `runner`, which tells SGLang to route as usual and to hand over local ids."""

    def __init__(self, scheme: Scheme, check: Callable[[Any], None] | None) -> None:
        """`check` is the self-check that the layer has passed. The small layers in that one have none."""
        self.scheme, self._check = scheme, check
        self.built_with: frozenset[tuple[str, object]]  # the layer's flags as its constructor left them
        self.block: Any = None  # of the model, around the layer
        self.gate: Gate | None = None  # of the block, if we route for it
        self._packed: PackedParameters | None = None
        self._runner: Runner | None = None  # None while the parameters hold a checkpoint's layout

    def create_weights(self, layer: Any, **options: Any) -> None:
        _native.create_plain_weights(layer, **options)
        self._names = checkpoint.parameter_names(self.scheme, layer.with_bias)
        if self._starts_with_dummy_weights:  # SGLang randomizes only floats
            for parameter in layer.parameters(recurse=False):
                parameter.data.view(torch.uint8).zero_()

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        # SGLang's ids are local already. This map only tells the planner which share of the slots to expect.
        ids = torch.arange(layer.num_local_experts * layer.moe_ep_size, dtype=torch.int32)
        expert_map = torch.where(ids < layer.num_local_experts, ids, -1) if layer.moe_ep_size > 1 else None
        layer.register_buffer("briskmoe_expert_map", expert_map, persistent=False)  # buffers survive a sleep
        of_rank = None if expert_map is None else expert_map.roll(layer.moe_ep_rank * layer.num_local_experts)
        layer.register_buffer("briskmoe_global_map", of_rank, persistent=False)  # for our own router's ids

    @property
    def _starts_with_dummy_weights(self) -> bool:
        return self._packed is None and get_model().load_format == "dummy"

    def restore_weights_before_loading(self, layer: Any) -> None:
        if self._packed is not None and self._runner is not None:
            self._packed.unpack(layer)
            self._runner = None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._runner is not None:
            return
        if self._packed is None and (check := self._check):
            self_check.check_new_flags(layer, self.built_with, lambda: check(layer))
        config = layer.moe_runner_config
        experts = Experts.from_quantized(
            **checkpoint.read_arguments(layer, self.scheme, self._names, self._starts_with_dummy_weights),
            activation=activation_of(config),
            interleaved=is_interleaved(layer),
            weight_on_input=config.apply_router_weight_on_input,
        )
        if self._packed is not None:
            self._packed.update(layer, experts, SWITCH)
            self._runner = Runner(self._packed.experts, layer)
            return
        group = get_parallel().tp_group if self._check and get_exec().moe.enable_eplb else None
        self._packed = PackedParameters(
            layer, experts, self.scheme, self._names, is_interleaved(layer), group
        )
        self._runner = Runner(experts, layer)
        if self._check is None:
            return
        if get_moe_a2a_backend().is_deepep():
            dtype = "fp8" if dispatching.scale_groups(experts) else "bf16"
            layer.dispatcher.set_quant_config({"dispatcher_output_dtype": dtype})
        self._runner.warm_up()
        if self.block is not None:
            self._take_routing()

    def _take_routing(self) -> None:
        try:
            from briskmoe.integrations.sglang._routing import take_routing
        except ImportError as error:  # it needs more of SGLang's internals than the experts do
            log_once(f"briskmoe leaves routing to SGLang: {reason_of(error)}")
        else:
            self.gate = take_routing(self.block)

    def current_runner(self) -> Runner:
        if self._runner is None:
            raise RuntimeError("the experts' weights are being loaded; end the update first")
        return self._runner

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return self.current_runner().run(dispatch_output)
