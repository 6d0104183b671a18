"""From a pass's sums to the intermediate, or to the slots' results. It stores straight from registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3

from briskmoe.kernels.cdna.instructions import (
    TRUNCATION_GAIN,
    load_masked,
    pin,
    round_to_bf16,
    truncate_to_bf16,
)
from briskmoe.kernels.cdna.register_layouts import indices, results_layout, spread
from briskmoe.kernels.operands import Activations, PackedStack
from briskmoe.kernels.ops.activation import activate
from briskmoe.kernels.ops.addressing import offset_of_expert
from briskmoe.kernels.ops.elements import decode_e8m0, encode_fp8, encode_mxfp4, fp8_scale


@gluon.jit
def _in_row_order(sums: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """Undoes the layout's shuffle of 32 rows, which leaves a lane with 8 adjacent ones. Nothing moves."""
    M: gl.constexpr = G.tile.block_m
    if G.fragments > 1:
        parts = sums.reshape([M, G.fragments // 2, 2, G.waves_n, 4, 4])
        parts = parts.permute(0, 3, 1, 4, 5, 2) if G.pairs_halves else parts.permute(0, 3, 1, 4, 2, 5)
        sums = parts.reshape([M, G.pass_n])
    return gl.convert_layout(sums, results_layout(G), assert_trivial=True)


@gluon.jit
def _columns(first: gl.tensor, G: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The outputs of a pass: a scalar start, and [1, outputs] offsets from it."""
    offsets = indices(G.pass_n // G.halves, 1, 2, results_layout(G, G.halves))
    if G.fragments == 1:  # half of a shuffled 32 rows
        RUN: gl.constexpr = 4 // G.halves
        fragment = offsets // (4 * RUN) + first // 16 % 2
        offsets = (fragment // 2 * 8 + offsets // RUN % 4 * 2 + fragment % 2) * RUN + offsets % RUN
    return gl.multiple_of(first // 32 * (32 // G.halves), 16), offsets


@gluon.jit
def _load_by_output(
    table: gl.tensor, expert: gl.tensor, first: gl.tensor, TENSOR: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """A pass's row scales or biases, for gate and for up."""
    HALVES: gl.constexpr = G.halves
    WHERE: gl.constexpr = getattr(G.stack.where, TENSOR)
    start, offsets = _columns(first, G)
    table += offset_of_expert(expert, TENSOR, G) + start * WHERE.row.strides[0]
    entries = ()
    for half in gl.static_range(HALVES):
        mask = offsets < G.stack.outputs - start if G.is_ragged else None
        entries += (load_masked(table + half * WHERE.half, offsets * WHERE.row.strides[0], mask),)
    return entries


@gluon.jit
def load_row_terms(stack: PackedStack, expert: gl.tensor, first: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """A pass's row scales and then its biases, as far as the stack has them."""
    terms = ()
    if stack.row_scale is not None:
        terms += _load_by_output(stack.row_scale, expert, first, "row_scale", G)
    if stack.bias is not None:
        terms += _load_by_output(stack.bias, expert, first, "bias", G)
    return terms


@gluon.jit
def by_token(vector: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return spread(vector, 0, 2, results_layout(G, G.halves))


@gluon.jit
def _store(
    matrix: gl.tensor,
    values: gl.tensor,
    rows: gl.tensor,
    start: gl.tensor,
    offsets: gl.tensor,
    WIDTH: gl.constexpr,
    G: gl.constexpr,
) -> None:
    """Into a matrix that is `WIDTH` wide. A row of -1 does not exist."""
    LAYOUT: gl.constexpr = values.type.layout
    rows = spread(rows, 0, 2, LAYOUT)
    mask = rows >= 0
    if G.is_ragged:
        mask = mask & (offsets < WIDTH - start)
    cdna3.buffer_store(values.to(matrix.dtype.element_ty), matrix + start, rows * WIDTH + offsets, mask)


@gluon.jit
def _store_narrower(
    matrix: gl.tensor,
    values: gl.tensor,
    rows: gl.tensor,
    start: gl.tensor,
    PER_ITEM: gl.constexpr,
    G: gl.constexpr,
) -> None:
    """Items that stand for `PER_ITEM` outputs each."""
    LAYOUT: gl.constexpr = values.type.layout
    offsets = indices(values.shape[1], 1, 2, LAYOUT)
    # Rows of scales are padded to whole units.
    COLUMNS: gl.constexpr = G.stack.outputs if PER_ITEM < 32 else (G.stack.outputs + 127) // 128 * 128
    WIDTH: gl.constexpr = COLUMNS // PER_ITEM
    _store(matrix, values, rows, start // PER_ITEM, offsets, WIDTH, G)


@gluon.jit
def _encode_mxfp8(values: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Codes, and an exponent for each 32, which is rounded up."""
    groups = values.reshape([values.shape[0], values.shape[1] // 32, 32])
    # As integers, so that a NaN is the largest. 448 is 1.75 × 2⁸, so a mantissa above 1.75 carries.
    largest = gl.minimum(gl.max(groups.to(gl.int32, bitcast=True) & 0x7FFFFFFF, 2), 0x7F800000)
    exponents = gl.maximum(((largest + 0x1FFFFF) >> 23) - 8, 1)
    codes = (groups * decode_e8m0(254 - exponents)[:, :, None]).reshape(values.shape).to(gl.float8e4nv)
    exponents = gl.where(largest == 0x7F800000, 255, exponents)
    return gl.convert_layout(codes, values.type.layout, assert_trivial=True), exponents


@gluon.jit
def _store_quantized(
    out: Activations,
    hidden: gl.tensor,
    rows: gl.tensor,
    first: gl.tensor,
    fixed_scale: gl.tensor,
    G: gl.constexpr,
) -> None:
    start, offsets = _columns(first, G)
    if G.is_ragged:
        hidden = gl.where(offsets < G.stack.outputs - start, hidden, 0.0)
    if G.output_precision == "a4":
        codes, exponents = encode_mxfp4(hidden)
        _store_narrower(out.data, codes, rows, start, 2, G)
        _store_narrower(out.scales, exponents, rows, start, 32, G)
    else:
        FP8: gl.constexpr = out.data.dtype.element_ty  # type: ignore[attr-defined]
        if G.output_scales == "mx":
            codes, exponents = _encode_mxfp8(hidden)
            _store_narrower(out.scales, exponents, rows, start, 32, G)
        elif G.output_scales == "unit":
            scale = fp8_scale(gl.max(gl.abs(hidden), 1), FP8)
            codes = encode_fp8(hidden, scale, FP8, VIA_FP16=False)
            _store_narrower(out.scales, scale[:, None], rows, start, 128, G)
        else:
            scale = gl.full([G.tile.block_m], 0, gl.float32, gl.SliceLayout(1, hidden.type.layout))
            codes = encode_fp8(hidden, scale + gl.load(fixed_scale), FP8, VIA_FP16=False)
        _store(out.data, codes, rows, start, offsets, G.stack.outputs, G)


@gluon.jit
def finish(
    sums: gl.tensor,
    row_terms: gl.tuple,
    token_scales: gl.tensor,
    stack: PackedStack,
    G: gl.constexpr,
) -> gl.tensor:
    """[tokens, outputs] with scales, bias and activation applied. `token_scales` may be None."""
    HALVES: gl.constexpr = G.halves
    sums = _in_row_order(sums, G)
    if G.stack.gated:
        halves = gl.split(sums.reshape([G.tile.block_m, G.pass_n // 2, 2]))
    else:
        halves = (sums,)
    if G.is_epilogue_bound:
        GAIN: gl.constexpr = TRUNCATION_GAIN * (2.0 if G.is_halved else 1.0)
        if stack.row_scale is None:
            token_scales = GAIN
        else:  # pinned, or the product would follow the load at once, and wait for it
            row_terms, token_scales = (pin(row_terms[0]) * GAIN,), None
    elif G.is_halved:
        token_scales = 2.0 if token_scales is None else by_token(token_scales * 2.0, G)
    elif token_scales is not None:
        token_scales = by_token(token_scales, G)
    results = ()
    for half in gl.static_range(HALVES):
        z = gl.convert_layout(halves[half], results_layout(G, HALVES), assert_trivial=True)
        if stack.row_scale is not None:
            z *= row_terms[half]
        if token_scales is not None:
            z *= token_scales
        if stack.bias is not None:
            z += row_terms[half if stack.row_scale is None else HALVES + half].to(gl.float32)
        results += (z,)
    if G.role == "up":
        z = activate(results[0], results[1] if G.stack.gated else None, G)
    return z


@gluon.jit
def store(
    out: Activations,
    values: gl.tensor,
    rows: gl.tensor,
    first: gl.tensor,
    fixed_scale: gl.tensor,
    G: gl.constexpr,
) -> None:
    start, offsets = _columns(first, G)
    if G.output_precision == "a16":
        if G.arch == "gfx942" and out.data.dtype.element_ty.is_bf16():  # type: ignore[attr-defined]
            values = truncate_to_bf16(values) if G.is_epilogue_bound else round_to_bf16(values)
        _store(out.data, values, rows, start, offsets, G.stack.outputs, G)
    elif G.output_precision == "sum":
        rows = by_token(rows, G)
        mask = (rows >= 0) & (offsets < G.stack.outputs - start)
        cdna3.buffer_atomic_add(
            out.data + start, rows * G.stack.outputs + offsets, values, mask, sem="relaxed"
        )
    else:
        _store_quantized(out, values, rows, first, fixed_scale, G)
