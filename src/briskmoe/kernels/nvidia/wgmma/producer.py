"""The warp group that fills the pipeline: packed weights by TMA, and all else by `cp.async`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.epilogue import given_row
from briskmoe.kernels.nvidia.wgmma import scheduler, token_gather, weight_gather
from briskmoe.kernels.nvidia.wgmma.pipeline import (
    Pipeline,
    advance,
    k_steps,
    piece_count,
    piece_size,
    piece_start,
)
from briskmoe.kernels.nvidia.work_tile import WorkTile, look_up, row_blocks, source_rows
from briskmoe.kernels.operands import Activations, Order, PackedStack
from briskmoe.kernels.ops.addressing import offset_of_term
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
def _copy_packed(
    operands: gl.tuple, tile: WorkTile, step: gl.tensor, stage: gl.tensor, G: gl.constexpr
) -> None:
    pipeline, codes, scales, _, stack, _ = operands
    filled = pipeline.filled.index(stage)
    mbarrier.expect(filled, codes.block_type.nbytes + (0 if scales is None else scales.block_type.nbytes))
    corner = [tile.expert * (G.stack.rows // 16) + 16 * tile.block, step * codes.block_shape[1], 0]
    load_tile(codes, corner, filled, pipeline.codes.index(stage))
    first_frag = (tile.expert * k_steps(G) + step) * (G.stack.rows // 16)
    if scales is not None:
        load_tile(scales, [first_frag + 16 * tile.block, 0], filled, pipeline.group_scales.index(stage))
    if G.stack.format.has_blocks:
        _copy_block_scales(pipeline.group_scales.index(stage), stack, first_frag, tile.block, G)


@gluon.jit
def _copy_borrowed(
    operands: gl.tuple, tile: WorkTile, step: gl.tensor, stage: gl.tensor, G: gl.constexpr
) -> None:
    pipeline, stack = operands[0], operands[4]
    if G.stack.group:
        scales = weight_gather.load_scales(stack, tile, step, G)
    weight_gather.copy_codes(pipeline.codes.index(stage), stack, tile, step, G)
    if G.stack.group:
        pipeline.group_scales.index(stage).store(scales)
        barrier()
    mbarrier.arrive(pipeline.filled.index(stage))


@gluon.jit
def _copy_result_scales(operands: gl.tuple, tile: WorkTile, stage: gl.tensor, G: gl.constexpr) -> None:
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    TOKENS: gl.constexpr = G.tile.block_m
    pipeline, _, _, source, stack, order = operands
    if stack.row_scale is not None:
        row = given_row(G.tile.block_n * tile.block + gl.arange(0, G.tile.block_n, FLAT), G)
        offset = offset_of_term(tile.expert, row, "row_scale", G)
        load_gathered(pipeline.row_scales.index(stage), stack.row_scale + offset)
    if source.scales is not None:
        rows = ()
        for piece in gl.static_range(piece_count(TOKENS)):
            rows += (
                source_rows(order, tile, piece_start(TOKENS, piece), piece_size(TOKENS, piece), FLAT, G),
            )
        for piece in gl.static_range(len(rows)):
            load_gathered(
                pipeline.token_scales[piece].index(stage), source.scales + rows[piece], rows[piece] >= 0
            )


@gluon.jit
def _produce_tile(
    operands: gl.tuple, tile: WorkTile, stage: gl.tensor, phase: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    pipeline, _, _, source, _, order = operands
    addresses = token_gather.first_addresses(source.data, order, tile, G)
    _hand_over(pipeline, tile, stage, phase)
    for step in range(k_steps(G)):
        mbarrier.wait(pipeline.emptied.index(stage), phase)
        if not G.stack.is_borrowed:
            _copy_packed(operands, tile, step, stage, G)
        addresses = token_gather.copy_step(pipeline, stage, addresses, tile, step, G)
        if G.stack.is_borrowed:  # last, because it waits for its scales
            _copy_borrowed(operands, tile, step, stage, G)
        if step < k_steps(G) - 1:
            async_copy.mbarrier_arrive(pipeline.filled.index(stage), increment_count=False)
            stage, phase = advance(stage, phase, G)
    _copy_result_scales(
        operands, tile, stage, G
    )  # after the loop, which has no registers for their addresses
    async_copy.mbarrier_arrive(pipeline.filled.index(stage), increment_count=False)
    return advance(stage, phase, G)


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
