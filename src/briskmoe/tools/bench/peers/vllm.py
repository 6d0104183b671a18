"""vLLM's Triton, CUTLASS and Marlin kernels."""

import functools
from types import SimpleNamespace
from typing import Any

import torch

from briskmoe.formats.elements import unpack_nibbles
from briskmoe.formats.words import pack_words
from briskmoe.tools.bench.job import Job, Run, Variants

_TILE_KEYS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages"
_STACKS = "w1", "w2"


def _expert_parallel(job: Job) -> dict[str, Any]:
    mapping = job.expert_map
    return {} if mapping is None else dict(global_num_experts=len(mapping), expert_map=mapping)


def triton(job: Job) -> Variants:
    """With its own choice of tile, and a short sweep of others."""
    from vllm.model_executor.layers.fused_moe import override_config
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    shape, plain, quant = job.shape, job.tensors, None
    if shape.format != "unquantized":
        by_channel = dict(per_act_token_quant=True, per_out_ch_quant=True)
        scaling = {"block_shape": [128, 128]} if shape.format == "fp8_block" else by_channel
        quant = fp8_w8a8_moe_quant_config(plain["w1_scale"], plain["w2_scale"], **scaling)
    depth, options = 64 if quant is None else 128, _expert_parallel(job)

    def run(tile: Any, x: torch.Tensor, _: object, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        with override_config(tile and dict(zip(_TILE_KEYS, tile), GROUP_SIZE_M=1, SPLIT_K=1)):
            return fused_experts(x, plain["w1"], plain["w2"], weights, ids, quant_config=quant, **options)

    def variants(tokens: int) -> list[Run]:
        if tokens * shape.top_k <= 16 * shape.experts * shape.expert_ranks:
            tiles = [(16, 32, 128, 4, 5), (16, 64, 128, 4, 4), (16, 128, 128, 4, 3)]
        else:
            tiles = [(64, 128, depth, 4, 3), (128, 128, depth, 8, 4), (128, 256, depth, 8, 3)]
        return [functools.partial(run, tile) for tile in (None, *tiles)]

    return variants


def cutlass(job: Job) -> Variants:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import run_cutlass_moe_fp8

    shape, plain = job.shape, job.tensors
    sizes = shape.hidden, shape.intermediate, 2 * shape.intermediate
    hidden, inter, both = (torch.full((shape.experts,), size, device=job.device) for size in sizes)

    def run(x: torch.Tensor, _: object, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        work1 = x.new_empty(ids.numel(), 2 * shape.intermediate)
        work2 = x.new_empty(ids.numel(), max(shape.hidden, shape.intermediate))
        codes, x_scale = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        run_cutlass_moe_fp8(
            out, codes, plain["w1"], plain["w2"], ids, MoEActivation.SILU, shape.experts, None,
            plain["w1_scale"], plain["w2_scale"], x_scale, None, hidden, inter, both, hidden,
            work1, work2, None, x.dtype, True, True, False, weights, None,
        )  # fmt: skip
        return out

    return lambda tokens: [run]


def marlin(job: Job) -> Variants:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_fp8
    from vllm.scalar_type import scalar_types

    shape, plain, kind, options = job.shape, job.tensors, scalar_types.float4_e2m1f, _expert_parallel(job)
    layer = SimpleNamespace(num_experts=shape.experts, hidden_size=shape.hidden, params_dtype=torch.bfloat16)
    layer.intermediate_size_per_partition, layer.orig_dtype = shape.intermediate, torch.bfloat16
    given = [plain[name] for name in ("w1", "w2", "w1_scale", "w2_scale")]
    if shape.format == "mxfp4":
        w1, w2, s1, s2, _, _ = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(layer, *given, None, None)
    elif shape.format == "nvfp4":
        up, down = ((plain[w], plain[f"{w}_scale"], plain[f"{w}_global_scale"][:, 0]) for w in _STACKS)
        w1, s1, options["global_scale1"], w2, s2, options["global_scale2"] = (
            marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *up, *down, True)
        )
    elif shape.format == "int4_group":
        kind = scalar_types.uint4 if shape.zero_points else scalar_types.uint4b8
        w1, w2, s1, s2, options["w1_zeros"], options["w2_zeros"] = _int4_for_marlin(job, layer)[:6]
    else:
        kind, layer.weight_block_size = scalar_types.float8_e4m3fn, [128, 128] if job.spec.up.group else None
        w1, w2, s1, s2 = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(layer, *given)
    options["workspace"] = marlin_utils.marlin_make_workspace_new(w1.device, 4)
    return lambda tokens: [
        lambda x, _, *routing: fused_marlin_moe(x, w1, w2, None, None, s1, s2, *routing, kind.id, **options)
    ]


def _int4_for_marlin(job: Job, layer: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """Codes, scales and zero points, each of w1 and then of w2."""
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16

    def awq_words(nibbles: torch.Tensor) -> torch.Tensor:
        return pack_words(nibbles.mT, 2, awq=True, dtype=torch.int32).contiguous()

    sizes, scales = (4, 8, job.spec.up.group), [job.tensors[f"{w}_scale"].bfloat16() for w in _STACKS]
    if not job.shape.zero_points:
        codes = [job.tensors[w].view(torch.int32) for w in _STACKS]
        return int_wna16._process_weights_marlin(layer, *sizes, *codes, *scales)
    codes = [awq_words(unpack_nibbles(job.tensors[w])) for w in _STACKS]
    zero_points = [awq_words(job.tensors[f"{w}_zero_point"]) for w in _STACKS]
    scales = [each.mT.contiguous() for each in scales]
    return int_wna16._process_awq_weights_marlin(layer, *sizes, *codes, *scales, *zero_points)
