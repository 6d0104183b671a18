"""A warp group that multiplies 128 of a tile's rows, for one tile after another."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.epilogue import by_token, scale_results
from briskmoe.kernels.nvidia.wgmma import limits, scheduler
from briskmoe.kernels.nvidia.wgmma.main_loop import for_each_row, multiply_tile, release
from briskmoe.kernels.nvidia.wgmma.pipeline import Pipeline, await_filled, previous
from briskmoe.kernels.nvidia.work_tile import WorkTile, from_here_on
from briskmoe.kernels.operands import Order, PackedStack
from briskmoe.specs import Gemm

_tile_widths = gluon.constexpr_function(limits.tile_widths)


@gluon.constexpr_function
def _width(gemm: Gemm, number: int) -> int:
    """Counted from 1, with a zero before the narrowest."""
    return (0, *_tile_widths(gemm.tile.block_m))[number]


@gluon.constexpr_function
def _piece_count(tokens: int) -> int:
    return tokens.bit_count()


@gluon.constexpr_function
def _piece_start(tokens: int, index: int) -> int:
    """Tensors have powers of two for sizes, so the epilogue takes other widths in pieces, largest first."""
    return sum([1 << bit for bit in range(9, -1, -1) if tokens >> bit & 1][:index])


@gluon.jit
def _scaled_piece(
    frags: gl.tuple,
    row_scales: gl.shared_memory_descriptor,
    token_scales: gl.shared_memory_descriptor,
    stack: PackedStack,
    START: gl.constexpr,
    END: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    first, second = [frag[0][START // 16 : END // 16] for frag in frags]
    units = 1.0
    if G.stack.format.has_blocks and G.precision == "a8":
        of_first, of_second = for_each_row(frags[0][1]), for_each_row(frags[1][1])
        units = by_token([of_first for _ in first], [of_second for _ in second])
    return scale_results(
        by_token(first, second), units, row_scales, token_scales.slice(START, END - START), stack, G
    )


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
    # A no-op that makes each width compute its own descriptors. ptxas 12 miscompiles shared ones.
    stage = ptx.apply("min.s32 $0, $1, $2;", stage, WIDTH, 0)
    first, second, stage, phase = multiply_tile(pipeline, stage, phase, WIDTH, CONSUMER, G)
    last, results = previous(stage, G), ()
    scales = pipeline.row_scales.index(last).slice(128 * CONSUMER, 128), pipeline.token_scales.index(last)
    for piece in gl.static_range(_piece_count(WIDTH)):
        results += (
            _scaled_piece(
                (first, second),
                scales[0],
                scales[1],
                operands[0],
                _piece_start(WIDTH, piece),
                _piece_start(WIDTH, piece + 1),
                G,
            ),
        )
    release(pipeline, last, True)
    tile = from_here_on(tile)
    first_row = G.tile.block_n * tile.block + 128 * CONSUMER
    for piece in gl.static_range(_piece_count(WIDTH)):
        EPILOGUE(results[piece], operands, tile, _piece_start(WIDTH, piece), first_row, G)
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
