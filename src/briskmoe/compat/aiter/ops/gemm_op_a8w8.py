"""AITER's dense FP8 products: dequantized `XQ [M, K]` times dequantized `WQ [N, K]` transposed."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from briskmoe.calls import dispatch, ops
from briskmoe.calls.borrowing import on_meta, signature_of
from briskmoe.calls.gradients import refuse_backward
from briskmoe.checks.arguments import (
    FLOATS,
    FP8,
    HALVES,
    WIDTH_STEP,
    check_choice,
    check_shape,
    check_tensor,
    check_width,
    shape_error,
)
from briskmoe.checks.sizes import cdiv
from briskmoe.compat.aiter import _layouts as layouts
from briskmoe.compat.aiter._arguments import check_axes, check_mark, check_multiples, refuse, reshaped
from briskmoe.formats.groups import DEFAULT_BLOCK
from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.layouts import row_major, strided
from briskmoe.kernels.operands import Layer
from briskmoe.specs import CallSpec, LayerSpec

__all__ = [
    "gemm_a8w8",
    "gemm_a8w8_CK",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle",
    "gemm_a8w8_bpreshuffle",
]


def gemm_a8w8(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> torch.Tensor:
    """Plain `WQ`, with scales `[M, 1]` and `[N, 1]`. `splitK` has no effect."""
    return _gemm(XQ, WQ, x_scale, w_scale, bias, dtype, blocks=False, shuffled=False)


gemm_a8w8_CK = gemm_a8w8


def gemm_a8w8_bpreshuffle(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    check: bool = False,
) -> torch.Tensor:
    """`WQ` from `shuffle_weight`, which may have padded K. `check` has no effect."""
    refuse(bias=bias is not None)
    return _gemm(XQ, WQ, x_scale, w_scale, None, dtype, blocks=False, shuffled=True)


def gemm_a8w8_blockscale(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype = torch.bfloat16,
    isBpreshuffled: bool = False,
) -> torch.Tensor:
    """Plain `WQ`, with scales `[M, K/128]` and `[⌈N/128⌉, K/128]`."""
    refuse(isBpreshuffled=isBpreshuffled)
    return _gemm(XQ, WQ, x_scale, w_scale, None, dtype, blocks=True, shuffled=False)


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`WQ` from `shuffle_weight`. The memory of `x_scale` is read as `[K/128, M]`, whatever its strides."""
    result = _gemm(XQ, WQ, x_scale, w_scale, None, dtype, blocks=True, shuffled=True)
    if out is None:
        return result
    check_shape("out", check_tensor("out", out, (dtype,), result.device), tuple(result.shape))
    return out.copy_(result)


def _gemm(
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    blocks: bool,
    shuffled: bool,
) -> torch.Tensor:
    for name, tensor, rows in ("XQ", x, "M"), ("WQ", weight, "N"):
        if getattr(tensor, "dtype", None) == torch.int8:
            raise NotImplementedError(f"{name}: briskmoe does not support INT8; expected FP8")
        check_axes(name, check_tensor(name, tensor, FP8, getattr(x, "device", None)), rows, "K")
    check_mark("WQ", weight, shuffled)
    check_tensor("x_scale", x_scale, FLOATS, x.device)
    check_tensor("w_scale", w_scale, FLOATS, x.device)
    if dtype not in HALVES:
        check_choice("dtype", dtype, HALVES)
    tensors = x, weight, x_scale, w_scale, bias
    if not ops.tracing(x):
        return refuse_backward(_run(*tensors, dtype, blocks, shuffled), *tensors)
    return refuse_backward(_run_as_op(*ops.detached(*tensors), dtype, blocks, shuffled), *tensors)


