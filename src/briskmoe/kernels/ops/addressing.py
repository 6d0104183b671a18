"""Offsets into a stack's tensors, as its `Addressing` gives them. `TENSOR` names a field of that."""

import triton
import triton.language as tl


@triton.jit
def _offset_along(index: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if AXIS.span >= 1 << 30:
        index = index.to(tl.int64)
    offset = 0
    for digit in tl.static_range(AXIS.digits - 1, 0, -1):
        offset += index % AXIS.sizes[digit] * AXIS.strides[digit]
        index //= AXIS.sizes[digit]
    return offset + index * AXIS.strides[0]


@triton.jit
def offset_of_expert(expert: tl.tensor, TENSOR: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    return expert.to(tl.int64) * getattr(G.stack.where, TENSOR).expert


@triton.jit
def offset_of_row(row: tl.tensor, TENSOR: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """`row` counts gate and up alternately."""
    HALVES: tl.constexpr = G.stack.halves
    HALF: tl.constexpr = getattr(G.stack.where, TENSOR).half
    AXIS: tl.constexpr = getattr(G.stack.where, TENSOR).row
    SHARING: tl.constexpr = G.stack.group_rows if TENSOR == "group_scale" else 1
    if AXIS.span + HALF >= 1 << 30:
        row = row.to(tl.int64)
    if SHARING == 1 and AXIS.digits == 1 and AXIS.strides[0] == HALVES * HALF:
        offset = row * HALF  # as one product, so that Triton sees which rows are adjacent
    elif HALVES == 1:
        offset = _offset_along(row // SHARING, AXIS)
    else:
        offset = row % 2 * HALF + _offset_along(row // (2 * SHARING), AXIS)
    return offset


@triton.jit
def offset_of_column(column: tl.tensor, TENSOR: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    AXIS: tl.constexpr = getattr(G.stack.where, TENSOR).column
    return _offset_along(column, AXIS)


@triton.jit
def row_offsets(expert: tl.tensor, row: tl.tensor, TENSOR: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    return offset_of_expert(expert, TENSOR, G) + offset_of_row(row, TENSOR, G)


@triton.jit
def offset_of_term(expert: tl.tensor, row: tl.tensor, TENSOR: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    """Of a row's scale or bias, in any layout. `row` counts the gate's rows first."""
    if G.stack.is_borrowed:
        OUTPUTS: tl.constexpr = G.stack.outputs
        offset = row_offsets(expert, row % OUTPUTS * 2 + row // OUTPUTS if G.stack.gated else row, TENSOR, G)
    else:
        offset = expert * G.stack.rows + row
    return offset
