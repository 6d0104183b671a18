"""The steps of a consumer's tile. Each warp decodes one fragment while the tensor cores have the other.

A fragment is (its accumulators for each piece of the tile, the scale that they are relative to).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.wgmma import limits
from briskmoe.kernels.nvidia.wgmma.operand import as_matrix, block_scales, decode_frag, load_frag
from briskmoe.kernels.nvidia.wgmma.pipeline import (
    Pipeline,
    advance,
    await_filled,
    k_steps,
    piece_count,
    piece_size,
    piece_start,
    previous,
    rows_of,
)
from briskmoe.kernels.runtime.gluon_names import barrier
from briskmoe.specs import Gemm

_WIDEST = gl.constexpr(limits.BLOCK_MS[-1])


@gluon.constexpr_function
def _parts(gemm: Gemm) -> int:
    return gemm.tile.block_k // (128 if gemm.precision == "a8" else 64)


@gluon.constexpr_function
def _is_full(gemm: Gemm, width: int) -> bool:
    """Whether decoding to 16 bits leaves no register to spare."""
    return width == _WIDEST.value and gemm.precision == "a16" and gemm.stack.bits < 16


@gluon.constexpr_function
def _drains(gemm: Gemm, width: int) -> bool:
    """Whether each step waits for all its MMAs, because ptxas would otherwise serialize them.

    It does if accumulators are rescaled. A width that does not wait also takes 16 registers from the others.
    """
    block_m = gemm.tile.block_m
    rescales = gemm.stack.format.has_blocks and gemm.precision == "a8"
    return rescales or _is_full(gemm, block_m) or (block_m > 128 and width < block_m)


@gluon.jit
def times_rows(accumulators: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return (
        accumulators
        * gl.convert_layout(factors, gl.SliceLayout(1, accumulators.type.layout), assert_trivial=True)[
            :, None
        ]
    )


@gluon.jit
def piece_of(
    buffers: gl.tuple, stage: gl.tensor, WIDTH: gl.constexpr, PIECE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return rows_of(buffers, stage, piece_start(WIDTH, PIECE), piece_size(WIDTH, PIECE))


@gluon.jit
def _start_mmas(
    weights: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    accumulators: gl.tuple,
    WIDTH: gl.constexpr,
    PART: gl.constexpr,
) -> gl.tuple:
    COLUMNS: gl.constexpr = weights.shape[1]
    pending = ()
    for piece in gl.static_range(len(accumulators)):
        a = gl.convert_layout(
            weights, gl.DotOperandLayout(0, accumulators[piece].type.layout, COLUMNS // 32), True
        )
        b = piece_of(pipeline.tokens, stage, WIDTH, piece).slice(PART * COLUMNS, COLUMNS, 1).permute((1, 0))
        pending += (warpgroup_mma(a, b, accumulators[piece], is_async=True),)
    return pending


@gluon.jit
def _await_accumulators(pending: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    """`LATER` MMAs were started after these, and may go on."""
    if len(pending) == 1:
        accumulators = (warpgroup_mma_wait(LATER, deps=pending),)
    else:
        accumulators = warpgroup_mma_wait(LATER, deps=pending)
    return accumulators


@gluon.jit
def release(pipeline: Pipeline, stage: gl.tensor, is_held: gl.tensor) -> None:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(pipeline.emptied.index(stage), pred=is_held)


@gluon.jit
def _in_units_of_step(
    frag: gl.tuple,
    pipeline: Pipeline,
    stage: gl.tensor,
    FRAG: gl.constexpr,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """FP8 accumulators are kept in units of the latest block's scale, which saves a second accumulator."""
    accumulators, unit = frag
    if G.stack.format.has_blocks and G.precision == "a8":
        scale = gl.convert_layout(block_scales(pipeline, stage, FRAG, CONSUMER, G), unit.type.layout, True)
        frag = ([times_rows(piece, unit / scale) for piece in accumulators], scale)
    return frag


@gluon.jit
def multiply_tile(
    empty: gl.tuple,
    pipeline: Pipeline,
    stage: gl.tensor,
    phase: gl.tensor,
    WIDTH: gl.constexpr,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """Both fragments, and the next stage and phase. The first stage is filled; the last is not released."""
    # 4-bit weights are bound by decoding, so their loads and barriers go where decoding does not wait.
    # Wider weights leave no registers to load ahead, and few stages, so each is released early.
    AHEAD: gl.constexpr = G.stack.bits == 4 and not _is_full(G, WIDTH)
    DRAINS: gl.constexpr = _drains(G, WIDTH)
    RELEASES_EARLY: gl.constexpr = DRAINS and not AHEAD
    PIECES: gl.constexpr = piece_count(WIDTH)
    STEPS: gl.constexpr = k_steps(G)
    PARTS: gl.constexpr = _parts(G)
    decoded = decode_frag(load_frag(pipeline, stage, 0, 0, CONSUMER, G), 0, G)
    first, second = _in_units_of_step(empty, pipeline, stage, 0, CONSUMER, G), empty
    second_pending = [warpgroup_mma_init(each) for each in empty[0]]
    for step in range(STEPS):
        following, following_phase = advance(stage, phase, G)
        has_next = step < STEPS - 1
        for part in gl.static_range(PARTS):
            if AHEAD:
                loaded = load_frag(pipeline, stage, 1, part, CONSUMER, G)
            first_pending = _start_mmas(as_matrix(decoded, G), pipeline, stage, first[0], WIDTH, part)
            if AHEAD and part + 1 < PARTS:
                ahead = load_frag(pipeline, stage, 0, part + 1, CONSUMER, G)
            ptx.keep_order()
            if part > 0 or not DRAINS:
                second = (_await_accumulators(second_pending, PIECES), second[1])
            if STEPS > 1 and not RELEASES_EARLY and part == (PARTS - 1 if AHEAD else 0):
                release(pipeline, previous(stage, G), step > 0)
            if STEPS > 1 and AHEAD and part + 1 == PARTS:  # the last step loads its own stage, for nothing
                await_filled(pipeline, following, following_phase, has_next)
                ahead = load_frag(pipeline, gl.where(has_next, following, stage), 0, 0, CONSUMER, G)
            if part == 0:
                second = _in_units_of_step(second, pipeline, stage, 1, CONSUMER, G)
            if not AHEAD:
                loaded = load_frag(pipeline, stage, 1, part, CONSUMER, G)
            weights = as_matrix(decode_frag(loaded, part, G), G)
            second_pending = _start_mmas(weights, pipeline, stage, second[0], WIDTH, part)
            first = (_await_accumulators(first_pending, PIECES), first[1])
            if part + 1 < PARTS:
                decoded = decode_frag(
                    ahead if AHEAD else load_frag(pipeline, stage, 0, part + 1, CONSUMER, G), part + 1, G
                )
        if STEPS > 1 and has_next:
            if AHEAD:
                decoded = decode_frag(ahead, 0, G)
            else:
                await_filled(pipeline, following, following_phase)
                decoded = decode_frag(load_frag(pipeline, following, 0, 0, CONSUMER, G), 0, G)
                first = _in_units_of_step(first, pipeline, following, 0, CONSUMER, G)
        if DRAINS:
            ptx.keep_order()
            second = (_await_accumulators(second_pending, 0), second[1])
        if STEPS > 1 and RELEASES_EARLY:
            release(pipeline, stage, has_next)
        stage, phase = following, following_phase
    if not DRAINS:
        second = (_await_accumulators(second_pending, 0), second[1])
        ptx.keep_order()
    return first, second, stage, phase
