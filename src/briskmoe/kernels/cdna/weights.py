"""A unit of weights: from memory straight into registers, and from there into the MFMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3, cdna4

from briskmoe.kernels.cdna.instructions import halves_of, load_masked, pin, widen_scaled
from briskmoe.kernels.cdna.register_layouts import (
    along,
    indices,
    lane_layout,
    operand_layout,
    shape_of,
    spread,
    sums_layout,
)
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.ops.addressing import offset_of_column, offset_of_expert, offset_of_row
from briskmoe.kernels.ops.elements import decode_e8m0


@gluon.jit
def _load(
    tensor: gl.tensor, offsets: gl.tensor, column: gl.tensor, COLUMNS_LEFT: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    """A lane whose `column` lies past K gets zeros."""
    mask = column < COLUMNS_LEFT if 128 * G.tile.split_k > COLUMNS_LEFT else None
    return load_masked(tensor, offsets, mask, ONCE=G.path != "grouped")


@gluon.jit
def _words_of(tensor: gl.tensor) -> gl.tensor:
    return tensor.to(gl.pointer_type(gl.int32), bitcast=True)


@gluon.jit
def _locate(
    expert: gl.tensor,
    first: gl.tensor,
    unit: gl.tensor,
    thread: gl.tensor,
    fragment: gl.tensor,
    column: gl.tensor,
    TENSOR: gl.constexpr,
    G: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """In a borrowed tensor: the unit's start, which alone has 64 bits, and each lane's offset from it."""
    PER_ITEM: gl.constexpr = 8 // G.stack.bits if TENSOR == "codes" else 32
    base, lane = first // 32 * 32, thread % 16
    if G.pass_n == 16:
        fragment += first // 16 % 2
    if G.pairs_halves:
        row = fragment // 2 * 32 + lane * 2 + fragment % 2
    else:  # the rows that packing would have given this fragment
        row = fragment // 2 * 32 + lane // 4 * 8 + fragment % 2 * 4 + lane % 4
    if G.is_ragged:
        row = gl.minimum(row, G.stack.rows - 1 - base)
    start = offset_of_row(base, TENSOR, G) + offset_of_column(unit * (128 // PER_ITEM), TENSOR, G)
    offsets = offset_of_row(row, TENSOR, G) + offset_of_column(column // PER_ITEM, TENSOR, G)
    return offset_of_expert(expert, TENSOR, G) + start, offsets


@gluon.jit
def _load_codes(
    codes: gl.tensor,
    expert: gl.tensor,
    first: gl.tensor,
    unit: gl.tensor,
    COLUMNS_LEFT: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    """[thread, fragment, word]."""
    LAYOUT: gl.constexpr = lane_layout(G)
    WORDS: gl.constexpr = G.stack.bits  # 32 values
    FRAGMENTS: gl.constexpr = G.stack.rows // 16
    thread, word = indices(64 * G.tile.warps, 0, 3, LAYOUT), indices(WORDS, 2, 3, LAYOUT)
    fragment = thread // 64 % G.waves_n * G.fragments + indices(G.fragments, 1, 3, LAYOUT)
    quarter = thread // 16 % 4
    piece = quarter * (WORDS // 4) + word // 4 if G.precision == "a16" else quarter + word // 4 * 4
    piece += thread // (64 * G.waves_n) * WORDS
    column = piece * (128 // WORDS)
    if G.stack.is_borrowed:
        start, offsets = _locate(expert, first, unit, thread, fragment, column, "codes", G)
        words, offsets = _words_of(codes) + (start >> 4) * 4, (offsets >> 4) * 4  # visibly aligned
    else:
        if G.is_ragged:
            fragment = gl.minimum(fragment, FRAGMENTS - 1 - first // 16)
        start = ((expert.to(gl.int64) * FRAGMENTS + first // 16) * G.units + unit) * (64 * WORDS)
        words, offsets = (
            _words_of(codes) + start,
            fragment * (G.units * 64 * WORDS) + piece * 64 + thread % 16 * 4,
        )
    return _load(words, offsets + word % 4, column, COLUMNS_LEFT, G)


@gluon.jit
def _load_exponents(
    scales: gl.tensor,
    expert: gl.tensor,
    first: gl.tensor,
    unit: gl.tensor,
    COLUMNS_LEFT: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    """[thread]: a word with the E8M0 scales of four fragments. If they are borrowed, [thread, fragment]."""
    QUADS: gl.constexpr = (G.stack.rows + 63) // 64
    LAYOUT: gl.constexpr = gl.SliceLayout(2, lane_layout(G))
    thread = along(64 * G.tile.warps, 0, 2, LAYOUT)
    fragment, own_unit = thread // 64 % G.waves_n * G.fragments, thread // (64 * G.waves_n)
    column = own_unit * 128 + thread // 16 % 4 * 32
    if G.stack.is_borrowed:
        fragments, columns = fragment[:, None] + indices(G.fragments, 1, 2, LAYOUT), column[:, None]
        start, offsets = _locate(expert, first, unit, thread[:, None], fragments, columns, "group_scale", G)
        loaded = _load(scales + start, offsets, columns, COLUMNS_LEFT, G).to(gl.int32)
    else:
        quad = fragment // 4
        if G.is_ragged:
            quad = gl.minimum(quad, QUADS - 1 - first // 64)
        start = ((expert.to(gl.int64) * QUADS + first // 64) * G.units + unit) * 64
        offsets = (quad * G.units + own_unit) * 64 + thread % 64
        loaded = _load(_words_of(scales) + start, offsets, column, COLUMNS_LEFT, G)
    return loaded


@gluon.jit
def _load_block_scales(
    scales: gl.tensor, expert: gl.tensor, first: gl.tensor, unit: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """A pass meets two blocks at most: gate and up, or two in a row."""
    if G.tile.split_k > 1:
        unit = gl.minimum(unit + along(G.tile.split_k, 0, 3, sums_layout(G)), G.units - 1)
    other = first + 1 if G.stack.gated else gl.minimum(first + 128, G.stack.rows - 1)
    scales += offset_of_expert(expert, "group_scale", G)
    column = offset_of_column(unit, "group_scale", G)
    return (
        gl.load(scales + offset_of_row(first, "group_scale", G) + column),
        gl.load(scales + offset_of_row(other, "group_scale", G) + column),
    )


@gluon.jit
def load_weights(
    stack: PackedStack,
    expert: gl.tensor,
    first: gl.tensor,
    unit: gl.tensor,
    G: gl.constexpr,
    COLUMNS_LEFT: gl.constexpr = 1 << 20,
) -> gl.tuple:
    """The codes and scales of a pass's rows from `first` on. Waves that split K take a unit each."""
    loaded = (_load_codes(stack.codes, expert, first, unit, COLUMNS_LEFT, G),)
    if G.is_mx:
        loaded += (_load_exponents(stack.group_scale, expert, first, unit, COLUMNS_LEFT, G),)
    elif G.has_block_scales:
        loaded += _load_block_scales(stack.group_scale, expert, first, unit, G)
    return loaded


