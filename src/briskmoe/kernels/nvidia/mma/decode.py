"""The streamed GEMM, for batches so small that only reading the weights takes time.

The warps of a program share the columns, and meet once in shared memory, in a fixed order. With 4-bit
weights, a wide tile's instructions limit it as much as memory does, so it gets few registers and five
programs share an SM.
"""

from dataclasses import replace

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv, round_up
from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.mma import in_place, main_loop
from briskmoe.kernels.nvidia.mma.expert_tiles import expert_tile, grid_height, usual_tiles
from briskmoe.kernels.nvidia.mma.limits import registers_needed, sums_in_down_gemm
from briskmoe.kernels.nvidia.mma.weights import row_of, rows_apart, step_count
from briskmoe.kernels.operands import WEIGHTS, Order, PackedStack, Routing
from briskmoe.kernels.ops.activation import activate
from briskmoe.kernels.ops.slots import await_inputs
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import GROUPED, SMALL_BATCH, CallSpec, Gemm, LayerSpec, Plan, Target, gemms_of

ALIGNED = "source", *WEIGHTS, "order", "out"


def streamed_gemms(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> tuple[Gemm, Gemm]:
    scans = plan.path == SMALL_BATCH or (plan.path != GROUPED and call.map_dtype)
    up, down = gemms_of(spec, call, plan, target, round_up(call.slots, 32) if scans else 0)
    if sums_in_down_gemm(plan):
        down = replace(down, capacity=0, weighted=not spec.weight_on_input)
    return up, down


class StreamedGemm:
    def __init__(self, gemm: Gemm, call: CallSpec, target: Target) -> None:
        registers = registers_needed(gemm.stack, gemm.tile, 0)
        self.kernel = Kernel(_decode, gemm, target, gemm.tile.warps, 1, registers, ALIGNED)
        self.block_m, self.blocks = gemm.tile.block_m, cdiv(gemm.stack.rows, gemm.tile.block_n)
        self.usual_tiles = usual_tiles(gemm, call, target, registers)

    def __call__(
        self,
        source: torch.Tensor,
        stack: PackedStack,
        routing: Routing | None,
        order: Order | None,
        out: torch.Tensor,
    ) -> None:
        rows = out.shape[0]
        height = grid_height(routing, order, self.usual_tiles) if routing else cdiv(rows, self.block_m)
        launch(self.kernel, (self.blocks, height), source, stack, routing, order, out, rows)


@gluon.jit(repr=named("decode"))
def _decode(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: gl.tensor,
    rows: gl.tensor,
    G: gl.constexpr,
) -> None:
    row_block, tile_id = gl.program_id(0), gl.program_id(1)
    multiply_tiles(source, stack, routing, order, out, rows, row_block, tile_id, gl.num_programs(1), (), G)
    if G.role == "down" and row_block + tile_id == 0:  # even if no slot has an expert
        await_inputs(G.dependent)


@gluon.jit
def multiply_tiles(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: gl.tensor,
    rows: gl.tensor,
    row_block: gl.tensor,
    tile_id: gl.tensor,
    stride: gl.tensor,
    after: gl.tuple,
    G: gl.constexpr,
) -> None:
    """Multiplies some rows of one expert with a few slots that chose it.

    Under an expert map, it goes on to every `stride`-th tile after that.
    If `source` comes from the same launch, `after` is a counter and the value at which it is complete.
    """
    place = main_loop.place(row_block, G)
    frags, part, lane = place
    if G.role == "dense" and G.dependent:
        # Any kernel may come before, so even weights are read after the wait.
        for index in gl.static_range(0 if G.stack.layout == "shuffled" else len(frags)):
            in_place.prefetch_rows(stack, row_of(frags[index], lane, 0, G), part, lane, rows_apart(G), G)
        await_inputs(G.dependent)
    elif G.role == "up" and not G.is_shared:
        if order is None and row_block == 0:
            ptx.prefetch_line(routing.ids + tile_id)
            if routing.expert_map is not None:
                ptx.prefetch_line(routing.expert_map + gl.minimum(16 * lane, routing.mapped - 1))
        await_inputs(G.dependent)
    if G.role != "dense" and not G.is_shared and routing.expert_map is not None:
        has_more = tile_id >= 0
        while has_more:
            # Always 0. Without it, addresses are computed before the loop, and spill.
            zero = tile_id >> 30
            here = [frag + zero for frag in frags], part + zero, lane + zero
            expert, slot, tile_count = expert_tile(routing, order, tile_id, rows, here[2], G)
            tile_id += stride
            has_more = tile_id < tile_count
            _multiply(source, stack, routing, out, expert, slot, here, after, has_more, G)
    else:
        expert, slot, tile_count = expert_tile(routing, order, tile_id, rows, lane, G)
        _multiply(source, stack, routing, out, expert, slot, place, after, False, G)


@gluon.jit
def _multiply(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    out: gl.tensor,
    expert: gl.tensor,
    slot: gl.tensor,
    place: gl.tuple,
    after: gl.tuple,
    has_more: gl.tensor,
    G: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = G.tile.stages
    BLOCKS: gl.constexpr = (G.tile.block_m + 7) // 8
    frags, part, lane = place
    if expert >= 0:
        source_rows = _source_rows(slot, lane, G)
        terms = main_loop.load_spread_terms(stack, expert, frags, lane, G)
        accumulators = [main_loop.zeros(4 * BLOCKS, G) for _ in frags]
        for first in range(0, step_count(G), STAGES * G.tile.split_k):
            steps = main_loop.round_of(first, part, step_count(G), G)
            weights = [main_loop.load_step(stack, expert, frags, step, lane, G) for step in steps]
            if G.role == "down":
                await_inputs(G.dependent)
                if len(after) and first == 0:
                    ptx.await_count(after[0], after[1])
            activations = [
                [main_loop.load_activations(source, row, step, lane, G) for row in source_rows]
                for step in steps
            ]
            ptx.keep_order()
            for stage in gl.static_range(STAGES):
                operands, added = (
                    [main_loop.as_operand(each, source, lane, G) for each in activations[stage]],
                    (),
                )
                for index in gl.static_range(len(frags)):
                    added += (
                        main_loop.multiply_step(weights[stage][index], operands, accumulators[index], G),
                    )
                accumulators = added
        if G.role == "up" and G.is_shared:
            # A shared expert follows the router, which has waited for x but may still use this scratch.
            await_inputs(G.dependent)
        totals = ()
        for index in gl.static_range(len(frags)):
            totals += accumulators[index][::2] if G.tile.block_m == 1 else accumulators[index]
        totals = main_loop.reduce_over_columns(totals, part, lane, G, has_more)
        _finish(
            totals, main_loop.gather_terms(stack, terms, lane, len(frags)), routing, out, frags, slot, lane, G
        )


@gluon.jit
def _source_rows(slots: gl.tensor, lane: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The lane's row of activations, for each eight tokens. An absent token repeats the first."""
    rows = ()
    for block in gl.static_range((G.tile.block_m + 7) // 8):
        slot = ptx.from_lane(slots, main_loop.token_of(lane, block, G))
        slot = gl.where(slot >= 0, slot, ptx.from_lane(slots, 0))
        rows += (slot // G.top_k if G.role == "up" else slot,)
    return rows


@gluon.jit
def _finish(
    accumulators: gl.tuple,
    terms: gl.tuple,
    routing: Routing,
    out: gl.tensor,
    frags: gl.tuple,
    slots: gl.tensor,
    lane: gl.tensor,
    G: gl.constexpr,
) -> None:
    BLOCKS: gl.constexpr = (G.tile.block_m + 7) // 8
    for token in gl.static_range(min(2 * BLOCKS, G.tile.block_m)):
        slot = ptx.from_lane(slots, token // 2 * 8 + lane % 4 * 2 + token % 2)
        factor = main_loop.accumulator_factor(G)
        if G.weighted:
            factor *= gl.load(routing.weights + slot, slot >= 0, 0.0)
        for index in gl.static_range(len(frags)):
            halves = ()
            for half in gl.static_range(2):
                scale, bias = terms[2 * index + half]
                total = accumulators[
                    (2 * (index * BLOCKS + token // 2) + half) * min(G.tile.block_m, 2) + token % 2
                ]
                halves += (total * factor * scale + bias.to(gl.float32),)
            if G.stack.gated:
                halves = (activate(halves[0], halves[1], G),)
            elif G.role == "up":
                halves = (activate(halves[0], None, G), activate(halves[1], None, G))
            address = out + slot * G.stack.outputs + row_of(frags[index], lane, 0, G)
            for half in gl.static_range(len(halves)):
                gl.store(
                    address + half * rows_apart(G),
                    halves[half],
                    (slot >= 0) & (frags[index] < G.stack.rows // 16),
                )
