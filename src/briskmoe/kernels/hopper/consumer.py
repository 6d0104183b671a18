"""A warp group that multiplies 128 of a tile's rows, for one tile after another."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.hopper import limits, ptx, work
from briskmoe.kernels.hopper.epilogue import by_token, scale_results, store_results
from briskmoe.kernels.hopper.ring import Ring, await_filled, piece_count, piece_size, piece_start, previous
from briskmoe.kernels.hopper.steps import multiply_tile, piece_of, release, times_rows
from briskmoe.kernels.operands import Order, PackedStack
from briskmoe.specs import Gemm

_tile_widths = gluon.constexpr_function(limits.tile_widths)


@gluon.constexpr_function
def _mma_layout(tokens: int, gemm: Gemm) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 32 if gemm.precision == "a8" else 16])


@gluon.constexpr_function
def _width(gemm: Gemm, number: int) -> int:
    """Counted from 1, with a zero before the narrowest."""
    return (0, *_tile_widths(gemm.tile.block_m))[number]


@gluon.jit
def _run_tile(
    operands: gl.tuple,
    tile: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    WIDTH: gl.constexpr,
    SIDE: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    ring, stack, weights, order, out = operands
    # A no-op that makes each width compute its own descriptors. ptxas 12 miscompiles shared ones.
    stage = ptx.apply("min.s32 $0, $1, $2;", stage, WIDTH, 0)
    zeros = ()
    for piece in gl.static_range(piece_count(WIDTH)):
        zeros += (
            gl.zeros([64, piece_size(WIDTH, piece)], gl.float32, _mma_layout(piece_size(WIDTH, piece), G)),
        )
    empty = (zeros, gl.full([64], 1.0, gl.float32, gl.SliceLayout(1, zeros[0].type.layout)))
    first, second, stage, phase = multiply_tile(empty, ring, stage, phase, WIDTH, SIDE, G)
    last = previous(stage, G)

    results, row_scales = (), ring.row_scales.index(last).slice(128 * SIDE, 128)
    for piece in gl.static_range(piece_count(WIDTH)):
        sums, ones = by_token(first[0][piece], second[0][piece]), gl.full_like(first[0][piece], 1.0)
        units = by_token(times_rows(ones, first[1]), times_rows(ones, second[1]))
        results += (
            scale_results(sums, units, row_scales, piece_of(ring.token_scales, last, WIDTH, piece), stack, G),
        )
    release(ring, last, True)
    for piece in gl.static_range(piece_count(WIDTH)):
        first_row = 256 * tile[3] + 128 * SIDE
        store_results(
            results[piece], stack, weights, order, out, tile, piece_start(WIDTH, piece), first_row, G
        )
    return stage, phase


@gluon.jit
def consume(
    ring: Ring,
    stack: PackedStack,
    weights: gl.tensor,
    order: Order,
    out: gl.tensor,
    SIDE: gl.constexpr,
    G: gl.constexpr,
) -> None:
    operands = (ring, stack, weights, order, out)
    stage, phase = 0, 0
    await_filled(ring, stage, phase)
    tile = work.read(ring.notices.index(stage))
    while tile[2] > 0:
        for number in gl.static_range(1, len(_tile_widths(G.tile.block_m)) + 1):
            if (tile[2] > _width(G, number - 1)) & (tile[2] <= _width(G, number)):
                stage, phase = _run_tile(operands, tile, stage, phase, _width(G, number), SIDE, G)
        await_filled(ring, stage, phase)
        tile = work.read(ring.notices.index(stage))
    ptx.leave()
