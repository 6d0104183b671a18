"""The down GEMM for a few tokens, in which a program sums one token's experts."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.mma import main_loop
from briskmoe.kernels.nvidia.mma.decode import ALIGNED
from briskmoe.kernels.nvidia.mma.limits import can_decode_early, registers_needed
from briskmoe.kernels.nvidia.mma.weights import row_of, step_count
from briskmoe.kernels.operands import PackedStack, Routing
from briskmoe.kernels.ops.slots import await_only, local_expert, release_early
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import Gemm, Target

_can_decode_early = gluon.constexpr_function(can_decode_early)


class SummingGemm:
    def __init__(self, gemm: Gemm, target: Target) -> None:
        registers = registers_needed(gemm.stack, gemm.tile, gemm.top_k)
        self.kernel = Kernel(_decode_sum, gemm, target, gemm.tile.warps, 1, registers, ALIGNED)
        self.blocks = cdiv(gemm.stack.rows, gemm.tile.block_n)

    def __call__(
        self,
        source: torch.Tensor,
        stack: PackedStack,
        routing: Routing,
        out: torch.Tensor,
        shared: torch.Tensor | None = None,
        gate: torch.Tensor | None = None,
    ) -> None:
        """Also adds each token's row of `shared`, times its `gate`."""
        # Tokens vary fastest, so those that share an expert read it together, and once from memory.
        launch(self.kernel, (out.shape[0], self.blocks), source, stack, routing, shared, gate, out)


@gluon.constexpr_function
def _decodes_early(gemm: Gemm) -> bool:
    return _can_decode_early(gemm.stack, gemm.tile, gemm.top_k)


