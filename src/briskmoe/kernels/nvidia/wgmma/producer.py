"""The warp group that fills the pipeline: packed weights by TMA, and all else by `cp.async`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.epilogue import copy_scales
from briskmoe.kernels.nvidia.wgmma import scheduler, token_ring, weight_gather
from briskmoe.kernels.nvidia.wgmma.pipeline import Pipeline, advance, k_steps
from briskmoe.kernels.nvidia.work_tile import WorkTile, from_here_on, look_up, row_blocks
from briskmoe.kernels.operands import Activations, Order, PackedStack
from briskmoe.kernels.runtime.gluon_names import barrier, load_tile

_MOST_SHORT_STEPS = gl.constexpr(8)


@gluon.jit
def _hand_over(pipeline: Pipeline, tile: WorkTile, stage: gl.tensor, phase: gl.tensor) -> None:
    mbarrier.wait(pipeline.emptied.index(stage), phase)
    scheduler.store_descriptor(pipeline.descriptors.index(stage), tile)
    barrier()  # one thread's arrival releases it


@gluon.jit
def _copy_packed(
    operands: gl.tuple, tile: WorkTile, step: gl.tensor, stage: gl.tensor, G: gl.constexpr
) -> None:
    pipeline, codes, scales = operands[:3]
    filled = pipeline.filled.index(stage)
    mbarrier.expect(filled, codes.block_type.nbytes + (0 if scales is None else scales.block_type.nbytes))
    corner = [tile.expert * (G.stack.rows // 16) + 16 * tile.block, step * codes.block_shape[1], 0]
    load_tile(codes, corner, filled, pipeline.codes.index(stage))
    if scales is not None:
        strip = (tile.expert * k_steps(G) + step) * (G.stack.rows // 32) + 8 * tile.block
        load_tile(scales, [strip, 0], filled, pipeline.group_scales.index(stage))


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
def _produce_tile(
    operands: gl.tuple, tile: WorkTile, stage: gl.tensor, phase: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    pipeline, _, _, source, stack, order = operands
    rows = token_ring.rows_to_copy(order, tile, G)
    _hand_over(pipeline, tile, stage, phase)
    for step in range(k_steps(G)):
        mbarrier.wait(pipeline.emptied.index(stage), phase)
        if not G.stack.is_borrowed:
            _copy_packed(operands, tile, step, stage, G)
        token_ring.copy_step(stage, source.data, rows, step, G)
        if G.stack.is_borrowed:  # last, because it waits for its scales
            _copy_borrowed(operands, tile, step, stage, G)
        if step == ptx.opaque(k_steps(G) - 1):  # or the compiler would copy the whole step
            copy_scales(
                pipeline.row_scales.index(stage),
                pipeline.token_scales.index(stage),
                source,
                stack,
                order,
                from_here_on(tile),
                G,
            )
        async_copy.mbarrier_arrive(pipeline.filled.index(stage), increment_count=False)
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
