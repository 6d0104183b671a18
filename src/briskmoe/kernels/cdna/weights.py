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
from briskmoe.kernels.ops.elements import decode_e8m0


@gluon.jit
def _load_words(
    tensor: gl.tensor,
    start: gl.tensor,
    offsets: gl.tensor,
    thread: gl.tensor,
    UNIT_WORDS: gl.constexpr,
    UNITS_LEFT: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    """Only `start` has 64 bits. A wave whose unit lies past K gets zeros."""
    words, unit = tensor.to(gl.pointer_type(gl.int32), bitcast=True) + start, thread // (64 * G.waves_n)
    mask = unit < UNITS_LEFT if G.tile.split_k > UNITS_LEFT else None
    return load_masked(words, offsets + unit * UNIT_WORDS, mask, ONCE=G.path != "grouped")


@gluon.jit
def _load_codes(
    codes: gl.tensor,
    expert: gl.tensor,
    first: gl.tensor,
    unit: gl.tensor,
    UNITS_LEFT: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    """[thread, fragment, word]."""
    LAYOUT: gl.constexpr = lane_layout(G)
    WORDS: gl.constexpr = G.stack.bits  # 32 values
    FRAGMENTS: gl.constexpr = G.stack.rows // 16
    thread, word = indices(64 * G.tile.warps, 0, 3, LAYOUT), indices(WORDS, 2, 3, LAYOUT)
    fragment = thread // 64 % G.waves_n * G.fragments + indices(G.fragments, 1, 3, LAYOUT)
    if G.is_ragged:
        fragment = gl.minimum(fragment, FRAGMENTS - 1 - first // 16)
    quarter = thread // 16 % 4
    piece = quarter * (WORDS // 4) + word // 4 if G.precision == "a16" else quarter + word // 4 * 4
    start = ((expert.to(gl.int64) * FRAGMENTS + first // 16) * G.units + unit) * (64 * WORDS)
    offsets = fragment * (G.units * 64 * WORDS) + piece * 64 + thread % 16 * 4 + word % 4
    return _load_words(codes, start, offsets, thread, 64 * WORDS, UNITS_LEFT, G)


@gluon.jit
def _load_exponents(
    scales: gl.tensor,
    expert: gl.tensor,
    first: gl.tensor,
    unit: gl.tensor,
    UNITS_LEFT: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    """[thread]: a word with the E8M0 scales of four fragments."""
    QUADS: gl.constexpr = (G.stack.rows + 63) // 64
    thread = along(64 * G.tile.warps, 0, 3, lane_layout(G))
    quad = thread // 64 % G.waves_n * G.fragments // 4
    if G.is_ragged:
        quad = gl.minimum(quad, QUADS - 1 - first // 64)
    start = ((expert.to(gl.int64) * QUADS + first // 64) * G.units + unit) * 64
    return _load_words(scales, start, quad * (G.units * 64) + thread % 64, thread, 64, UNITS_LEFT, G)


@gluon.jit
def _load_block_scales(
    scales: gl.tensor, expert: gl.tensor, first: gl.tensor, unit: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """A pass meets two blocks at most: gate and up, or two in a row."""
    BLOCKS: gl.constexpr = (G.stack.outputs + 127) // 128
    if G.tile.split_k > 1:
        unit = gl.minimum(unit + along(G.tile.split_k, 0, 3, sums_layout(G)), G.units - 1)
    block = first // (128 * G.halves)
    other = block + BLOCKS if G.stack.gated else gl.minimum(block + 1, BLOCKS - 1)
    scales += expert.to(gl.int64) * (G.halves * BLOCKS * G.units)
    return gl.load(scales + block * G.units + unit), gl.load(scales + other * G.units + unit)


@gluon.jit
def load_weights(
    stack: PackedStack,
    expert: gl.tensor,
    first: gl.tensor,
    unit: gl.tensor,
    G: gl.constexpr,
    UNITS_LEFT: gl.constexpr = 8,
) -> gl.tuple:
    """The codes and scales of a pass's rows from `first` on. Waves that split K take a unit each."""
    loaded = (_load_codes(stack.codes, expert, first, unit, UNITS_LEFT, G),)
    if G.is_mx:
        loaded += (_load_exponents(stack.group_scale, expert, first, unit, UNITS_LEFT, G),)
    elif G.has_block_scales:
        loaded += _load_block_scales(stack.group_scale, expert, first, unit, G)
    return loaded


@gluon.jit
def _exponents(words: gl.tensor, first: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """[thread, fragment, 1], in the low byte."""
    LAYOUT: gl.constexpr = lane_layout(G)
    words = pin(words)
    if G.fragments < 4:
        wave = along(64 * G.tile.warps, 0, 3, LAYOUT) // 64
        skipped = wave % G.waves_n * G.fragments + (first // 16 if G.pass_n < 64 else 0)
        words >>= skipped % 4 * 8
    return spread(words, 0, 3, LAYOUT) >> indices(G.fragments, 1, 3, LAYOUT) * 8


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
        is_other = column % 2 == 1 if G.stack.gated else column // 16 % G.waves_n * G.fragments >= 8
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
            added = cdna4.mfma_scaled(x, x_scales, X, w, w_scales, W, added)
    if SCALES_SUMS:
        factors = _block_factors(weights, G) if G.has_block_scales else 1.0
        if G.stages_scales and G.input_scales == "unit":
            factors = factors * x_scales[:, None]
        added = sums + added * factors
    return added