@gluon.constexpr_function
def _item_count(gemm: Gemm) -> int:
    """An item is `block_k` columns of one of a token's experts."""
    return gemm.top_k * -(-gemm.stack.columns // gemm.tile.block_k)


@gluon.jit(repr=named("decode_sum"))
def _decode_sum(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    shared: gl.tensor,
    gate: gl.tensor,
    out: gl.tensor,
    G: gl.constexpr,
) -> None:
    release_early(G.dependent)
    place = main_loop.place(gl.program_id(1), G)
    frags, part, lane = place
    accumulators, local, count = main_loop.zeros(2 * len(frags), G), (), _item_count(G)
    if routing.expert_map is not None and G.top_k <= 32:  # only this rank's slots are items
        experts = local_expert(
            routing, gl.program_id(0) * G.top_k + gl.minimum(lane, G.top_k - 1), G.top_k, G.stack.experts
        )
        is_local = ptx.ballot((experts >= 0) & (lane < G.top_k))
        count = main_loop.scalar(ptx.count_bits(is_local)) * (_item_count(G) // G.top_k)
        local = (ptx.nth_bit(is_local, lane), count)
    columns = ()
    for index in gl.static_range(len(accumulators)):
        columns += (gl.program_id(0) * G.stack.rows + row_of(frags[index // 2], lane, index % 2, G),)
    factor = 1.0 if gate is None else gl.load(gate + gl.program_id(0))
    for first in range(0, count, G.tile.stages * G.tile.split_k):
        loaded = _load_round(stack, routing, local, first, place, G)
        await_only(G.dependent)
        # With the first round's loads, so that it adds no wait.
        from_shared = _load_shared(shared, columns, first + part + lane % 4 == 0)
        accumulators = _add_shared(
            _add_round(source, stack, loaded, accumulators, place, G), from_shared, factor
        )
    if len(local) and count == 0:  # Triton 3.6 crashes on a branch that a constant count rules out
        await_only(G.dependent)
        accumulators = _add_shared(accumulators, _load_shared(shared, columns, part + lane % 4 == 0), factor)
    accumulators = main_loop.reduce_over_columns(accumulators, part, lane, G)
    for index in gl.static_range(len(accumulators)):
        gl.store(
            out + columns[index],
            accumulators[index],
            (lane % 4 == 0) & (frags[index // 2] < G.stack.rows // 16),
        )


@gluon.jit
def _load_shared(shared: gl.tensor, columns: gl.tuple, mask: gl.tensor) -> gl.tuple:
    return () if shared is None else [gl.load(shared + column, mask, 0.0) for column in columns]


@gluon.jit
def _add_shared(accumulators: gl.tuple, values: gl.tuple, factor: gl.tensor) -> gl.tuple:
    added = accumulators[len(values) :]  # all, where there is no shared expert
    for index in gl.static_range(len(values)):
        added += (accumulators[index] + values[index].to(gl.float32) * factor,)
    return added


@gluon.jit
def _load_round(
    stack: PackedStack,
    routing: Routing,
    local: gl.tuple,
    first: gl.tensor,
    place: gl.tuple,
    G: gl.constexpr,
) -> gl.tuple:
    """All that does not come from the up GEMM.

    Under an expert map, `local` holds the n-th local choice in lane n, and the number of items.
    """
    STAGES: gl.constexpr = G.tile.stages
    RUN: gl.constexpr = G.tile.block_k // 128
    RUNS: gl.constexpr = step_count(G) // RUN
    frags, part, lane = place
    if len(local):
        items = ()
        for stage in gl.static_range(STAGES):
            item = first + stage * G.tile.split_k + part
            items += ((gl.minimum(item, local[1] - 1), 0, item < local[1]),)
    else:
        items = main_loop.round_of(first, part, _item_count(G), G)
    choices = [((item[0] + item[1]).to(gl.uint32) // RUNS).to(gl.int32) for item in items]
    if len(local):
        choices = [ptx.from_lane(local[0], choice) for choice in choices]
    slots = [gl.program_id(0) * G.top_k + choice for choice in choices]
    starts = [((item[0] + item[1]).to(gl.uint32) % RUNS).to(gl.int32) * RUN for item in items]
    experts = [local_expert(routing, slot, G.top_k, G.stack.experts) for slot in slots]
    factors = [gl.load(routing.weights + slot) if G.weighted else 1.0 for slot in slots]
    ptx.keep_order()
    weights, terms, counts = (), (), ()
    for stage in gl.static_range(STAGES):
        expert = gl.maximum(experts[stage], 0)
        terms += (main_loop.load_row_terms(stack, expert, frags, lane, G),)
        counts += ((experts[stage] >= 0) & items[stage][2],)
        for step in gl.static_range(RUN):
            weights += (main_loop.load_step(stack, expert, frags, (starts[stage], step), lane, G),)
    if _decodes_early(G):
        weights = [[main_loop.widen_step(one, G) for one in of_step] for of_step in weights]
        ptx.keep_order()
    return slots, starts, counts, factors, weights, terms


@gluon.jit
def _add_round(
    source: gl.tensor,
    stack: PackedStack,
    loaded: gl.tuple,
    accumulators: gl.tuple,
    place: gl.tuple,
    G: gl.constexpr,
) -> gl.tuple:
    STAGES: gl.constexpr = G.tile.stages
    RUN: gl.constexpr = G.tile.block_k // 128
    slots, starts, counts, factors, weights, terms = loaded
    frags, lane, activations = place[0], place[2], ()
    for at in gl.static_range(STAGES * RUN):
        activations += (
            main_loop.load_activations(
                source, slots[at // RUN], (starts[at // RUN], at % RUN, True), lane, G
            ),
        )
    ptx.keep_order()
    for stage in gl.static_range(STAGES):
        added = ()
        for index in gl.static_range(len(frags)):
            products = main_loop.zeros(4, G)
            for at in gl.static_range(stage * RUN, (stage + 1) * RUN):
                operands = (main_loop.as_operand(activations[at], source, lane, G),)
                products = main_loop.multiply_step(weights[at][index], operands, products, G)
            for half in gl.static_range(2):
                scale, bias = terms[stage][2 * index + half]
                result = products[2 * half] * main_loop.accumulator_factor(G) * scale
                if stack.bias is not None:
                    result += gl.where((starts[stage] == 0) & (lane % 4 == 0), bias.to(gl.float32), 0.0)
                added += (accumulators[2 * index + half] + result * factors[stage],)
        accumulators = main_loop.choose(counts[stage], added, accumulators)
    return accumulators
