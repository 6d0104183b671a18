"""What PyTorch offers by itself."""

import functools

import torch
import torch.nn.functional as F

from briskmoe.calls.unpacking import matrix_of
from briskmoe.formats.reference import activate
from briskmoe.linear import LinearWeight
from briskmoe.tools.bench.job import Job, Run, Variants


def plain(job: Job) -> Variants:
    """A loop over the chosen experts, as in model code, on weights that were dequantized beforehand."""
    spec, layer, dtype = job.spec, job.weights[0]._layer, getattr(torch, job.shape.dtype)

    @functools.cache  # only the chosen experts take memory
    def parameters(stage: int, expert: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        stored = layer.stacks[stage]
        bias = None if stored.bias is None else stored.bias[expert].to(dtype)
        return matrix_of(spec.stacks[stage], stored, expert).to(dtype), bias

    def moe(x: torch.Tensor, _: object, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        out, weights = torch.zeros_like(x), weights.to(dtype)
        for expert in ids[ids < spec.up.experts].unique().tolist():
            token, slot = torch.where(ids == expert)
            weight = weights[token, slot, None]
            z = F.linear(x[token] * weight if spec.weight_on_input else x[token], *parameters(0, expert))
            y = F.linear(activate(z, spec.activation, spec.up.gated), *parameters(1, expert))
            out.index_add_(0, token, y if spec.weight_on_input else y * weight)
        return out

    return lambda tokens: [(lambda x, _: F.linear(x, *parameters(0, 0))) if spec.is_dense else moe]


def _quantize_rows(x: torch.Tensor, fp8: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(fp8).max
    scale = x.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / largest
    return (x / scale).clamp(-largest, largest).to(fp8), scale


def scaled_mm(job: Job) -> Variants:
    """Row-wise `torch._scaled_mm` after a compiled quantizer."""
    copies = {weight: weight.state_dict() for weight in job.weights}

    def variants(tokens: int) -> list[Run]:
        torch.compiler.reset()  # each shape gets a quantizer of its own, past the limit on recompiling
        quantize = torch.compile(_quantize_rows, dynamic=False, fullgraph=True)

        def run(x: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
            (codes, scale), tensors = quantize(x, job.spec.up.fp8), copies[weight]
            bias = tensors["bias"].to(x.dtype) if "bias" in tensors else None
            row_scale = tensors["weight_scale"].view(1, -1)
            return torch._scaled_mm(codes, tensors["weight"].T, scale, row_scale, bias, out_dtype=x.dtype)

        return [run]

    return variants
