"""Humming's indexed GEMMs between vLLM's alignment and summation, as vLLM 0.35 chains them."""

import functools
import json
from typing import Any

import torch

from briskmoe.tools.bench.job import Job, Run, Variants

_WEIGHTS: dict[str, dict[str, Any]] = {
    "fp8_channel": dict(dtype="float8e4m3"),
    "fp8_block": dict(dtype="float8e4m3", group_size=128, group_size_n=128),
    "mxfp8": dict(dtype="float8e4m3", group_size=32, scale_dtype="float8e8m0"),
    "mxfp4": dict(dtype="float4e2m1", group_size=32, scale_dtype="float8e8m0"),
    "int4_group": dict(dtype="uint4", group_size=32),
}
_INDEXED = json.dumps({"gemm_type": "indexed"})
_SILU = dict(activation_type="binary_split", activation_impl="__fdividef(a * b, 1.f + __expf(-a))")


def _indexed(job: Job, in_fp8: bool) -> Variants:
    from humming.forward import may_process_input
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    shape = job.shape
    inputs = dict(dtype="float8e4m3", group_size=128 if shape.format == "fp8_block" else 0) if in_fp8 else {}

    def build(name: str, columns: int) -> Any:
        codes, scale = job.tensors[name], job.tensors[f"{name}_scale"]
        gemm = HummingLayer(
            codes.shape[1], columns, dict(_WEIGHTS[shape.format]), dict(inputs),
            num_experts=shape.experts, torch_dtype=torch.bfloat16,
        ).to(job.device)  # fmt: skip
        if scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        elif shape.format == "int4_group":
            scale = scale.bfloat16()
        gemm.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scale})
        gemm.transform()
        return gemm

    gemms = build("w1", shape.hidden), build("w2", shape.intermediate)

    def variants(tokens: int) -> list[Run]:
        rows = tokens * shape.top_k
        ranges = (get_heuristics_config(gemm.humming_config, gemm_type="indexed") for gemm in gemms)
        tunings = [next(tuning for low, high, tuning in each if low < rows <= high) for each in ranges]
        blocks = [tuning["block_shape"][0] for tuning in tunings]

        def run(x: torch.Tensor, _: object, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            aligned = {block: moe_align_block_size(ids, block, shape.experts) for block in set(blocks)}
            for gemm, tuning, block, top_k, act in zip(gemms, tunings, blocks, (shape.top_k, 1), ({}, _SILU)):
                x, groups, per_token = may_process_input(gemm.humming_config, x, **act)
                sorted_ids, expert_ids, padded = aligned[block]
                x = gemm(
                    x, input_scale=per_token if groups is None else groups,
                    outputs=torch.empty(rows, gemm.shape_n, dtype=torch.bfloat16, device=job.device),
                    sorted_ids=sorted_ids, expert_ids=expert_ids, num_tokens_padded=padded,
                    top_k=top_k, valid_shape_m=rows, compute_config=_INDEXED, tuning_config=tuning,
                )  # fmt: skip
            return moe_fused_mul_sum(x.view(tokens, shape.top_k, -1), weights)

        return [run]

    return variants


indexed_a16, indexed_a8 = (functools.partial(_indexed, in_fp8=each) for each in (False, True))
