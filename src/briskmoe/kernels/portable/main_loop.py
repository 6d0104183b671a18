"""The portable main loop. A format adds only how its codes and scales become numbers."""

import triton
import triton.language as tl

from briskmoe.kernels.operands import Activations, PackedStack
from briskmoe.kernels.ops.addressing import offset_of_column, row_offsets
from briskmoe.kernels.ops.elements import decode_e2m1, decode_e8m0, decode_fp8, scale_groups, split_nibbles


@triton.jit
def _load_columns(
    base: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    PER_ITEM: tl.constexpr,
    G: tl.constexpr,
    IS_WEIGHT: tl.constexpr = False,
) -> tl.tensor:
    """One step of some rows. An item stands for `PER_ITEM` columns. A weight's `row` is an offset."""
    ITEMS: tl.constexpr = G.stack.columns // PER_ITEM
    item = tl.multiple_of(first // PER_ITEM, G.tile.block_k // PER_ITEM) + tl.arange(
        0, G.tile.block_k // PER_ITEM
    )
    if IS_WEIGHT:
        address = base + row[:, None] + offset_of_column(item, "codes", G)[None, :]
    else:
        address = base + row[:, None] * ITEMS + item[None, :]
    if G.stack.columns % G.tile.block_k == 0:
        items = tl.load(address)
    else:
        items = tl.load(address, item[None, :] < ITEMS, 0.0)
    return items


