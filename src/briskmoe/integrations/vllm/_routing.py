"""Takes the gate and the top-k of short batches from vLLM's runner, where ours mean the same.

A monolithic method would get only the logits, and would have to route every batch. So the runner of a served
layer gets another `_forward_impl`, which runs inside vLLM's custom op and can fall back to vLLM's own.
"""

import functools
import weakref
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.platforms import current_platform

from briskmoe import Experts, Router, fused_moe, moe_block, route
from briskmoe.checks.arguments import WIDTH_STEP
from briskmoe.integrations.engines.declining import NotServed, check_obstacles
from briskmoe.integrations.engines.routing import MOST_TOKENS, Gate
from briskmoe.integrations.vllm import _features, _kernel
from briskmoe.integrations.vllm._logging import logger

# The models whose block does nothing with its gate but pass the logits to the runner, and the gate's name.
_GATE_NAMES = {"vllm.model_executor.models.gpt_oss": "router", "vllm.model_executor.models.glm4_moe": "gate"}
_block_gates: "weakref.WeakKeyDictionary[torch.nn.Module, Any]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_for_gates() -> None:
    """Some blocks keep the gate from the runner, and nothing leads from a runner back to its block."""

    def note(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
        if name == "experts" and (gate := _GATE_NAMES.get(type(parent).__module__)):
            _block_gates[child] = getattr(parent, gate, None)

    if not current_platform.is_rocm():  # there GPT-OSS multiplies by the gate's weight itself
        torch.nn.modules.module.register_module_module_registration_hook(note)


def take_routing(runner: Any, experts: Experts) -> None:
    """Call this once, after the first load and before the model is compiled."""
    try:
        _check_runner(runner)
        forward = Forward(runner, experts, _options_of(runner.router))
    except NotServed as reason:
        logger.info_once("briskmoe leaves routing to vLLM: %s", str(reason))
        return
    if forward.gate is not None and runner.gate is None:
        _move_into_runner(forward.gate.linear, runner)
    if runner.gate is not None:
        runner._forward_entry = functools.partial(_without_logits, runner._forward_entry)
    runner._forward_impl = forward
    taken = "top-k" if forward.gate is None else "gate and the top-k"
    logger.info_once("briskmoe runs the %s of short batches", taken)


def _check_runner(runner: Any) -> None:
    if type(runner) is not MoERunner:
        raise NotServed("the model has a runner of its own")
    moe, router = runner.moe_config, runner.router
    fused_shared = runner.routed_experts.expert_map_manager.num_fused_shared_experts
    obstacles = {
        "rows travel between ranks": (
            _kernel.is_dispatched(moe) or moe.pcp_size > 1 or moe.is_sequence_parallel
        ),
        "load balancing is on": router.eplb_state is not None,
        "shared experts are fused into the routed ones": fused_shared or runner._fse_fuse_gate,
        "it reads the token ids": any(
            getattr(router, name, None) is not None for name in ("_hash_indices_table", "bias_vl")
        ),
        # A row must get the same bits from short batches as from long ones, which vLLM routes.
        "batch invariance is on": envs.VLLM_BATCH_INVARIANT,
    }
    check_obstacles(obstacles)


def _options_of(router: Any) -> dict[str, Any]:
    """Those of `route`, without the bias. By exact class, because subclasses choose in other ways."""
    kind, experts = type(router), router.global_num_experts
    if kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        raise NotServed(f"the router is a {kind.__name__}")
    options = dict(top_k=router.top_k, scoring=router.scoring_func, renormalize=bool(router.renormalize))
    if kind is not FusedTopKRouter:
        options["scale"] = float(router.routed_scaling_factor)
    if kind is GroupedTopKRouter:
        if experts <= router.num_expert_group:  # vLLM then drops the groups, and some of the other options
            raise NotServed("its groups have one expert each")
        options |= dict(groups=router.num_expert_group, top_groups=router.topk_group)
    bias = _bias_of(router)
    try:
        weight = torch.empty(experts, WIDTH_STEP, device="meta")
        Router(weight, bias=None if bias is None else bias.to("meta"), **options)
    except (TypeError, ValueError) as error:  # beyond our limits
        raise NotServed(str(error)) from None
    return options


def _bias_of(router: Any) -> torch.Tensor | None:
    bias = getattr(router, "e_score_correction_bias", None)
    return None if bias is None else bias.data


def is_unquantized(gate: Any) -> bool:
    return type(gate) in (ReplicatedLinear, GateLinear) and type(gate.quant_method) is UnquantizedLinearMethod


def _move_into_runner(gate: Any, runner: Any) -> None:
    """The block then passes x for the logits, as those do whose runner has the gate. No parameter moves."""
    linear = gate.forward
    runner.gate = linear if gate.return_bias else lambda x: (linear(x), None)
    gate.forward = _unchanged_without_bias if gate.return_bias else _unchanged


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


def _unchanged_without_bias(x: torch.Tensor) -> tuple[torch.Tensor, None]:
    return x, None


def _without_logits(op: Any, x: torch.Tensor, unused_logits: torch.Tensor, *others: Any) -> Any:
    """vLLM's op declares that it writes to x, so Inductor would copy an x that is also passed as logits."""
    return op(x, x.new_empty(0), *others)


class Forward:
    """A runner's `_forward_impl`. `gate` is the linear layer that we compute, if any."""

    def __init__(self, runner: Any, experts: Experts, options: dict[str, Any]) -> None:
        self._runner, self.experts, self._options = runner, experts, options
        self._bias = functools.partial(_bias_of, runner.router)
        width, dtype = runner.router.global_num_experts, runner.moe_config.in_dtype
        linear = _block_gates.get(runner) if runner.gate is None else runner.gate
        is_plain = is_unquantized(linear) and Gate.can_read(linear, (width, experts.hidden_size))
        self.gate = Gate(linear, options, self._bias) if is_plain else None
        if self.gate is not None:
            self.gate.warm_up(dtype, padding=torch.bool)
            return
        for each in (dtype, torch.float32):  # models differ in the dtype of their logits
            logits = torch.zeros(1, width, dtype=each, device=experts.device)
            for padding in (None, logits[:, 0].bool()):
                self._top_k(logits, padding)

    @property
    def is_recorded(self) -> bool:
        """Whether vLLM wants to see which experts are chosen."""
        router = self._runner.router
        return router.capture_fn is not None or router._routing_replay_out is not None

    def __call__(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> Any:
        runner = self._runner
        if len(hidden_states) > MOST_TOKENS or self.is_recorded:
            return MoERunner._forward_impl(
                runner, hidden_states, router_logits, shared_experts_input, input_ids
            )
        if runner.shared_experts is None:
            return self._routed(hidden_states, router_logits)
        with _features.running_beside(runner.shared_experts, shared_experts_input):
            routed = self._routed(hidden_states, router_logits)
        return runner.shared_experts.output, routed

    def _routed(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        runner = self._runner
        expert_map, padding = runner.routed_experts._expert_map, _features.padding_of(len(x))
        if self.gate is not None:
            return moe_block(x, self.gate.router, self.experts, expert_map=expert_map, padding=padding)
        if runner.gate is not None:
            logits, _ = runner.gate(x)
        return fused_moe(x, self.experts, *self._top_k(logits, padding), expert_map=expert_map)

    def _top_k(self, logits: torch.Tensor, padding: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        return route(logits, bias=self._bias(), padding=padding, **self._options)
