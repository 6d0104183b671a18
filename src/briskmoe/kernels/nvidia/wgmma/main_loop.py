"""The steps of a consumer's tile. Each warp decodes one fragment while the tensor cores have the other.

A fragment is (its accumulators, the scale of each half that they are relative to).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.wgmma import limits, token_ring
from briskmoe.kernels.nvidia.wgmma.instructions import UNIT, as_unit, await_products, start_multiplying
from briskmoe.kernels.nvidia.wgmma.operand import LANES, block_scales, decode_frag, load_frag
from briskmoe.kernels.nvidia.wgmma.pipeline import Pipeline, advance, await_filled, k_steps, previous
from briskmoe.kernels.runtime.gluon_names import barrier
from briskmoe.specs import Gemm

_WIDEST = gl.constexpr(limits.BLOCK_MS[-1])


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
def for_each_row(halves: gl.tuple) -> gl.tensor:
    """A value for each half of a fragment, as a unit of accumulators."""
    upper, lower = [gl.broadcast(each, gl.zeros([4, 8, 4], gl.float32, LANES))[0] for each in halves]
    return as_unit((upper, upper, lower, lower, upper, upper, lower, lower))


@gluon.jit
def _empty_frag(WIDTH: gl.constexpr) -> gl.tuple:
    one, accumulators = gl.full([4, 1, 1], 1.0, gl.float32, LANES), ()
    for _ in gl.static_range(WIDTH // 16):
        accumulators += (gl.zeros([4, 32, 8], gl.float32, UNIT),)
    return accumulators, (one, one)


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
        scales = block_scales(pipeline, stage, FRAG, CONSUMER, G)
        ratios = for_each_row((unit[0] / scales[0], unit[1] / scales[1]))
        frag = ([each * ratios for each in accumulators], scales)
    return frag


@gluon.jit
def multiply_tile(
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
    STEPS: gl.constexpr = k_steps(G)
    PARTS: gl.constexpr = token_ring.part_count(G)
    empty = _empty_frag(WIDTH)
    decoded = decode_frag(load_frag(pipeline, stage, 0, 0, CONSUMER, G), 0, G)
    first, second = _in_units_of_step(empty, pipeline, stage, 0, CONSUMER, G), empty
    second_pending = empty[0]
    for step in range(STEPS):
        following, following_phase = advance(stage, phase, G)
        has_next = step < STEPS - 1
        for part in gl.static_range(PARTS):
            if AHEAD:
                loaded = load_frag(pipeline, stage, 1, part, CONSUMER, G)
            tokens = token_ring.address_of(stage, part, G)
            first_pending = start_multiplying(decoded, tokens, first[0], G)
            if AHEAD and part + 1 < PARTS:
                ahead = load_frag(pipeline, stage, 0, part + 1, CONSUMER, G)
            ptx.keep_order()
            if part > 0 or not DRAINS:
                second = (await_products(second_pending, 1), second[1])
            if STEPS > 1 and not RELEASES_EARLY and part == (PARTS - 1 if AHEAD else 0):
                release(pipeline, previous(stage, G), step > 0)
            if STEPS > 1 and AHEAD and part + 1 == PARTS:  # the last step loads its own stage, for nothing
                await_filled(pipeline, following, following_phase, has_next)
                ahead = load_frag(pipeline, gl.where(has_next, following, stage), 0, 0, CONSUMER, G)
            if part == 0:
                second = _in_units_of_step(second, pipeline, stage, 1, CONSUMER, G)
            if not AHEAD:
                loaded = load_frag(pipeline, stage, 1, part, CONSUMER, G)
            second_pending = start_multiplying(decode_frag(loaded, part, G), tokens, second[0], G)
            first = (await_products(first_pending, 1), first[1])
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
            second = (await_products(second_pending, 0), second[1])
        if STEPS > 1 and RELEASES_EARLY:
            release(pipeline, stage, has_next)
        stage, phase = following, following_phase
    if not DRAINS:
        second = (await_products(second_pending, 0), second[1])
        ptx.keep_order()
    return first, second, stage, phase