@gluon.jit
def _exponents(words: gl.tensor, first: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """[thread, fragment, 1], in the low byte."""
    LAYOUT: gl.constexpr = lane_layout(G)
    words = pin(words)
    if G.stack.is_borrowed:
        exponents = gl.expand_dims(words, 2)
    else:
        if G.fragments < 4:
            wave = along(64 * G.tile.warps, 0, 3, LAYOUT) // 64
            skipped = wave % G.waves_n * G.fragments + (first // 16 if G.pass_n < 64 else 0)
            words >>= skipped % 4 * 8
        exponents = spread(words, 0, 3, LAYOUT) >> indices(G.fragments, 1, 3, LAYOUT) * 8
    return exponents


@gluon.jit
def _as_operand(items: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """[thread, fragment, ...] as [K, N]. Nothing moves."""
    DEPTH: gl.constexpr = items.numel // (G.tile.split_k * G.pass_n)
    RUN: gl.constexpr = 32 if G.precision == "a16" else 16
    parts = items.reshape([G.tile.split_k, G.waves_n, 4, 16, G.fragments, DEPTH // 4 // RUN, RUN])
    matrix = parts.permute(0, 5, 2, 6, 4, 1, 3).reshape(shape_of(G, DEPTH, G.pass_n))
    return gl.convert_layout(matrix, operand_layout(G, 1), assert_trivial=True)


@gluon.jit
def _scale_operand(exponents: gl.tensor, G: gl.constexpr) -> gl.tensor:
    matrix = exponents.to(gl.uint8).reshape([G.waves_n, 4, 16, G.fragments]).permute(3, 0, 2, 1)
    LAYOUT: gl.constexpr = cdna4.get_mfma_scale_layout(operand_layout(G, 1), [G.pass_n, 4])
    return gl.convert_layout(matrix.reshape([G.pass_n, 4]), LAYOUT, assert_trivial=True)


@gluon.jit
def _block_factor(scale: gl.tensor, G: gl.constexpr) -> gl.tensor:
    factor = decode_e8m0(pin(scale.to(gl.int32))) if G.stack.scale_dtype == "uint8" else pin(scale)
    return spread(factor, 0, 3, sums_layout(G)) if G.tile.split_k > 1 else factor


@gluon.jit
def _block_factors(weights: gl.tuple, G: gl.constexpr) -> gl.tensor:
    factors = _block_factor(weights[1], G)
    if G.stack.gated or G.pass_n > 128:
        RANK: gl.constexpr = 3 if G.tile.split_k > 1 else 2
        column = indices(G.pass_n, RANK - 1, RANK, sums_layout(G))
        if G.stack.gated:
            is_other = column // (16 * G.waves_n if G.pairs_halves else 1) % 2 == 1
        else:
            is_other = column // 16 % G.waves_n * G.fragments >= 8
        factors = gl.where(is_other, _block_factor(weights[2], G), factors)
    return factors


@gluon.jit
def multiply(
    sums: gl.tensor,
    x: gl.tensor,
    x_scales: gl.tensor,
    weights: gl.tuple,
    first: gl.tensor,
    G: gl.constexpr,
) -> gl.tensor:
    """Add one unit. Column (fragment × waves + wave) × 16 + i of `sums` is row i of a wave's fragment."""
    FP8: gl.constexpr = gl.float8e4b8 if G.arch == "gfx942" else gl.float8e4nv
    SCALES_SUMS: gl.constexpr = G.has_block_scales or (G.stages_scales and G.input_scales == "unit")
    added = gl.zeros_like(sums) if SCALES_SUMS else sums
    # Unless it is pinned, a later unit's arithmetic moves up, and waits for that unit's load too early.
    codes = pin(weights[0]) if G.precision == "a16" else weights[0]
    if G.is_halved and G.stack.is_borrowed:  # negative zero would be NaN, so a zero loses its sign
        codes &= (codes & 0x7F7F7F7F) + 0x7F7F7F7F | 0x7F7F7F7F
    if G.precision == "a16" and G.is_mx:
        scales = (_exponents(weights[1], first, G) & 255) << 23
        w = _as_operand(halves_of(widen_scaled(codes, scales, G.stack.bits)), G)
        added = cdna4.mfma(x.to(gl.bfloat16), w.to(gl.bfloat16, bitcast=True), added)
    else:
        w = _as_operand(halves_of(halves_of(codes)), G)
        if G.precision == "a16" or G.arch == "gfx942":
            added = cdna3.mfma(x, w.to(FP8, bitcast=True).to(x.dtype), added)
        else:
            w_scales = _scale_operand(_exponents(weights[1], first, G), G) if G.is_mx else None
            X: gl.constexpr = "e2m1" if G.precision == "a4" else "e4m3"
            W: gl.constexpr = "e2m1" if G.stack.bits == 4 else "e4m3"
            added = cdna4.mfma_scaled(
                x, x_scales if G.input_scales == "mx" else None, X, w, w_scales, W, added
            )
    if SCALES_SUMS:
        factors = _block_factors(weights, G) if G.has_block_scales else 1.0
        if G.stages_scales and G.input_scales == "unit":
            factors = factors * x_scales[:, None]
        added = sums + added * factors
    return added
