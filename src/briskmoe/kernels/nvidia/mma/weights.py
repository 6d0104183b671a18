"""A lane's loads of its fragments' weights, from memory straight to registers.

A step of 128 columns is given as a pair, (start, constant distance from it), so that the loads of a round
share their address registers. Its two parts of 64 columns can be loaded apart.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.dequantize import scale_words
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.ops.elements import decode_e8m0
from briskmoe.specs import Gemm

WHOLE_STEP = gl.constexpr(2)  # in place of part 0 or 1


@gluon.constexpr_function
def step_count(gemm: Gemm) -> int:
    return (gemm.stack.columns + 127) // 128


@gluon.constexpr_function
def _scale_type(gemm: Gemm) -> gl.dtype:
    return getattr(gl, "float32" if gemm.stack.format.has_blocks else gemm.stack.scale_dtype)


@gluon.jit
def row_of(frag: gl.tensor, lane: gl.tensor, HALF: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """Which of the matrix's rows, as they were given, the lane holds. Strips past the last repeat it."""
    frag = gl.minimum(frag, (G.stack.rows + 31) // 32 * 2 - 1)
    if G.stack.gated:
        row = HALF * G.stack.outputs + frag // 2 * 16 + lane // 4 * 2 + frag % 2
    else:
        row = frag // 2 * 32 + lane // 4 * 4 + frag % 2 * 2 + HALF
    return row


@gluon.jit
def load_weights(
    stack: PackedStack,
    expert: gl.tensor,
    frags: gl.tuple,
    step: gl.tuple,
    lane: gl.tensor,
    PART: gl.constexpr,
    OWN_SCALES: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """For each of some adjacent fragments, the lane's words of codes, and the step's scales unless in part 1.

    With `OWN_SCALES`, lane q gets only those of group q, as numbers.
    """
    if G.stack.layout == "rows":
        weights = [_load_rows(stack, row_of(frag, lane, 0, G), step, lane, G) for frag in frags]
    else:
        # Fragments at constant distances share their address registers, as steps do.
        TOTAL: gl.constexpr = G.stack.rows // 16
        ARE_WHOLE: gl.constexpr = TOTAL % len(frags) == 0
        first, weights = gl.minimum(frags[0], TOTAL - (len(frags) if ARE_WHOLE else 1)), ()
        for index in gl.static_range(len(frags)):
            frag = first, index if ARE_WHOLE else gl.minimum(index, TOTAL - 1 - first)
            codes, scales = _load_codes(stack, expert, frag, step, lane, PART, G), ()
            if G.stack.group and PART != 1:
                scales = _load_scales(stack, expert, frag, step, lane, OWN_SCALES, G)
            weights += ((codes, scales),)
    return weights


@gluon.jit
def _load_codes(
    stack: PackedStack,
    expert: gl.tensor,
    frag: gl.tuple,
    step: gl.tuple,
    lane: gl.tensor,
    PART: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    STEP_WORDS: gl.constexpr = 64 * G.stack.bits
    FRAG_WORDS: gl.constexpr = step_count(G) * STEP_WORDS
    address = stack.codes + (expert * (G.stack.rows // 16) + frag[0]).to(gl.int64) * FRAG_WORDS
    address = address + (step[0] * STEP_WORDS + lane * 4) + (frag[1] * FRAG_WORDS + step[1] * STEP_WORDS)
    words = ()
    for start in gl.static_range(0, STEP_WORDS, 128):
        if PART == WHOLE_STEP or 2 * start // STEP_WORDS == PART:
            words += ptx.load_words(address + start, None, 4, True)
    return words


@gluon.jit
def _load_scales(
    stack: PackedStack,
    expert: gl.tensor,
    frag: gl.tuple,
    step: gl.tuple,
    lane: gl.tensor,
    OWN_SCALES: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    WORDS: gl.constexpr = scale_words(G.stack)
    ROWS: gl.constexpr = 1 if G.stack.format.has_blocks else 8  # of a fragment's half, that have their own
    STEP_WORDS: gl.constexpr = G.stack.rows // 16 * ROWS * WORDS
    address = stack.group_scale + (expert * step_count(G) + step[0]).to(gl.int64) * STEP_WORDS
    address += (frag[0] * ROWS + lane // 4 % ROWS) * WORDS
    distance = step[1] * STEP_WORDS + frag[1] * (ROWS * WORDS)
    if OWN_SCALES:
        GROUPS: gl.constexpr = 128 // min(G.stack.group, 128)
        own = address.to(gl.pointer_type(_scale_type(G))) + lane % 4 * GROUPS // 4
        own += distance // WORDS * (2 * GROUPS)
        scales = (gl.load(own), gl.load(own + GROUPS))
    else:
        scales = ptx.load_words(address + distance, None, WORDS, True)
    return scales


@gluon.jit
def _load_rows(
    stack: PackedStack, row: gl.tensor, step: gl.tuple, lane: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """As `load_weights`, from a row-major FP8 matrix."""
    K: gl.constexpr = G.stack.columns
    start = step[0] * 128 + lane % 4 * 16
    words, scales = (), ()
    for part in gl.static_range(2):
        distance = step[1] * 128 + part * 64
        distance = gl.minimum(distance, K - 16 - start) if K % 128 else distance
        top = (stack.codes + row.to(gl.int64) * K + start + distance).to(gl.pointer_type(gl.int32))
        upper, lower = ptx.load_words(top, None, 4, True), ptx.load_words(top + K // 4, None, 4, True)
        for index in gl.static_range(4):
            words += (upper[index], lower[index])
    if G.stack.group:
        scale = gl.load(stack.group_scale + (row // 128 * step_count(G) + step[0]) + step[1])
        scale = decode_e8m0(scale) if G.stack.scale_dtype == "uint8" else scale
        scales = (scale, scale)
    return words, scales


@gluon.jit
def prefetch_rows(
    stack: PackedStack, frag: gl.tensor, part: gl.tensor, lane: gl.tensor, G: gl.constexpr
) -> None:
    """Brings the first round of a row-major fragment into L2. More would hold up the preceding kernel."""
    SIZE: gl.constexpr = min(G.stack.columns, 128 * G.tile.stages * G.tile.split_k)
    row = (row_of(frag, lane, 0, G) + lane % 2).to(gl.int64)
    is_mine = (lane // 4 % G.tile.split_k == part) & (lane % 4 < 2)
    ptx.prefetch_bytes(stack.codes + row * G.stack.columns, SIZE, is_mine)
