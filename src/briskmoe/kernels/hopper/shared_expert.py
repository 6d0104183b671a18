"""A shared expert inside the launch of the streamed up GEMM, so that it adds none to a short batch.

The launch's first and last programs are the shared expert's, and each draws a ticket for its work. The first
tickets are the up GEMM, which need not wait for the routing. The others are the down GEMM, which waits until
a counter says that the up GEMM has ended. It cannot hang, since every earlier ticket's program has started.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.common.combine import combine_with_shared
from briskmoe.kernels.common.sort import sort_slots
from briskmoe.kernels.family import BlockSchedule
from briskmoe.kernels.hopper import limits, ptx, streamed_rules, warp
from briskmoe.kernels.hopper.groups import line_count, usual_lines
from briskmoe.kernels.hopper.streamed import ALIGNED, StreamedGemm, multiply_groups, streamed_gemms
from briskmoe.kernels.hopper.summing import SummingGemm
from briskmoe.kernels.operands import WEIGHTS, Batch, Layer, Order, PackedStack, Routing
from briskmoe.kernels.runtime.launch import Kernel, launch
from briskmoe.specs import GROUPED, CallSpec, Gemm, LayerSpec, Plan, StackSpec, Target, Tile

_ALIGNED = (
    *ALIGNED,
    "shared.hidden",
    "shared.results",
    *(f"{role}_{name}" for role in ("up", "down") for name in WEIGHTS),
)


@dataclass(frozen=True)
class _Gemms:
    routed: Gemm
    up: Gemm
    down: Gemm


class _Shared(NamedTuple):
    hidden: torch.Tensor
    results: torch.Tensor
    counters: torch.Tensor  # of the tickets, and of the warps that have stored their part of `hidden`
    up_programs: int
    down_programs: int
    up_lines: int  # of the grid
    routed_lines: int


def build(
    spec: LayerSpec, shared_spec: LayerSpec, call: CallSpec, plan: Plan, target: Target
) -> BlockSchedule:
    up_gemm, down_gemm = streamed_gemms(spec, call, plan, target)
    gemms = _gemms(up_gemm, shared_spec, call.bucket)
    registers = max(
        limits.registers_needed(each.stack, each.tile, 0) for each in (up_gemm, gemms.up, gemms.down)
    )
    up = Kernel(_by_expert, gemms, target, up_gemm.tile.warps, 1, registers, _ALIGNED)
    down, summing = StreamedGemm(down_gemm, call, target), SummingGemm(down_gemm, target)
    blocks, usual = cdiv(spec.up.rows, up_gemm.tile.block_n), usual_lines(up_gemm, call, target, registers)

    def run(
        layer: Layer, shared: Layer, batch: Batch, gate: torch.Tensor | None, counters: torch.Tensor
    ) -> None:
        x, out, tokens, routing, order = batch.x, batch.out, len(batch.x), batch.routing(), None
        if plan.path == GROUPED:
            order = sort_slots(routing, spec.up.experts, call.top_k, plan.up.tile.block_m, target)
        hidden = x.new_empty((routing.slots, spec.up.outputs), dtype=torch.bfloat16)
        up_programs, down_programs = [
            cdiv(each.stack.rows, each.tile.block_n) * cdiv(tokens, each.tile.block_m)
            for each in (gemms.up, gemms.down)
        ]
        its_hidden, its_results = (hidden.new_empty((tokens, each.outputs)) for each in shared_spec.stacks)
        up_lines, lines = cdiv(up_programs, blocks), line_count(routing, order, usual)
        its = _Shared(its_hidden, its_results, counters, up_programs, down_programs, up_lines, lines)
        grid = blocks, up_lines + lines + cdiv(down_programs, blocks)
        launch(up, grid, x, layer.up, routing, order, hidden, shared.up, shared.down, its, tokens)
        if plan.schedule in limits.SUMMING:
            return summing(hidden, layer.down, routing, out, its.results, gate)
        results = hidden.new_empty((routing.slots, spec.down.rows))
        down(hidden, layer.down, routing, order, results)
        combine_with_shared(results, routing, its.results, gate, out, spec, target)

    return run


def _gemms(routed: Gemm, spec: LayerSpec, bucket: int) -> _Gemms:
    def shared(role: str, stack: StackSpec, tile: Tile) -> Gemm:
        return Gemm(role, stack, routed.path, "a16", tile, routed.dependent, is_shared=True)

    up = shared("up", spec.up, streamed_rules.shared_up(spec.up, bucket, routed.stack, routed.tile))
    down = shared("down", spec.down, streamed_rules.shared_down(spec.down, bucket, routed.tile))
    return _Gemms(routed, replace(up, activation=spec.activation), down)


@gluon.jit
def _multiply_shared(
    source: gl.tensor,
    stack: PackedStack,
    out: gl.tensor,
    tokens: gl.tensor,
    program: gl.tensor,
    after: gl.tuple,
    G: gl.constexpr,
) -> None:
    BLOCKS: gl.constexpr = (G.stack.rows + G.tile.block_n - 1) // G.tile.block_n
    multiply_groups(source, stack, None, None, out, tokens, program % BLOCKS, program // BLOCKS, 0, after, G)


@gluon.jit
def _by_expert(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: gl.tensor,
    up_stack: PackedStack,
    down_stack: PackedStack,
    shared: _Shared,
    tokens: gl.tensor,
    P: gl.constexpr,
) -> None:
    ROUTED: gl.constexpr = P.routed
    UP: gl.constexpr = P.up
    DOWN: gl.constexpr = P.down
    block, line, blocks = gl.program_id(0), gl.program_id(1), gl.num_programs(0)
    group = line - shared.up_lines
    if (group < 0) | (group >= shared.routed_lines):
        program = gl.where(group < 0, line, group - shared.routed_lines) * blocks + block
        if program < gl.where(group < 0, shared.up_programs, shared.down_programs):
            ticket, ended = gl.atomic_add(shared.counters, 1, sem="relaxed"), shared.counters + 1
            if ticket < shared.up_programs:
                _multiply_shared(source, up_stack, shared.hidden, tokens, ticket, (), UP)
                ptx.count_warp(ended, warp.place(0, UP)[2])
            else:
                after = ended, shared.up_programs * (UP.tile.warps // UP.tile.split_k)
                ticket -= shared.up_programs
                _multiply_shared(shared.hidden, down_stack, shared.results, tokens, ticket, after, DOWN)
    else:
        multiply_groups(
            source, stack, routing, order, out, tokens, block, group, shared.routed_lines, (), ROUTED
        )
