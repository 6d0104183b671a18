"""Hopper's GEMM for batches so small that only reading the weights takes time, expert by expert."""

from dataclasses import replace

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv, round_up
from briskmoe.kernels.common.activation import activate
from briskmoe.kernels.common.slots import await_inputs, local_expert
from briskmoe.kernels.hopper import ptx, warp
from briskmoe.kernels.hopper.limits import SUMMING, registers_needed
from briskmoe.kernels.operands import WEIGHTS, Order, PackedStack, Routing
from briskmoe.kernels.runtime.launch import Kernel, launch
from briskmoe.specs import GROUPED, SMALL_BATCH, CallSpec, Gemm, LayerSpec, Plan, Target, gemms_of

ALIGNED = "source", *WEIGHTS, "order", "out"


def streamed_gemms(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> tuple[Gemm, Gemm]:
    scans = plan.path == SMALL_BATCH or (plan.path != GROUPED and call.map_dtype)
    up, down = gemms_of(spec, call, plan, target, round_up(call.slots, 32) if scans else 0)
    if plan.schedule in SUMMING:
        down = replace(down, capacity=0, weighted=not spec.weight_on_input)
    return up, down


def group_count(routing: Routing, order: Order | None) -> int:
    return order.tiles.shape[0] if order else routing.slots


class StreamedGemm:
    def __init__(self, gemm: Gemm, target: Target) -> None:
        registers = registers_needed(gemm.stack, gemm.tile, 0)
        self.kernel = Kernel(_by_expert, gemm, target, gemm.tile.warps, 1, registers, ALIGNED)
        self.block_m, self.blocks = gemm.tile.block_m, cdiv(gemm.stack.rows, gemm.tile.block_n)

    def __call__(
        self,
        source: torch.Tensor,
        stack: PackedStack,
        routing: Routing | None,
        order: Order | None,
        out: torch.Tensor,
    ) -> None:
        rows = out.shape[0]
        groups = group_count(routing, order) if routing else cdiv(rows, self.block_m)
        launch(self.kernel, (self.blocks, groups), source, stack, routing, order, out, rows)


@gluon.jit
def _group_of(
    routing: Routing, order: Order, group: gl.tensor, rows: gl.tensor, lane: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """The group's expert or -1, and in each lane the slot of that member or -1."""
    CAPACITY: gl.constexpr = G.capacity
    if G.role == "dense" or G.is_shared:
        expert = 0
        slot = group * G.tile.block_m + lane
        slot = gl.where((slot < rows) & (lane < G.tile.block_m), slot, -1)
    elif order is not None:
        entry = order.tiles + 4 * group  # read before it is known to exist, which saves a round trip
        expert, start, count = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        expert = gl.where(group < gl.load(order.tile_count), expert, -1)
        slot = gl.load(order.slot_of + start + lane, (lane < count) & (expert >= 0), -1)
    else:
        if routing.expert_map is not None and CAPACITY == 32:
            # The slots of this rank come first, so that the first programs to start have work.
            local = ptx.ballot(local_expert(routing, lane, G.top_k, G.stack.experts) >= 0)
            group = warp.scalar(
                gl.where(group < ptx.count_bits(local), ptx.nth_bit(local, group + 0 * lane), 32)
            )
        expert = local_expert(routing, group, G.top_k, G.stack.experts)
        slot = gl.where(lane == 0, group, -1)
        if G.tile.block_m > 1:
            # An expert's slots go in runs of block_m. The program of a run's first slot does the run.
            others = ()
            for first in gl.static_range(0, CAPACITY, 32):
                others += (local_expert(routing, first + lane, G.top_k, G.stack.experts),)
            earlier, wanted, found, found_at = 0 * lane, lane, 0 * lane, 0 * lane - 32
            for index in gl.static_range(len(others)):
                is_same = others[index] == expert
                earlier += (is_same & (32 * index + lane < group)).to(gl.int32)
                later = ptx.ballot(is_same & (32 * index + lane >= group))
                is_here = (wanted >= 0) & (wanted < ptx.count_bits(later))
                found, found_at = (
                    gl.where(is_here, later, found),
                    gl.where(is_here, 32 * index + wanted, found_at),
                )
                wanted -= ptx.count_bits(later)
            expert = gl.where(
                warp.scalar(gl.sum(earlier, 2, keep_dims=True)) % G.tile.block_m == 0, expert, -1
            )
            slot = gl.where(
                (found_at >= 0) & (lane < G.tile.block_m),
                (found_at & -32) + ptx.nth_bit(found, found_at & 31),
                -1,
            )
    return expert, slot


@gluon.jit
def _by_expert(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: gl.tensor,
    rows: gl.tensor,
    G: gl.constexpr,
) -> None:
    multiply_group(source, stack, routing, order, out, rows, gl.program_id(0), gl.program_id(1), (), G)


@gluon.jit
def multiply_group(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: gl.tensor,
    rows: gl.tensor,
    row_block: gl.tensor,
    group: gl.tensor,
    after: gl.tuple,
    G: gl.constexpr,
) -> None:
    """Multiplies some rows of one expert with a few slots that chose it.

    If `source` comes from the same launch, `after` is a counter and the value at which it is complete.
    """
    STAGES: gl.constexpr = G.tile.stages
    BLOCKS: gl.constexpr = (G.tile.block_m + 7) // 8
    frags, part, lane = warp.place(row_block, G)
    if G.role == "dense":  # any kernel may come before, so the weights too are only read after the wait
        for index in gl.static_range(len(frags)):
            warp.prefetch_rows(stack, frags[index], part, lane, G)
        await_inputs(G.dependent)
    elif G.role == "up" and not G.is_shared:
        if order is None and row_block == 0:
            ptx.prefetch_line(routing.ids + group)
            if routing.expert_map is not None:
                ptx.prefetch_line(routing.expert_map + gl.minimum(16 * lane, routing.mapped - 1))
        await_inputs(G.dependent)
    expert, slot = _group_of(routing, order, group, rows, lane, G)
    if expert >= 0:
        source_rows = ()
        for block in gl.static_range(BLOCKS):
            member = ptx.from_lane(slot, warp.member_of(lane, block, G))
            member = gl.where(member >= 0, member, ptx.from_lane(slot, 0))
            source_rows += (member // G.top_k if G.role == "up" else member,)
        terms = warp.load_row_terms(stack, expert, frags, lane, G)
        sums = [warp.zeros(4 * BLOCKS, G) for _ in frags]
        for first in range(0, warp.step_count(G), STAGES * G.tile.split_k):
            steps = warp.round_of(first, part, warp.step_count(G), G)
            weights, activations = (), ()
            for stage in gl.static_range(STAGES):
                weights += (
                    [warp.load_weights(stack, expert, frag, steps[stage][:2], lane, G) for frag in frags],
                )
            if G.role == "down":
                await_inputs(G.dependent)
                if len(after) and first == 0:
                    ptx.await_count(after[0], after[1])
            for stage in gl.static_range(STAGES):
                activations += (
                    [warp.load_activations(source, row, steps[stage][:2], lane, G) for row in source_rows],
                )
            ptx.keep_order()
            for stage in gl.static_range(STAGES):
                operands, added = (
                    [warp.as_operand(pairs, source, lane, G) for pairs in activations[stage]],
                    (),
                )
                for index in gl.static_range(len(frags)):
                    updated = warp.multiply_step(weights[stage][index], operands, sums[index], G)
                    added += (warp.choose(steps[stage][2], updated, sums[index]),)
                sums = added
        if G.role == "up" and G.is_shared:
            # A shared expert follows the router, which has waited for x but may still use this scratch.
            await_inputs(G.dependent)
        totals = ()
        for index in gl.static_range(len(frags)):
            totals += sums[index][::2] if G.tile.block_m == 1 else sums[index]
        _finish(warp.sum_over_columns(totals, part, lane, G), terms, routing, out, frags, slot, lane, G)


@gluon.jit
def _finish(
    sums: gl.tuple,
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
        factor = warp.sum_factor(G)
        if G.weighted:
            factor *= gl.load(routing.weights + slot, slot >= 0, 0.0)
        for index in gl.static_range(len(frags)):
            halves = ()
            for half in gl.static_range(2):
                scale, bias = terms[2 * index + half]
                total = sums[(2 * (index * BLOCKS + token // 2) + half) * min(G.tile.block_m, 2) + token % 2]
                halves += (total * factor * scale + bias.to(gl.float32),)
            if G.stack.gated:
                halves = (activate(halves[0], halves[1], G),)
            elif G.role == "up":
                halves = (activate(halves[0], None, G), activate(halves[1], None, G))
            address = out + slot * G.stack.outputs + warp.row_of(frags[index], lane, 0, G)
            for half in gl.static_range(len(halves)):
                gl.store(address + half, halves[half], (slot >= 0) & (frags[index] < G.stack.rows // 16))
