"""DeepGEMM's GEMMs on block FP8 weights, as vLLM calls them."""

import torch
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import (
    persistent_masked_m_silu_mul_quant,
)
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.third_party import deep_gemm

deep_gemm.set_pdl(True)  # as vLLM does


def linear(x, matrix):
    rows = per_token_group_quant_fp8(
        x, 128, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=False
    )
    out = x.new_empty(len(x), len(matrix.weight))
    deep_gemm.fp8_gemm_nt(rows, (matrix.weight, matrix.scale), out, disable_ue8m0_cast=True)
    return out


def batched_calls(experts, x, x_scale, counts, expected_rows):
    """The whole layer, and its two GEMMs alone. Both write the result into a tensor that they return."""
    plain = experts.state_dict()
    w1, w2 = ((plain[w].contiguous(), plain[f"{w}_scale"].float().contiguous()) for w in ("w1", "w2"))
    gate_up = x.new_empty((*x.shape[:2], 2 * experts.intermediate_size), dtype=torch.bfloat16)
    out = torch.empty_like(x, dtype=torch.bfloat16)

    def gemm(rows, weights, result):
        expected = max(expected_rows, 16)  # vLLM's least
        deep_gemm.m_grouped_fp8_gemm_nt_masked(
            rows, weights, result, counts, expected, disable_ue8m0_cast=True
        )
        return result

    def first_half():
        return persistent_masked_m_silu_mul_quant(gemm((x, x_scale), w1, gate_up), counts)

    activated = first_half()

    def gemms_alone():
        gemm((x, x_scale), w1, gate_up)
        return gemm(activated, w2, out)

    return lambda: gemm(first_half(), w2, out), gemms_alone
