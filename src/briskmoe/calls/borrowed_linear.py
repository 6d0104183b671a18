"""Layers on a caller's own [N, K] matrices, for `dispatch.dense` and as a block's shared expert."""

import functools
from typing import Any, NamedTuple

import torch

from briskmoe.calls.borrowing import on_meta, signature_of
from briskmoe.checks.arguments import FLOATS, HALVES, check_shape, check_tensor, check_width, shape_error
from briskmoe.checks.sizes import cdiv
from briskmoe.formats.groups import DEFAULT_BLOCK
from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.layouts import strided
from briskmoe.kernels.operands import Layer
from briskmoe.kernels.schedules import SCHEDULES
from briskmoe.specs import LayerSpec, StackSpec

SCHEDULE = SCHEDULES["mma.dense"]
_FP8_FORMATS = "fp8_tensor", "fp8_channel", "fp8_block"  # by the axes of the scale


class Matrix(NamedTuple):
    weight: torch.Tensor  # [N, K]
    scale: torch.Tensor | None = None  # of FP8, in float32: [], [N], or [⌈N/128⌉, ⌈K/128⌉]
    bias: torch.Tensor | None = None  # [N]


def borrowed_layer(*matrices: Matrix) -> Layer:
    """One matrix is a dense layer. Two are a gated SiLU MLP, whose first has the gate's rows first.

    The result holds views, so a caller may keep it. `SCHEDULE` says whether it can read them in place.
    """
    spec = _spec_of(tuple(map(signature_of, matrices)))
    for weight, scale, _ in matrices:
        if any(each is not None and each.data_ptr() % 16 for each in (weight, scale)):
            raise ValueError("weight: got it or its scale at an odd address; expected multiples of 16")
    return Layer(spec, tuple(strided.lend(stack, *each) for stack, each in zip(spec.stacks, matrices)))


@functools.cache  # also so that equal specs are identical, which is quick to compare
def _spec_of(signatures: tuple[Any, ...]) -> LayerSpec:
    halves = (2, 1) if len(signatures) == 2 else (1,)
    spec = LayerSpec(tuple(_stack_of(Matrix(*on_meta(each)), n) for each, n in zip(signatures, halves)))
    if not spec.is_dense and (spec.down.rows, spec.down.columns) != (spec.up.columns, spec.up.outputs):
        raise ValueError("weight: got two that are no gated MLP; expected [2I, H] and [H, I]")
    return spec


def _stack_of(matrix: Matrix, halves: int) -> StackSpec:
    weight, scale, bias = matrix
    if check_tensor("weight", weight, HALVES if scale is None else [torch.float8_e4m3fn]).dim() != 2:
        raise shape_error("weight", weight, "[N, K]")
    rows, columns = weight.shape
    check_width("weight", "N =", rows // halves)
    check_width("weight", "K =", columns)
    if scale is not None:
        blocks = halves * cdiv(rows // halves, DEFAULT_BLOCK), cdiv(columns, DEFAULT_BLOCK)
        check_shape("scale", check_tensor("scale", scale, [torch.float32]), (), (rows,), blocks)
    if bias is not None:
        check_shape("bias", check_tensor("bias", bias, FLOATS), (rows,))
    format = FORMATS["unquantized" if scale is None else _FP8_FORMATS[scale.dim()]]
    views = (each if each is None else _by_half(each, halves) for each in (scale, bias))
    return strided.spec_of(format, _by_half(weight, halves), *views, format.group)  # type: ignore[arg-type, call-arg]


def _by_half(tensor: torch.Tensor, halves: int) -> torch.Tensor:
    """[1, half, row, column]. An axis of one item gets the stride 0, so that like layers share kernels."""
    rows = tensor.view(1, 1) if tensor.dim() == 0 else tensor if tensor.dim() == 2 else tensor[:, None]
    view = rows.unflatten(0, (min(halves, len(rows)), -1))[None]
    return view.as_strided(view.shape, [step * (size > 1) for size, step in zip(view.shape, view.stride())])
