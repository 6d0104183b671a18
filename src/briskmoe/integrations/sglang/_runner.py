"""Runs the experts on what each of SGLang's dispatchers delivers, and gives what it expects back."""

import functools
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLCombineInput,
    DeepEPNormalCombineInput,
    StandardCombineInput,
)
from sglang.srt.layers.moe.utils import get_deepep_mode, get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_parallel

import briskmoe
from briskmoe.integrations.engines.dense import Read
from briskmoe.integrations.engines.dispatching import FP8_GROUP, scale_groups
from briskmoe.integrations.engines.routing import Gate
from briskmoe.integrations.engines.shared_expert import BlockWithShared


class Runner:
    def __init__(self, experts: briskmoe.Experts, layer: Any) -> None:
        self._experts, self._config = experts, layer.moe_runner_config
        self._expert_map, self._global_map = layer.briskmoe_expert_map, layer.briskmoe_global_map
        self._invariant = get_exec().deterministic.enable_deterministic_inference

    def warm_up(self) -> None:
        config, is_deepep = self._config, get_moe_a2a_backend().is_deepep()
        groups = scale_groups(self._experts) if is_deepep else 0
        warm_up = functools.partial(
            briskmoe.warm_up, self._experts, dtype=config.params_dtype, x_scale_groups=groups
        )
        if is_deepep and get_deepep_mode().enable_low_latency():
            capacity = envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get() * config.moe_ep_size
            warm_up(capacity=capacity, max_tokens=capacity * config.top_k // config.num_experts + 1)
        if not is_deepep or get_deepep_mode().enable_normal():
            warm_up(
                1 if config.no_combine else config.top_k,
                ids_dtype=torch.int64 if is_deepep else torch.int32,
                expert_map=self._expert_map,
                batch_invariant=self._invariant,
            )

    def run(self, received: Any) -> Any:
        x, scale = received.hidden_states, self._scale(received)
        if received.format.is_standard():
            routing = received.topk_output
            return StandardCombineInput(self._standard(x, scale, routing.topk_weights, routing.topk_ids))
        # After DeepEP's combine, the model applies the routed scaling factor itself.
        weights, ids = received.topk_weights, received.topk_ids
        if received.format.is_deepep_normal():
            return DeepEPNormalCombineInput(self._rows(x, scale, weights, ids), ids, weights)
        out = torch.empty(x.shape, dtype=self._config.params_dtype, device=x.device)
        briskmoe.batched_moe(
            x, self._experts, received.masked_m, scale, out, expected_rows=received.expected_m
        )
        return DeepEPLLCombineInput(out, ids, weights)

    def run_block(self, x: torch.Tensor, router: briskmoe.Router, padding: torch.Tensor | None) -> Any:
        return briskmoe.moe_block(
            x, router, self._experts, expert_map=self._global_map, padding=padding, out=self._output_for(x)
        )

    def hold_shared(self, gate: Gate, mlp: Any, read: Read) -> BlockWithShared:
        block = BlockWithShared(gate, self._experts, mlp, read)
        block.warm_up(self._config.params_dtype, self._global_map, torch.int32)
        return block

    def run_with_shared(self, x: torch.Tensor, block: BlockWithShared, padding: torch.Tensor | None) -> Any:
        return block(x, self._global_map, padding, self._output_for(x))

    def _output_for(self, x: torch.Tensor) -> torch.Tensor:
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            return torch.empty(x.shape, dtype=self._config.params_dtype, device=x.device)  # it is all-reduced

    def _standard(
        self, x: torch.Tensor, scale: torch.Tensor | None, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        config = self._config
        if config.no_combine:  # [T, k, H]: each slot is a row of its own
            if not (config.no_combine_keep_router_weight or config.apply_router_weight_on_input):
                weights = torch.ones_like(weights)
            rows = torch.arange(ids.numel(), device=x.device) // ids.shape[1]
            scale = None if scale is None else scale[rows]
            return self._rows(x[rows], scale, weights.reshape(-1, 1), ids.reshape(-1, 1)).unflatten(
                0, ids.shape
            )
        if (factor := config.routed_scaling_factor) in (None, 1):
            return self._rows(x, scale, weights, ids)
        if config.apply_router_weight_on_input:  # the weights go through the activation; the factor must not
            return self._rows(x, scale, weights, ids).mul_(factor)
        return self._rows(x, scale, weights.float() * factor, ids)

    def _rows(
        self, x: torch.Tensor, scale: torch.Tensor | None, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """Remote slots and padding rows have id -1, which names no expert."""
        return briskmoe.fused_moe(
            x,
            self._experts,
            weights,
            ids,
            expert_map=self._expert_map,
            out=self._output_for(x),
            x_scale=scale,
            batch_invariant=self._invariant,
        )

    def _scale(self, received: Any) -> torch.Tensor | None:
        scale: torch.Tensor | None = received.hidden_states_scale
        if scale is None or scale.dtype != torch.int32:
            return scale
        groups = self._experts.hidden_size // FP8_GROUP  # on Blackwell, four E8M0 bytes to a word
        return scale.flatten().view(torch.uint8).view(*scale.shape[:-1], 4 * scale.shape[-1])[..., :groups]
