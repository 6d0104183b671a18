"""A warp group that multiplies 128 of a tile's rows, for one tile after another."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.epilogue import as_results, scale_results
from briskmoe.kernels.nvidia.wgmma import limits, scheduler
from briskmoe.kernels.nvidia.wgmma.main_loop import multiply_tile, piece_of, release, times_rows
from briskmoe.kernels.nvidia.wgmma.pipeline import (
    Pipeline,
    await_filled,
    piece_count,
    piece_size,
    piece_start,
    previous,
)
from briskmoe.kernels.nvidia.work_tile import WorkTile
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
def _by_token(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """Two fragments' [64 rows of the MMA, tokens] as [tokens, 128 columns of the result]."""
    TOKENS: gl.constexpr = first.shape[1]
    accumulators = gl.reshape(gl.join(first, second), [4, 2, 8, TOKENS, 2])
    return as_results(gl.reshape(gl.permute(accumulators, (3, 0, 2, 4, 1)), [TOKENS, 128]), 4)


@gluon.jit
def _run_tile(
    pipeline: Pipeline,
    operands: gl.tuple,
    tile: WorkTile,
    stage: gl.tensor,
    phase: gl.tensor,
    WIDTH: gl.constexpr,
    CONSUMER: gl.constexpr,
    EPILOGUE: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    stack = operands[0]
    # A no-op that makes each width compute its own descriptors. ptxas 12 miscompiles shared ones.
    stage = ptx.apply("min.s32 $0, $1, $2;", stage, WIDTH, 0)
    zeros = ()
    for piece in gl.static_range(piece_count(WIDTH)):
        zeros += (
            gl.zeros([64, piece_size(WIDTH, piece)], gl.float32, _mma_layout(piece_size(WIDTH, piece), G)),
        )
    empty = (zeros, gl.full([64], 1.0, gl.float32, gl.SliceLayout(1, zeros[0].type.layout)))
    first, second, stage, phase = multiply_tile(empty, pipeline, stage, phase, WIDTH, CONSUMER, G)
    last = previous(stage, G)

    results, row_scales = (), pipeline.row_scales.index(last).slice(128 * CONSUMER, 128)
    for piece in gl.static_range(piece_count(WIDTH)):
        accumulators, ones = _by_token(first[0][piece], second[0][piece]), gl.full_like(first[0][piece], 1.0)
        units = _by_token(times_rows(ones, first[1]), times_rows(ones, second[1]))
        results += (
            scale_results(
                accumulators, units, row_scales, piece_of(pipeline.token_scales, last, WIDTH, piece), stack, G
            ),
        )
    release(pipeline, last, True)
    for piece in gl.static_range(piece_count(WIDTH)):
        first_row = G.tile.block_n * tile.block + 128 * CONSUMER
        EPILOGUE(results[piece], operands, tile, piece_start(WIDTH, piece), first_row, G)
    return stage, phase


@gluon.jit
def consume(
    pipeline: Pipeline,
    stack: PackedStack,
    weights: gl.tensor,
    order: Order,
    out: gl.tensor,
    CONSUMER: gl.constexpr,
    EPILOGUE: gl.constexpr,
    G: gl.constexpr,
) -> None:
    operands = (stack, weights, order, out)
    stage, phase = 0, 0
    await_filled(pipeline, stage, phase)
    tile = scheduler.load_descriptor(pipeline.descriptors.index(stage))
    while tile.tokens > 0:
        for number in gl.static_range(1, len(_tile_widths(G.tile.block_m)) + 1):
            if (tile.tokens > _width(G, number - 1)) & (tile.tokens <= _width(G, number)):
                stage, phase = _run_tile(
                    pipeline, operands, tile, stage, phase, _width(G, number), CONSUMER, EPILOGUE, G
                )
        await_filled(pipeline, stage, phase)
        tile = scheduler.load_descriptor(pipeline.descriptors.index(stage))
    ptx.leave()