def _run(
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    blocks: bool,
    shuffled: bool,
) -> torch.Tensor:
    (tokens, depth), rows = x.shape, len(weight)
    if weight.shape[1] < depth or (weight.shape[1] > depth and (blocks or not shuffled)):
        raise shape_error("WQ", weight, f"[N, {depth}], to fit XQ")
    check_multiples("XQ", x, DEFAULT_BLOCK if blocks else 1)
    groups = depth // DEFAULT_BLOCK if blocks else 1
    if blocks and shuffled:
        x_scale = _column_major(x_scale, tokens, groups)
    elif blocks or x_scale.numel() != 1:
        x_scale = reshaped("x_scale", x_scale, tokens, groups)
    if shuffled:
        check_multiples("WQ", weight, layouts.TILE_ROWS, layouts.TILE_BYTES)
    if blocks:
        w_scale = reshaped("w_scale", w_scale, cdiv(rows, DEFAULT_BLOCK), groups)
    else:
        w_scale = (
            w_scale.reshape(1).expand(rows) if w_scale.numel() == 1 else reshaped("w_scale", w_scale, rows)
        )
    if bias is not None:
        bias = reshaped("bias", check_tensor("bias", bias, FLOATS, x.device), rows).contiguous()
    weight, w_scale = weight.contiguous(), w_scale.float().contiguous()
    if rows % WIDTH_STEP or depth % WIDTH_STEP:  # kernels need multiples of 32, so this call pads a copy
        if shuffled:
            weight, shuffled = layouts.untiled(weight[None], layouts.TILE_BYTES).reshape(rows, -1), False
        x, weight = _padded(x, 1), _padded(_padded(weight[:, :depth], 1), 0)
        w_scale, bias = w_scale if blocks else _padded(w_scale, 0), bias if bias is None else _padded(bias, 0)
    spec = _spec_of(signature_of((weight, w_scale, bias)), blocks, shuffled, x.shape[1])
    stack = strided.lend(spec.up, weight[None], w_scale[None], bias if bias is None else bias[None])
    result = dispatch.dense(
        Layer(spec, (stack,)), x, x_scale, None, CallSpec(out_dtype=dtype, precision="a8")
    )
    return result[:, :rows].clone(memory_format=torch.contiguous_format) if rows % WIDTH_STEP else result


_run_as_op = torch.library.custom_op("briskmoe::aiter_gemm_a8w8", _run, mutates_args=())


@_run_as_op.register_fake
def _result_shape(x: torch.Tensor, weight: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, dtype, _blocks, _shuffled = arguments
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


def _column_major(x_scale: torch.Tensor, tokens: int, groups: int) -> torch.Tensor:
    check_shape("x_scale", x_scale, (tokens, groups))
    if not (x_scale.is_contiguous() or x_scale.T.is_contiguous()):
        raise ValueError(f"x_scale: got strides {x_scale.stride()}; expected memory without gaps")
    return x_scale.as_strided((tokens, groups), (1, tokens))


def _padded(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    padding = (0, 0) * (tensor.dim() - 1 - axis) + (0, -tensor.shape[axis] % WIDTH_STEP)
    return F.pad(tensor.view(torch.uint8) if tensor.dtype in FP8 else tensor, padding).view(tensor.dtype)


@functools.lru_cache(maxsize=1024)
def _spec_of(signature: tuple[Any, ...], blocks: bool, shuffled: bool, depth: int) -> LayerSpec:
    weight, scale, bias = on_meta(signature)
    check_width("WQ", "N =", len(weight))
    check_width("WQ", "K =", depth)
    format, codes = FORMATS["fp8_block" if blocks else "fp8_channel"], weight[None, None]
    if shuffled:
        codes = layouts.untiled(weight[None], layouts.TILE_BYTES)[..., : depth // layouts.TILE_BYTES, :]
    scale, bias = (each if each is None else each.view(1, 1, len(each), -1) for each in (scale, bias))
    spec = strided.spec_of(format, codes, scale, bias, format.group)
    # A plain matrix already lies as a `LinearWeight` does, so all kernels for those read it.
    return LayerSpec((spec if shuffled else replace(spec, layout=row_major.NAME, addressing=None),))
