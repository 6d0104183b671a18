"""FlashInfer's CuTe DSL kernels for Hopper, each with the tiles that its own autotuner picks."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from briskmoe.tools.bench.job import Job, Run, Variants

_FROST_TOKENS, _FROST_STEP = 8, 128  # its longest batch, and what must divide its sizes


def _tuned(job: Job, run: Run, tokens: int) -> list[Run]:
    from flashinfer.autotuner import autotune

    def run_in_mode(tunes: bool, *batch: Any) -> torch.Tensor:
        with autotune(tunes, tuning_buckets=(tokens,)):
            return run(*batch)

    run_in_mode(True, *job.batch(tokens, 0))
    return [functools.partial(run_in_mode, False)]


def cute_dsl(job: Job) -> Variants:
    """With its atomic sums, as vLLM calls it."""
    from flashinfer.fused_moe import cute_dsl_fused_moe_bf16
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as up_gemm

    w1, w2 = up_gemm.interleave_up_gate_sm90(job.tensors["w1"]), job.tensors["w2"]

    def run(x: torch.Tensor, _: object, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return cute_dsl_fused_moe_bf16(x, ids, weights, w1, w2, job.shape.experts, job.shape.top_k)

    return functools.partial(_tuned, job, run)


def frost(job: Job) -> Variants:
    from flashinfer import fused_moe as moe

    shape, backend = job.shape, moe.FrostLowLatencyConfig(max_num_tokens=_FROST_TOKENS)
    if shape.hidden % _FROST_STEP or (shape.format == "fp8_block" and shape.intermediate % _FROST_STEP):
        return lambda tokens: []
    name, prepared = _frost_weights(job, backend)
    format = moe.QuantFormat[name]
    config = moe.MoEConfig(
        moe.RoutingConfig(shape.experts, shape.top_k),
        moe.QuantConfig(format, format if shape.format == "fp8_block" else moe.QuantFormat.BF16),
        moe.ExpertConfig(shape.intermediate),
        backend=moe.BackendOptions((backend,)),
    )
    layer, held = moe.MoELayer(config, job.device), moe.MoEWeightPack({"frost_low_latency": prepared})

    def run(x: torch.Tensor, _: object, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return layer(moe.MoEActivationPack(x, None, ids, weights), held)

    return lambda tokens: _tuned(job, run, tokens) if tokens <= _FROST_TOKENS else []


def _frost_weights(job: Job, backend: Any) -> tuple[str, dict[str, torch.Tensor]]:
    """Its name for the format, and the weights as it lays them out."""
    plain, format = {name: _up_first(name, each) for name, each in job.tensors.items()}, job.shape.format

    def given(convert: Callable[..., Any] = lambda *parts: parts) -> list[torch.Tensor]:
        stacks = ([plain[each] for each in sorted(plain) if each.startswith(w)] for w in ("w1", "w2"))
        return [part for stack in stacks for part in convert(*stack)]

    if format == "unquantized":
        return "BF16", backend.prepare_bf16_weights(*given())
    if format == "fp8_block":
        return "DeepSeekFp8", backend.prepare_deepseek_fp8_weights(*given())
    if format == "fp8_channel":
        return "FP8PerTensor", backend.prepare_fp8_weight_only_weights(*given(_with_one_scale))
    if format == "mxfp4":
        parts = given(lambda codes, scale: (codes, scale.view(torch.float8_e8m0fnu)))
        return "MXFP4", backend.prepare_mxfp4_weight_only_weights(*parts)
    if format == "nvfp4":
        parts = given(lambda codes, overall, scale: (codes, scale, overall.squeeze(1)))
        return "NVFP4", backend.prepare_nvfp4_weight_only_weights(*parts)
    parts = given(lambda codes, scale: (codes ^ 0x88, scale.bfloat16()))  # its nibbles are signed
    return "MXINT4", backend.prepare_mxint4_weight_only_weights(*parts)


def _up_first(name: str, tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat(tensor.chunk(2, 1)[::-1], 1) if name.startswith("w1") else tensor


def _with_one_scale(codes: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """It has no scales by channel, so the weights are rounded again, and its job is a little easier."""
    largest = scale.flatten(1).amax(1)
    shares = scale.reshape(len(codes), -1, 1) / largest[:, None, None]
    return torch.stack(
        [(each.float() * share).to(codes.dtype) for each, share in zip(codes, shares)]
    ), largest
