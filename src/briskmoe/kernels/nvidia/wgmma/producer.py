"""The warp group that fills the pipeline: weights by TMA, and tokens and scales by `cp.async`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.epilogue import given_row
from briskmoe.kernels.nvidia.wgmma import scheduler
from briskmoe.kernels.nvidia.wgmma.pipeline import (
    Pipeline,
    advance,
    k_steps,
    piece_count,
    piece_size,
    piece_start,
    rows_of,
)
from briskmoe.kernels.nvidia.work_tile import WorkTile, look_up, row_blocks, source_rows
from briskmoe.kernels.operands import Activations, Order, PackedStack
from briskmoe.kernels.runtime.gluon_names import barrier, load_gathered, load_tile

_MOST_SHORT_STEPS = gl.constexpr(8)


@gluon.jit
def _copy_block_scales(
    into: gl.shared_memory_descriptor, stack: PackedStack, first: gl.tensor, block: gl.tensor, G: gl.constexpr
) -> None:
    """A fragment's two scales, repeated for each of its rows. `first` is the step's first fragment."""
    word = gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
    word = gl.max_contiguous(gl.multiple_of(word // 16 * 2 + word % 2, 2), 2) + block * 32
    load_gathered(into, stack.group_scale + first.to(gl.int64) * 2 + word, word < G.stack.rows // 8)


@gluon.jit
def _hand_over(pipeline: Pipeline, tile: WorkTile, stage: gl.tensor, phase: gl.tensor) -> None:
    mbarrier.wait(pipeline.emptied.index(stage), phase)
    scheduler.store_descriptor(pipeline.descriptors.index(stage), tile)
    barrier()  # one thread's arrival releases it


@gluon.jit
def _produce_tile(
    operands: gl.tuple, tile: WorkTile, stage: gl.tensor, phase: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    K: gl.constexpr = G.stack.columns
    GATHER: gl.constexpr = gl.BlockedLayout([1, 16 if G.precision == "a8" else 8], [4, 8], [4, 1], [1, 0])
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    pipeline, codes, scales, source, stack, order = operands
    TOKENS: gl.constexpr = G.tile.block_m
    CHUNK: gl.constexpr = min(TOKENS, 32 if TOKENS <= 64 else 64)
    expert, block, rows, scale_rows = tile.expert, tile.block, (), ()
    for start in gl.static_range(0, TOKENS, CHUNK):
        rows += (source_rows(order, tile, start, min(CHUNK, TOKENS - start), gl.SliceLayout(1, GATHER), G),)
    if source.scales is not None:
        for piece in gl.static_range(piece_count(TOKENS)):
            scale_rows += (
                source_rows(order, tile, piece_start(TOKENS, piece), piece_size(TOKENS, piece), FLAT, G),
            )
    column = gl.arange(0, G.tile.block_k, gl.SliceLayout(0, GATHER))[None, :]
    _hand_over(pipeline, tile, stage, phase)
    for step in range(k_steps(G)):
        filled = pipeline.filled.index(stage)
        mbarrier.wait(pipeline.emptied.index(stage), phase)
        mbarrier.expect(filled, codes.block_type.nbytes + (0 if scales is None else scales.block_type.nbytes))
        corner = [expert * (G.stack.rows // 16) + 16 * block, step * codes.block_shape[1], 0]
        load_tile(codes, corner, filled, pipeline.codes.index(stage))
        first_frag = (expert * k_steps(G) + step) * (G.stack.rows // 16)
        if scales is not None:
            load_tile(scales, [first_frag + 16 * block, 0], filled, pipeline.group_scales.index(stage))
        first_row = source.data + (step * G.tile.block_k + column)
        zero = ptx.opaque(0)  # or each row would hold an address and a mask in registers
        for chunk in gl.static_range(len(rows)):
            row = rows[chunk][:, None]
            inside = row >= zero
            if K % G.tile.block_k:
                inside &= step * G.tile.block_k + column < K
            # Chunks past the last token keep what they held; their results are never stored.
            if chunk == 0 or tile.tokens > chunk * CHUNK:
                load_gathered(
                    rows_of(pipeline.tokens, stage, chunk * CHUNK, row.shape[0]),
                    first_row + (row | zero).to(gl.int64) * K,
                    inside,
                )
        if G.stack.format.has_blocks:
            _copy_block_scales(pipeline.group_scales.index(stage), stack, first_frag, block, G)
        if step == k_steps(G) - 1:
            if stack.row_scale is not None:
                row_scales = stack.row_scale + expert * G.stack.rows
                load_gathered(
                    pipeline.row_scales.index(stage),
                    row_scales + given_row(G.tile.block_n * block + gl.arange(0, 256, FLAT), G),
                )
            if source.scales is not None:
                for piece in gl.static_range(len(scale_rows)):
                    scale_row = ptx.opaque(scale_rows[piece])
                    load_gathered(
                        pipeline.token_scales[piece].index(stage), source.scales + scale_row, scale_row >= 0
                    )
        async_copy.mbarrier_arrive(filled, increment_count=False)
        stage, phase = advance(stage, phase, G)
    return stage, phase


@gluon.jit
def produce(
    pipeline: Pipeline,
    codes: gl.tensor,
    scales: gl.tensor,
    source: Activations,
    stack: PackedStack,
    order: Order,
    G: gl.constexpr,
) -> None:
    operands = (pipeline, codes, scales, source, stack, order)
    # A short tile asks for the next as it starts, or it would end before the answer came. A long one asks as
    # it ends, so that all SMs finish together.
    EARLY: gl.constexpr = k_steps(G) <= _MOST_SHORT_STEPS
    total = gl.load(order.tile_count) * row_blocks(G)
    requests = total + gl.num_programs(0) if EARLY else total
    tile, stage, phase = look_up(order, gl.program_id(0), total, G), 0, 1
    ticket = scheduler.request_tile(order, requests) if EARLY else 0
    while tile.tokens > 0:
        if EARLY:
            following = look_up(order, scheduler.tile_index(ticket), total, G)
            ticket = scheduler.request_tile(order, requests)
        stage, phase = _produce_tile(operands, tile, stage, phase, G)
        if not EARLY:
            following = look_up(
                order, scheduler.tile_index(scheduler.request_tile(order, requests)), total, G
            )
        tile = following
    _hand_over(pipeline, tile, stage, phase)
    mbarrier.arrive(pipeline.filled.index(stage))
    async_copy.mbarrier_arrive(pipeline.filled.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
    ptx.leave()
