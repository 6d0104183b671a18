"""Borrowed weights: the caller's own tensors, which are read where they lie and never packed.

`StackSpec.addressing` says where each item is. Its layout is STRIDED if every axis has one stride,
as those of a transposed or interleaved matrix do, and SHUFFLED if the codes or their scales lie in tiles.
"""

import math

import torch

from briskmoe.checks.sizes import cdiv
from briskmoe.formats.elements import INT4_ZERO, pack_nibbles, unpack_nibbles
from briskmoe.formats.format import Format
from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import Addressing, Axis, StackSpec, Strides, dtype_name

NAMES = STRIDED, SHUFFLED = "strided", "shuffled"


def spec_of(
    format: Format,
    codes: torch.Tensor,
    scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    group: int = 0,
    nibble_rows: int = 0,
) -> StackSpec:
    """From views of the caller's tensors as [E, halves, *digits of the row, *digits of the column].

    Row and column have equally many digits. A scale without groups may be one for a half, or for both.
    """
    experts, halves, *digits = codes.shape
    outputs, items = math.prod(digits[: len(digits) // 2]), math.prod(digits[len(digits) // 2 :])
    row_scale = None if group or scale is None else scale.expand(-1, halves, outputs, 1)
    others = row_scale, scale if group else None, bias
    by_row, by_group, of_bias = (each if each is None else _strides_of(each) for each in others)
    return StackSpec(
        format,
        "fp32" if codes.dtype == torch.float32 else format.element_of(codes.dtype),
        experts,
        halves * outputs,
        items * format.values_per_code,
        halves == 2,
        STRIDED if codes.dim() == 4 and (scale is None or scale.dim() == 4) else SHUFFLED,
        group,
        group_rows=group if format.has_blocks else 1,
        scale_dtype=dtype_name(scale.dtype) if group and scale is not None else "",
        bias_dtype="" if bias is None else dtype_name(bias.dtype),
        addressing=Addressing(_strides_of(codes), by_row, by_group, of_bias, nibble_rows),
    )


def _strides_of(view: torch.Tensor) -> Strides:
    sizes, strides, middle = tuple(view.shape), view.stride(), 1 + view.dim() // 2
    row, column = (Axis(sizes[part], strides[part]) for part in (slice(2, middle), slice(middle, None)))
    return Strides(dtype_name(view.dtype), strides[0], strides[1], row, column)


def lend(
    spec: StackSpec, codes: torch.Tensor, scale: torch.Tensor | None, bias: torch.Tensor | None
) -> PackedStack:
    """The tensors that `spec` was made from, as kernels take them."""
    codes = _operand(codes.view(torch.uint8) if spec.bits < 16 else codes)
    scale = scale if scale is None else _operand(scale)
    return PackedStack(codes, None if spec.group else scale, scale if spec.group else None, None, bias)


def _operand(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float8_e8m0fnu:
        tensor = tensor.view(torch.uint8)
    # Kernels need 16-byte alignment. The rare tensor without it is copied for this call.
    if not (tensor.is_cuda and tensor.data_ptr() % 16):
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def matrices(spec: StackSpec, tensor: torch.Tensor, strides: Strides | None, experts: slice) -> torch.Tensor:
    """[expert, half, row, column] of any of a stack's tensors. It is a view unless they lie in tiles."""
    assert strides
    row, column = strides.row, strides.column
    sizes = spec.experts, spec.halves, *row.sizes, *column.sizes
    view = tensor.as_strided(sizes, (strides.expert, strides.half, *row.strides, *column.strides))[experts]
    return view.flatten(2, 1 + len(row.sizes)).flatten(3)


def by_row(
    spec: StackSpec, tensor: torch.Tensor | None, strides: Strides | None, experts: slice = slice(None)
) -> torch.Tensor | None:
    """Row scales or biases as [expert, N], with the gate first."""
    return None if tensor is None else matrices(spec, tensor, strides, experts).flatten(1)


def by_group(spec: StackSpec, tensor: torch.Tensor | None, experts: slice) -> torch.Tensor | None:
    """Group scales or zero points as [expert, block of rows, group], without the padding of tiles."""
    if tensor is None:
        return None
    padded = matrices(spec, tensor, spec.where.group_scale, experts).flatten(1, 2)
    return padded[..., : cdiv(spec.columns, spec.group)]


def codes_of(spec: StackSpec, packed: PackedStack, experts: slice) -> torch.Tensor:
    """As `matrices`, with nibbles in the format's own order."""
    where = spec.where
    codes = matrices(spec, packed.codes, where.codes, experts)
    if not where.nibble_rows:
        return codes
    eights = unpack_nibbles(codes).unflatten(3, (-1, where.nibble_rows, 8 // where.nibble_rows))
    return pack_nibbles(eights.mT.flatten(3) ^ INT4_ZERO)


def unpack(spec: StackSpec, packed: PackedStack, experts: slice) -> PackedStack:
    row_scale = by_row(spec, packed.row_scale, spec.where.row_scale, experts)
    group_scale = by_group(spec, packed.group_scale, experts)
    return PackedStack(codes_of(spec, packed, experts).flatten(1, 2), row_scale, group_scale, None, None)
