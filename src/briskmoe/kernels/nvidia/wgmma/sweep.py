"""The sweep: a down GEMM that also sums each token's slots, one block of the output's columns after another.

A block's results are read back while they are still in L2, and beside the multiplications of later blocks.
"""

from functools import partial

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import prefill_launches, ptx
from briskmoe.kernels.nvidia.epilogue import store_by_block
from briskmoe.kernels.nvidia.wgmma import audit, limits, producer, scheduler, sweep_sum
from briskmoe.kernels.nvidia.wgmma.consumer import run_tile
from briskmoe.kernels.nvidia.wgmma.grouped import GroupedGemm, registers_of, tensor_maps
from briskmoe.kernels.nvidia.wgmma.pipeline import Pipeline, allocate, await_filled
from briskmoe.kernels.nvidia.wgmma.sweep_order import Sweep, as_sum, as_tile, queue_of, work_of
from briskmoe.kernels.nvidia.work_tile import WorkTile, row_blocks
from briskmoe.kernels.operands import WEIGHTS, Activations, Order, PackedStack, Routing
from briskmoe.kernels.ops.slots import await_inputs
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import Gemm, Target

_REPORTERS = gl.constexpr(limits.CONSUMERS * limits.WARPS)
_BLOCK_BITS = gl.constexpr(8)  # above them, a descriptor's block says how many tiles to report after it
_SUM_STAGES, _LAG_WAVES = 2, 3


class SweepingGemm:
    def __init__(self, gemm: Gemm, is_weighted: bool, target: Target) -> None:
        aligned = "source.data", *WEIGHTS, "order", "results", "out"
        self.kernel = Kernel(_sweep, gemm, target, aligned=aligned, audit=audit.faults)
        self.gemm, self.is_weighted = gemm, is_weighted

    def __call__(
        self,
        source: Activations,
        stack: PackedStack,
        routing: Routing,
        order: Order,
        results: torch.Tensor,
        out: torch.Tensor,
        first_column: int,
    ) -> None:
        gemm, programs = self.gemm, self.kernel.target.sm_count
        sum_tokens = _SUM_STAGES * (limits.summed_slots(gemm.stack) // gemm.top_k)
        sweep = Sweep(out.shape[0], sum_tokens, _LAG_WAVES * programs)
        counters = order.tile_count[3 + first_column // limits.BLOCK_N :]
        weights = routing.weights if self.is_weighted else None
        operands = source, stack, weights, order, sweep, counters, results, out
        launch(self.kernel, (programs, 1), *tensor_maps(stack, gemm), *operands)


build = partial(prefill_launches.sorted_batch, GroupedGemm, sweeping=SweepingGemm)


@gluon.jit
def _produce(pipeline: Pipeline, maps: gl.tuple, operands: gl.tuple, G: gl.constexpr) -> None:
    """Even its first ticket comes from the counter, so that nobody waits for a program that has not begun."""
    source, stack, weights, order, sweep, counters, results = operands
    queue = queue_of(order, sweep)
    requests = (queue.tiles + queue.sums) * row_blocks(G) + 2 * gl.num_programs(0)
    work = work_of(gl.sum(scheduler.request_tile(order, requests), 0), order, queue, sweep, G)
    ticket = scheduler.request_tile(order, requests)
    stage, phase, unreported, awaited = 0, 1, 0, 0
    while ~work.block < row_blocks(G):
        following = work_of(gl.sum(ticket, 0), order, queue, sweep, G)
        ticket = scheduler.request_tile(order, requests)
        if work.block >= 0:
            # A report waits for the consumer's stores, so one covers a run of tiles.
            reported = gl.where(following.block == work.block, 0, unreported + 1)
            unreported += 1 - reported
            tile = as_tile(work)
            told = WorkTile(tile.expert, tile.start, tile.tokens, reported << _BLOCK_BITS | tile.block)
            stage, phase = producer.produce_tile(
                (pipeline, maps[0], maps[1], source, stack, order), tile, told, stage, phase, G
            )
        else:
            tile = as_sum(work, sweep)
            slots = sweep_sum.load_slots(order.position_of, weights, tile, gl.to_tensor(0), G)
            if work.block != awaited:
                ptx.await_count(counters + ~work.block, queue.tiles * _REPORTERS)
                awaited = work.block
            producer.hand_over(pipeline, tile, stage, phase)
            first_row = ~work.block * sweep.tokens * G.top_k
            stage, phase = sweep_sum.copy_results(
                pipeline, (results, first_row, order.position_of, weights), tile, slots, stage, phase, G
            )
        work = following
    producer.finish(pipeline, WorkTile(0, 0, 0, 0), stage, phase)


@gluon.jit
def _consume(pipeline: Pipeline, operands: gl.tuple, CONSUMER: gl.constexpr, G: gl.constexpr) -> None:
    stack, tokens, counters, results, out = operands
    stage, phase = 0, 0
    await_filled(pipeline, stage, phase)
    work = scheduler.load_descriptor(pipeline.descriptors.index(stage))
    while work.tokens > 0:
        if work.block >= 0:
            tile = WorkTile(work.expert, work.start, work.tokens, work.block & (1 << _BLOCK_BITS) - 1)
            stage, phase = run_tile(
                pipeline, (stack, tokens * G.top_k, results), tile, stage, phase, CONSUMER, store_by_block, G
            )
            if work.block > tile.block:
                ptx.count_warp(counters + tile.block, work.block >> _BLOCK_BITS)
        else:
            stage, phase = sweep_sum.add_results(pipeline, results, out, work, stage, phase, CONSUMER, G)
        await_filled(pipeline, stage, phase)
        work = scheduler.load_descriptor(pipeline.descriptors.index(stage))
    ptx.leave()


@gluon.jit(repr=named("sweep_wgmma"))
def _sweep(
    codes: gl.tensor,
    scales: gl.tensor,
    source: Activations,
    stack: PackedStack,
    weights: gl.tensor,
    order: Order,
    sweep: Sweep,
    counters: gl.tensor,
    results: gl.tensor,
    out: gl.tensor,
    G: gl.constexpr,
) -> None:
    pipeline = allocate(scales, G)
    if G.evicts_weights:
        ptx.evict_tiles_first()
    await_inputs(G.dependent)
    consumed = stack, sweep.tokens, counters, results, out
    gl.warp_specialize(
        [
            (_consume, (pipeline, consumed, gl.constexpr(0), G)),
            (_consume, (pipeline, consumed, gl.constexpr(1), G)),
            (
                _produce,
                (pipeline, (codes, scales), (source, stack, weights, order, sweep, counters, results), G),
            ),
        ],
        [4, 4],
        registers_of(G),
    )
