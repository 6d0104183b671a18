"""A lane's loads of its fragments' weights, from memory straight to registers.

A step of 128 columns is given as a pair, (start, constant distance from it), so that the loads of a round
share their address registers. Its two parts of 64 columns can be loaded apart.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.dequantize import scale_words
from briskmoe.kernels.nvidia.mma import in_place
from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import Gemm

WHOLE_STEP = gl.constexpr(2)  # in place of part 0 or 1


@gluon.constexpr_function
def step_count(gemm: Gemm) -> int:
    return (gemm.stack.columns + 127) // 128


@gluon.constexpr_function
def _scale_type(gemm: Gemm) -> gl.dtype:
    return getattr(gl, "float32" if gemm.stack.format.has_blocks else gemm.stack.scale_dtype)


@gluon.constexpr_function
def rows_apart(gemm: Gemm) -> int:
    """A lane's two rows, without a gate. In shuffled weights, only adjacent rows fill a load's sectors."""
    return 8 if gemm.stack.is_borrowed else 1


@gluon.jit
def row_of(frag: gl.tensor, lane: gl.tensor, HALF: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """Which of the matrix's rows, as they were given, a lane of the streamed GEMMs holds."""
    if G.stack.is_borrowed:
        frag = gl.minimum(frag, G.stack.rows // 16 - 1)
        row = lane // 4 + (HALF * G.stack.outputs + frag * 8 if G.stack.gated else frag * 16 + HALF * 8)
    else:
        row = _packed_row(frag, lane, HALF, G)
    return row


@gluon.jit
def _packed_row(frag: gl.tensor, lane: gl.tensor, HALF: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """In the order that the grouped GEMMs' epilogue needs. Strips past the last repeat it."""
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
    if G.stack.layout != "fragments":
        weights = [_load_in_place(stack, expert, frag, step, lane, PART, G) for frag in frags]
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
def _load_in_place(
    stack: PackedStack,
    expert: gl.tensor,
    frag: gl.tensor,
    step: gl.tuple,
    lane: gl.tensor,
    PART: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    IS_STREAMED: gl.constexpr = PART == WHOLE_STEP
    APART: gl.constexpr = rows_apart(G) if IS_STREAMED else 1
    WORDS: gl.constexpr = G.stack.bits if IS_STREAMED else G.stack.bits // 2
    row, scales = row_of(frag, lane, 0, G) if IS_STREAMED else _packed_row(frag, lane, 0, G), ()
    codes = in_place.load_codes(stack, expert, row, step, lane, PART % 2 * WORDS, WORDS, APART, G)
    if G.stack.group and PART != 1:
        scales = in_place.load_scales(stack, expert, row, step, lane, APART, G)
    return codes, scales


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
            words += ptx.load_words(address + start, None, 4, ptx.ONCE)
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
        scales = ptx.load_words(address + distance, None, WORDS, ptx.ONCE)
    return scales