@triton.jit
def _load_groups(
    base: tl.tensor, row: tl.tensor, first: tl.tensor, SPAN: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    """The scale or zero point of every `SPAN` columns of one step."""
    GROUPS: tl.constexpr = (G.stack.columns + G.stack.group - 1) // G.stack.group
    group = tl.minimum((first + tl.arange(0, G.tile.block_k // SPAN) * SPAN) // G.stack.group, GROUPS - 1)
    return tl.load(base + row[:, None] + offset_of_column(group, "group_scale", G)[None, :])


@triton.jit
def _as_integers(values: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.stack.bits == 8:
        values = values.to(tl.int8, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _int4_in_order(codes: tl.tensor, G: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = G.stack.where.nibble_rows
    nibbles = split_nibbles(codes)
    if ROWS:
        eights = tl.reshape(nibbles ^ 8, [nibbles.shape[0], nibbles.shape[1] // 8, ROWS, 8 // ROWS])
        nibbles = tl.reshape(tl.permute(eights, 0, 1, 3, 2), nibbles.shape)
    return nibbles


@triton.jit
def _decode_codes(codes: tl.tensor, zero_points: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.stack.element == "e2m1":
        values = decode_e2m1(split_nibbles(codes))
    elif G.stack.format.is_integer:
        values = _as_integers(_int4_in_order(codes, G) if G.stack.bits == 4 else codes, G)
        if zero_points is not None:
            groups = tl.reshape(
                values, [values.shape[0], zero_points.shape[1], values.shape[1] // zero_points.shape[1]]
            )
            values = tl.reshape(groups - _as_integers(zero_points, G)[:, :, None], values.shape)
        elif G.stack.bits == 4:
            values -= 8.0
    elif G.stack.bits == 8:
        values = decode_fp8(codes, G.stack.element == "e4m3fnuz")
    else:
        values = codes
    return values


@triton.jit
def _decode_scales(scales: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.stack.scale_dtype == "uint8":
        values = decode_e8m0(scales)
    elif G.stack.scale_dtype == "float8_e4m3fn":
        values = decode_fp8(scales, False)
    else:
        values = scales.to(tl.float32)
    return values


@triton.jit
def multiply(
    source: Activations,
    source_row: tl.tensor,
    stack: PackedStack,
    expert: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    UNITS: tl.constexpr,
    FULL_SUMS: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    """[weight rows, tokens] over one part of the columns, without the row scale. All rows must exist."""
    ROWS: tl.constexpr = G.tile.block_n
    TOKENS: tl.constexpr = G.tile.block_m
    DEPTH: tl.constexpr = G.tile.block_k
    GROUP: tl.constexpr = G.stack.group
    SPAN: tl.constexpr = min(GROUP & -GROUP, DEPTH)
    STEPS: tl.constexpr = (G.stack.columns + DEPTH * G.tile.split_k - 1) // (DEPTH * G.tile.split_k)
    INPUT_GROUP: tl.constexpr = G.input_group if G.input_group else G.stack.columns
    HALVED: tl.constexpr = (
        UNITS == "fp8" and G.stack.element == "e4m3fn" and source.data.dtype.element_ty.is_fp8e4b8()  # type: ignore[attr-defined]
    )
    # FP8 steps are summed apart if their scales differ, or if the units' sums are short, as Hopper's are.
    STEPWISE: tl.constexpr = G.precision == "a8" and (
        G.input_group > 0 or (UNITS == "fp8" and GROUP > 0) or not FULL_SUMS
    )
    code_row = row_offsets(expert, row, "codes", G)
    if GROUP:
        scale_row = row_offsets(expert, row, "group_scale", G)
    total = tl.zeros([ROWS, TOKENS], tl.float32)
    for step in range(part * STEPS, tl.minimum((part + 1) * STEPS, (G.stack.columns + DEPTH - 1) // DEPTH)):
        first = step * DEPTH
        codes = _load_columns(stack.codes, code_row, first, 2 if G.stack.bits == 4 else 1, G, IS_WEIGHT=True)
        x = _load_columns(source.data, source_row, first, 2 if G.precision == "a4" else 1, G)
        if G.precision == "a4":
            x_exponents = _load_columns(source.scales, source_row, first, 32, G)
        if GROUP:
            scales = _load_groups(stack.group_scale, scale_row, first, SPAN, G)
        zero_points = (
            _load_groups(stack.zero_point, scale_row, first, SPAN, G) if G.stack.zero_points else None
        )
        into = tl.zeros_like(total) if STEPWISE else total

        if UNITS == "mx":
            if G.precision == "a8":
                x_exponents = tl.full([TOKENS, DEPTH // 32], 127, tl.uint8)
            into = tl.dot_scaled(
                codes, scales, "e2m1" if G.stack.bits == 4 else "e4m3",
                tl.trans(x), x_exponents, "e2m1" if G.precision == "a4" else "e4m3", into,
            )  # fmt: skip
        elif UNITS == "fp8":
            if HALVED:  # read as e4m3fnuz, a code has half its value, and negative zero is NaN
                weights = tl.where(codes == 0x80, tl.zeros_like(codes), codes).to(x.dtype, bitcast=True)
            elif G.stack.bits == 8:
                weights = codes.to(x.dtype, bitcast=True)
            else:
                weights = _decode_codes(codes, zero_points, G).to(x.dtype)
            into = tl.dot(weights, tl.trans(x), into)
            if GROUP:
                into *= _decode_scales(scales, G)
        else:
            weights = _decode_codes(codes, zero_points, G)
            if GROUP:
                weights = scale_groups(weights, _decode_scales(scales, G))
            if G.precision == "a4":
                x = scale_groups(decode_e2m1(split_nibbles(x)), decode_e8m0(x_exponents))
            elif G.precision == "a8":
                x = x.to(tl.float16)
            into = tl.dot(weights.to(tl.bfloat16), tl.trans(x.to(tl.bfloat16)), into)

        if STEPWISE:
            GROUPS: tl.constexpr = (G.stack.columns + INPUT_GROUP - 1) // INPUT_GROUP
            into = total + into * tl.load(source.scales + source_row * GROUPS + first // INPUT_GROUP)[None, :]
        total = into
    if G.precision == "a8" and not STEPWISE:
        total *= tl.load(source.scales + source_row)[None, :]
    if HALVED:
        total *= 2.0
    return total
