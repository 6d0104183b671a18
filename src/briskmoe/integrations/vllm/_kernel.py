"""briskmoe as the experts of vLLM's modular kernel, between any of its dispatchers' two halves."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.platforms import current_platform

from briskmoe import Experts, batched_moe, fused_moe, warm_up
from briskmoe.checks.sizes import cdiv
from briskmoe.integrations.engines.dispatching import FP8_GROUP, scale_groups
from briskmoe.integrations.vllm import _features


def is_dispatched(moe: Any) -> bool:
    """Whether rows travel between ranks inside the modular kernel."""
    return moe.moe_parallel_config.use_all2all_kernels or moe.dp_size > 1


def make_kernel(layer: Any, moe: Any, experts: Experts) -> mk.FusedMoEKernel:
    config = FusedMoEQuantConfig.make()
    if is_dispatched(moe) and scale_groups(experts):
        config = FusedMoEQuantConfig.make(current_platform.fp8_dtype(), block_shape=[FP8_GROUP] * 2)
    dispatcher = maybe_make_prepare_finalize(
        moe, config, layer._expert_routing_tables(), allow_new_interface=True
    )
    if dispatcher.activation_format != BatchedExperts.activation_format():
        return mk.FusedMoEKernel(dispatcher, StandardExperts(moe, config, experts))
    capacity = dict(
        max_num_tokens=dispatcher.max_num_tokens_per_rank(), num_dispatchers=dispatcher.num_dispatchers()
    )
    return mk.FusedMoEKernel(dispatcher, BatchedExperts(moe, config, experts, **capacity))


class _BriskExperts(mk.FusedMoEExpertsModular):
    def __init__(self, moe: Any, config: FusedMoEQuantConfig, experts: Experts, **capacity: int) -> None:
        super().__init__(moe, config, **capacity)
        self.experts = experts
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._scale_groups = scale_groups(experts) if config.is_quantized else 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "post_gemm2_hook" and value is not None:
            raise RuntimeError(
                "the model changes each expert's output before the sum, which briskmoe cannot do; "
                "unset BRISKMOE_VLLM for this model"
            )
        super().__setattr__(name, value)

    # Only vLLM's own choice of kernels asks these. Ours is made earlier, in _selection.
    @staticmethod
    def _is_supported(*unused: Any) -> bool:
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _is_supported
    _supports_activation = _supports_parallel_config = _is_supported


class StandardExperts(_BriskExperts):
    """Rows with their ids and weights, as all-gather and DeepEP's high-throughput mode deliver them."""

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return _features.padded_rows_format()

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *unused: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def warm_up(self, ids_dtype: torch.dtype, expert_map: torch.Tensor | None) -> None:
        moe = self.moe_config
        warm_up(
            self.experts,
            moe.experts_per_token,
            max_tokens=moe.max_num_tokens * moe.dp_size * moe.pcp_size,
            dtype=moe.in_dtype,
            ids_dtype=ids_dtype,
            expert_map=expert_map,
            row_count=self._has_row_count,
            x_scale_groups=self._scale_groups,
            batch_invariant=self.batch_invariant,
        )

    @property
    def _has_row_count(self) -> bool:
        """MoRI hands over its whole buffer, with the number of rows where others have each expert's."""
        parallel = self.moe_config.moe_parallel_config
        return parallel.use_all2all_kernels and parallel.all2all_backend.startswith("mori")

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        *,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        if apply_router_weight_on_input:  # the dispatcher has done that
            topk_weights = torch.ones_like(topk_weights)
        fused_moe(
            hidden_states,
            self.experts,
            topk_weights,
            topk_ids,
            expert_map=expert_map,
            out=output,
            x_scale=a1q_scale if self._scale_groups else None,
            row_count=expert_tokens_meta.expert_num_tokens if self._has_row_count else None,
            batch_invariant=self.batch_invariant,
        )


class BatchedExperts(_BriskExperts):
    """Each expert's rows apart, as low-latency dispatchers deliver them. Those weight and sum the results."""

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M: int, N: int, K: int, *unused: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.experts.num_experts, M, K)

    def warm_up(self, ids_dtype: torch.dtype, expert_map: torch.Tensor | None) -> None:
        warm_up(
            self.experts,
            max_tokens=self._expected_rows(self.max_num_tokens),
            dtype=self.moe_config.in_dtype,
            x_scale_groups=self._scale_groups,
            capacity=self.max_num_tokens * self.num_dispatchers,
        )

    def _expected_rows(self, tokens: int) -> int:
        """Of one expert, if every rank sends as many tokens as this one."""
        moe = self.moe_config
        return max(1, cdiv(tokens * self.num_dispatchers * moe.experts_per_token, moe.num_experts))

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        *,
        topk_ids: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        expert_tokens_meta: Any,
        **unused: Any,
    ) -> None:
        batched_moe(
            hidden_states,
            self.experts,
            expert_tokens_meta.expert_num_tokens[: self.experts.num_experts],  # some dispatchers pad it
            x_scale=a1q_scale if self._scale_groups else None,
            out=output,
            expected_rows=self._expected_rows(len(topk_ids)),
        )
