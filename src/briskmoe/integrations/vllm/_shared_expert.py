"""Runs the shared expert of short batches inside `moe_block`, where we have the runner's gate.

vLLM's op returns the shared and the routed results apart, and its runner scales and adds them. One graph
serves all batch sizes, so here the runner calls the op that has one result, and every batch is summed in it.
"""

import functools
from typing import Any

import torch

from briskmoe.integrations.engines.declining import check_obstacles, reason_of
from briskmoe.integrations.engines.dense import Read
from briskmoe.integrations.engines.shared_expert import BlockWithShared, check_plain
from briskmoe.integrations.vllm import _features, _routing
from briskmoe.integrations.vllm._logging import logger

_PLAIN_MLPS = ("DeepseekV2MLP", "Glm4MoeMLP", "Qwen2MoeMLP", "Qwen3MoeMLP")


def take_shared_expert(runner: Any, read: Read) -> None:
    """Does nothing to any module but a runner that we route for."""
    routed = vars(runner).get("_forward_impl")
    if not isinstance(routed, _routing.Forward) or runner.shared_experts is None:
        return
    try:
        block = _block_of(runner, routed, read)
        scale, entry = runner._maybe_apply_routed_scale_to_output, torch.ops.vllm.moe_forward
    except Exception as error:  # whatever is amiss, vLLM can still run it
        logger.info_once("briskmoe leaves the shared expert to vLLM: %s", reason_of(error))
        return
    runner._forward_impl = SummingForward(runner, routed, block)
    runner._forward_entry = functools.partial(_for_the_sum, entry)
    runner._maybe_apply_routed_scale_to_output = functools.partial(_unless_summed, scale)
    logger.info_once("briskmoe runs the shared expert of short batches")


def _block_of(runner: Any, routed: _routing.Forward, read: Read) -> BlockWithShared:
    mlp, moe, factor = runner.shared_experts._layer, runner.moe_config, runner.routed_scaling_factor
    check_plain(mlp, _PLAIN_MLPS)
    shared_gate = getattr(mlp, "expert_gate", None)
    check_obstacles(
        {
            "vLLM runs the gate": routed.gate is None,
            "its own gate is quantized": shared_gate is not None and not _routing.is_unquantized(shared_gate),
            "the routed experts' rows are transformed": (
                runner.routed_input_transform is not None or runner.routed_output_transform is not None
            ),
            "the routed experts' result is already summed over ranks": runner._fused_output_is_reduced,
            "the routing weights multiply the input": runner.routed_experts.apply_router_weight_on_input,
            "vLLM may scale it down against overflow in float16": (
                factor != 1 and moe.in_dtype == torch.float16
            ),
        }
    )
    assert routed.gate
    block = BlockWithShared(routed.gate.with_shared(shared_gate, factor), routed.experts, mlp, read)
    block.warm_up(moe.in_dtype, runner.routed_experts._expert_map, torch.bool)
    return block


def _for_the_sum(op: Any, x: torch.Tensor, logits: torch.Tensor, shared_input: Any, *others: Any) -> Any:
    """Both kinds of experts read x. The op declares that it writes to x, so x is passed only once."""
    return op(x, x.new_empty(0), None, *others)


def _unless_summed(scale: Any, shared: torch.Tensor | None, routed: torch.Tensor) -> Any:
    return (None, routed) if shared is None else scale(shared, routed)


class SummingForward:
    """A runner's `_forward_impl`. A model that calls it with the shared expert's input still gets a pair."""

    def __init__(self, runner: Any, apart: _routing.Forward, block: BlockWithShared) -> None:
        self._runner, self._apart, self._block = runner, apart, block

    def __call__(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> Any:
        runner = self._runner
        if shared_experts_input is not None:
            return self._apart(x, logits, shared_experts_input, input_ids)
        if self._block.serves(x) and not self._apart.is_recorded:
            return self._block(x, runner.routed_experts._expert_map, _features.padding_of(len(x)))
        shared, routed = self._apart(x, logits, x, input_ids)
        return torch.add(shared, routed, alpha=runner.routed_scaling_factor, out=routed)
