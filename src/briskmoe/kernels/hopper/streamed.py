"""Hopper's sort-free products, for batches so small that only reading the weights takes time."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from briskmoe.kernels.hopper import ptx
from briskmoe.kernels.hopper.decode import result_factor, scale_words
from briskmoe.kernels.hopper.strips import (
    load_activations,
    load_row_terms,
    load_weights,
    member_of,
    multiply_step,
    place,
    row_of,
    step_count,
    sum_over_columns,
    zeros,
)
from briskmoe.kernels.launch import Kernel, launch
from briskmoe.kernels.nonlinear import activate
from briskmoe.kernels.operands import Activations, Order, PackedStack, Routing
from briskmoe.kernels.slots import await_inputs, local_expert
from briskmoe.kernels.specs import Product, StackSpec, Tile
from briskmoe.kernels.target import Target, interpreting


def can_stream_rows(stack: StackSpec, target: Target) -> bool:
    """Whether a dense matrix can be read in the row-major layout, which PyTorch's product needs."""
    is_hopper = target.arch == "sm_90" and not interpreting()
    return is_hopper and stack.bits == 8 and stack.group in (0, 128) and stack.rows % 32 == stack.columns % 32 == 0


def registers_needed(stack: StackSpec, tile: Tile, sums_slots: bool) -> int:
    """Left alone, the assembler takes so many more that few programs fit on a processor."""
    strips, blocks = tile.rows // 16 * tile.split // tile.warps, -(-tile.tokens // 8)
    terms = 2 * strips * ((stack.format != "int4_group" and stack.bits < 16) + bool(stack.bias_dtype))
    step = strips * (2 * stack.bits + scale_words(stack)) + (4 if tile.tokens <= 2 else 16 * blocks)
    loaded = tile.stages * (step + terms + 3) if sums_slots else tile.stages * step + terms
    decoding = 6 + 2 * tile.stages if stack.bits == 4 else 0
    return -(-(loaded + decoding + 6 * strips * blocks + 28) // 8) * 8


class StreamedProduct:
    def __init__(self, product: Product, target: Target) -> None:
        self.tile = product.tile
        self.sums_slots = product.role == "down" and product.tile.tokens == 1
        function = _by_token if self.sums_slots else _by_expert
        registers = registers_needed(product.stack, product.tile, self.sums_slots)
        self.kernel = Kernel(function, product, target, self.tile.warps, registers=min(registers, 255))
        self.blocks = -(-product.stack.rows // self.tile.rows)

    def __call__(
        self,
        source: Activations,
        stack: PackedStack,
        routing: Routing | None,
        order: Order | None,
        out: Activations,
        fixed_scale: torch.Tensor | None,
    ) -> None:
        rows = out.data.shape[0]
        if self.sums_slots:
            # Tokens vary fastest, so those that share an expert read it together, and once from memory.
            launch(self.kernel, (rows, self.blocks), source.data, stack, routing, out.data)
        else:
            groups = rows if routing else -(-rows // self.tile.tokens)
            launch(self.kernel, (self.blocks, groups), source.data, stack, routing, out.data, rows)


@gluon.jit
def _scalar(value: gl.tensor) -> gl.tensor:
    return gl.max(gl.max(gl.max(value, 2), 1), 0)


@gluon.jit
def _nth_bit(word: gl.tensor, n: gl.tensor) -> gl.tensor:
    position = 0 * n
    for power in gl.static_range(4, -1, -1):
        below = ptx.count_bits(word & (1 << position + (1 << power)) - 1)
        position += gl.where(below <= n, 1 << power, 0)
    return position


@gluon.jit
def _group_of(routing: Routing, group: gl.tensor, rows: gl.tensor, lane: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """The group's expert or -1, and in each lane the slot of that member or -1."""
    CAPACITY: gl.constexpr = P.capacity
    if P.role == "dense":
        expert = 0
        slot = group * P.tile.tokens + lane
        slot = gl.where((slot < rows) & (lane < P.tile.tokens), slot, -1)
    else:
        expert = local_expert(routing, group, P.top_k, P.stack.experts)
        slot = gl.where(lane == 0, group, -1)
        if P.tile.tokens > 1:
            # Of an expert's slots, the first of every tile's worth serves the others.
            others = ()
            for first in gl.static_range(0, CAPACITY, 32):
                others += (local_expert(routing, first + lane, P.top_k, P.stack.experts),)
            earlier, wanted, found, found_at = 0 * lane, lane, 0 * lane, 0 * lane - 32
            for index in gl.static_range(len(others)):
                is_same = others[index] == expert
                earlier += (is_same & (32 * index + lane < group)).to(gl.int32)
                later = ptx.ballot(is_same & (32 * index + lane >= group))
                is_here = (wanted >= 0) & (wanted < ptx.count_bits(later))
                found, found_at = gl.where(is_here, later, found), gl.where(is_here, 32 * index + wanted, found_at)
                wanted -= ptx.count_bits(later)
            expert = gl.where(_scalar(gl.sum(earlier, 2, keep_dims=True)) % P.tile.tokens == 0, expert, -1)
            slot = gl.where((found_at >= 0) & (lane < P.tile.tokens), (found_at & -32) + _nth_bit(found, found_at & 31), -1)
    return expert, slot


@gluon.jit
def _prefetch_strips(stack: PackedStack, expert: gl.tensor, strips: gl.tuple, is_mine: gl.tensor, P: gl.constexpr) -> None:
    WORDS: gl.constexpr = step_count(P) * P.stack.bits * 64
    count = gl.minimum(P.stack.rows // 16 - strips[0], len(strips))
    address = stack.codes + (expert * (P.stack.rows // 16) + strips[0]).to(gl.int64) * WORDS
    ptx.prefetch(address, gl.where(is_mine, count * (4 * WORDS), 0))


@gluon.jit
def _by_expert(
    source: gl.tensor, stack: PackedStack, routing: Routing, out: gl.tensor, rows: gl.tensor, P: gl.constexpr
) -> None:
    """A program multiplies some rows of one expert with a few slots that chose it."""
    STAGES: gl.constexpr = P.tile.stages
    STEPS: gl.constexpr = step_count(P)
    ROUND: gl.constexpr = STAGES * P.tile.split
    BLOCKS: gl.constexpr = (P.tile.tokens + 7) // 8
    strips, part, lane = place(gl.program_id(0), P)
    if P.role == "up":
        if gl.program_id(0) == 0:
            ptx.prefetch_line(routing.ids + gl.program_id(1))
        await_inputs(P.dependent)
    expert, slot = _group_of(routing, gl.program_id(1), rows, lane, P)
    if expert >= 0:
        if P.tile.depth > 128:
            _prefetch_strips(stack, expert, strips, (part == 0) & (lane == 0), P)
        source_rows, sums = (), zeros(4 * BLOCKS * len(strips), P)
        for block in gl.static_range(BLOCKS):
            member = ptx.from_lane(slot, member_of(lane, block, P))
            member = gl.where(member >= 0, member, ptx.from_lane(slot, 0))
            source_rows += (member // P.top_k if P.role == "up" else member,)
        terms = load_row_terms(stack, expert, strips, lane, P)
        for first in range(0, STEPS, ROUND):
            steps, weights = (), ()
            for stage in gl.static_range(STAGES):
                step = first + stage * P.tile.split + part
                steps += (gl.minimum(step, STEPS - 1) if STEPS % ROUND else step,)
                weights += ([load_weights(stack, expert, strip, steps[stage], lane, P) for strip in strips],)
            if P.role != "up":
                await_inputs(P.dependent)
            activations = ()
            for stage in gl.static_range(STAGES):
                activations += ([load_activations(source, row, steps[stage], lane, P) for row in source_rows],)
            ptx.issue_loads()
            for stage in gl.static_range(STAGES):
                products, added = (), ()
                for index in gl.static_range(len(strips)):
                    products += multiply_step(weights[stage][index], activations[stage], lane, P)
                exists = first + stage * P.tile.split + part < STEPS
                for index in gl.static_range(len(sums)):
                    added += (sums[index] + (gl.where(exists, products[index], 0.0) if STEPS % ROUND else products[index]),)
                sums = added
        _finish(sum_over_columns(sums, lane, P), terms, routing, out, strips, slot, lane, P)


@gluon.jit
def _finish(
    sums: gl.tuple, terms: gl.tuple, routing: Routing, out: gl.tensor, strips: gl.tuple, slots: gl.tensor, lane: gl.tensor,
    P: gl.constexpr,
) -> None:
    BLOCKS: gl.constexpr = (P.tile.tokens + 7) // 8
    for token in gl.static_range(min(2 * BLOCKS, P.tile.tokens)):
        slot = ptx.from_lane(slots, token // 2 * 8 + lane % 4 * 2 + token % 2)
        factor = result_factor(P.stack, "a16")
        if P.weighted:
            factor *= gl.load(routing.weights + slot, slot >= 0, 0.0)
        for index in gl.static_range(len(strips)):
            halves = ()
            for half in gl.static_range(2):
                scale, bias = terms[2 * index + half]
                total = sums[4 * (index * BLOCKS + token // 2) + 2 * half + token % 2]
                halves += (total * scale * factor + bias.to(gl.float32),)
            if P.stack.gated:
                halves = (activate(halves[0], halves[1], P),)
            elif P.role == "up":
                halves = (activate(halves[0], None, P), activate(halves[1], None, P))
            address = out + slot * P.stack.outputs + row_of(strips[index], lane, 0, P)
            for half in gl.static_range(len(halves)):
                gl.store(address + half, halves[half], (slot >= 0) & (strips[index] < P.stack.rows // 16))


@gluon.jit
def _by_token(source: gl.tensor, stack: PackedStack, routing: Routing, out: gl.tensor, P: gl.constexpr) -> None:
    """A program gives some outputs of one token, summed over all of its experts."""
    STAGES: gl.constexpr = P.tile.stages
    STEPS: gl.constexpr = step_count(P)
    ITEMS: gl.constexpr = P.top_k * STEPS
    gdc_launch_dependents()  # the layer's last kernel: whatever follows waits for it before it reads
    token = gl.program_id(0)
    strips, part, lane = place(gl.program_id(1), P)
    if P.tile.depth > 128:
        choice = lane * P.tile.split + part
        chosen = local_expert(routing, token * P.top_k + choice, P.top_k, P.stack.experts)
        _prefetch_strips(stack, chosen, strips, (choice < P.top_k) & (chosen >= 0), P)
    sums = zeros(2 * len(strips), P)
    for first in range(0, ITEMS, STAGES * P.tile.split):
        items, loaded = (), ()
        for stage in gl.static_range(STAGES):
            item = first + stage * P.tile.split + part
            slot = token * P.top_k + gl.minimum(item, ITEMS - 1) // STEPS
            expert = local_expert(routing, slot, P.top_k, P.stack.experts)
            items += ((slot, gl.minimum(item, ITEMS - 1) % STEPS, expert, item < ITEMS),)
        for stage in gl.static_range(STAGES):
            slot, step, expert, _ = items[stage]
            weights = [load_weights(stack, gl.maximum(expert, 0), strip, step, lane, P) for strip in strips]
            terms = load_row_terms(stack, gl.maximum(expert, 0), strips, lane, P)
            loaded += ((weights, terms, gl.load(routing.weights + slot) if P.weighted else 1.0),)
        gdc_wait()
        activations = [load_activations(source, one[0], one[1], lane, P) for one in items]
        ptx.issue_loads()
        for stage in gl.static_range(STAGES):
            slot, step, expert, exists = items[stage]
            added = ()
            for index in gl.static_range(len(strips)):
                products = multiply_step(loaded[stage][0][index], (activations[stage],), lane, P)
                for half in gl.static_range(2):
                    scale, bias = loaded[stage][1][2 * index + half]
                    result = products[2 * half] * scale * result_factor(P.stack, "a16")
                    if stack.bias is not None:
                        result += gl.where((step == 0) & (lane % 4 == 0), bias.to(gl.float32), 0.0)
                    result = gl.where(exists & (expert >= 0), result * loaded[stage][2], 0.0)
                    added += (sums[2 * index + half] + result,)
            sums = added
    sums = sum_over_columns(sums, lane, P)
    for index in gl.static_range(len(sums)):
        address = out + token * P.stack.rows + row_of(strips[index // 2], lane, index % 2, P)
        gl.store(address, sums[index], (lane % 4 == 0) & (strips[index // 2] < P.stack.rows // 16))
