"""A shared expert inside the launches of the streamed GEMMs, so that it adds none to a short batch."""

from dataclasses import dataclass, replace

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.common.combine import combine_with_shared
from briskmoe.kernels.common.sort import sort_slots
from briskmoe.kernels.family import BlockSchedule
from briskmoe.kernels.hopper import limits, summing
from briskmoe.kernels.hopper.layout import STEP, steps_of
from briskmoe.kernels.hopper.streamed import ALIGNED, group_count, multiply_group, streamed_gemms
from briskmoe.kernels.operands import WEIGHTS, Batch, Layer, Order, PackedStack, Routing
from briskmoe.kernels.runtime.launch import Kernel, launch
from briskmoe.specs import GROUPED, CallSpec, Gemm, LayerSpec, Plan, StackSpec, Target

_ALIGNED = *ALIGNED, "shared_source", "shared_out", *(f"shared_{name}" for name in WEIGHTS)


@dataclass(frozen=True)
class _Pair:
    routed: Gemm
    shared: Gemm


def build(
    spec: LayerSpec, shared_spec: LayerSpec, call: CallSpec, plan: Plan, target: Target
) -> BlockSchedule:
    up_gemm, down_gemm = streamed_gemms(spec, call, plan, target)
    up = _GemmPair(up_gemm, _shared_up(up_gemm, shared_spec, call.bucket), target)
    is_summing = plan.schedule in limits.SUMMING
    down = None if is_summing else _GemmPair(down_gemm, _like(down_gemm, shared_spec.down), target)
    sums = [
        _summing_kernel(down_gemm, shared_spec.down, call.bucket, is_gated, target)
        for is_gated in (False, True)
        if is_summing
    ]

    def run(layer: Layer, shared: Layer, batch: Batch, gate: torch.Tensor | None) -> None:
        x, out, tokens, routing, order = batch.x, batch.out, len(batch.x), batch.routing(), None
        if plan.path == GROUPED:
            order = sort_slots(routing, spec.up.experts, call.top_k, plan.up.tile.block_m, target)
        hidden = x.new_empty((routing.slots, spec.up.outputs), dtype=torch.bfloat16)
        shared_hidden = hidden.new_empty((tokens, shared_spec.up.outputs))
        up((x, layer.up, routing, order, hidden), (x, shared.up, shared_hidden))
        if down is None:
            grid = tokens, cdiv(spec.down.rows, down_gemm.tile.block_n)
            return launch(
                sums[gate is not None],
                grid,
                hidden,
                layer.down,
                routing,
                out,
                shared_hidden,
                shared.down,
                gate,
            )
        results, shared_results = (
            hidden.new_empty((rows, spec.down.rows)) for rows in (routing.slots, tokens)
        )
        down((hidden, layer.down, routing, order, results), (shared_hidden, shared.down, shared_results))
        combine_with_shared(results, routing, shared_results, gate, out, spec, target)

    return run


def _like(routed: Gemm, stack: StackSpec) -> Gemm:
    """With the same warps, and no more bytes in flight."""
    tile = routed.tile
    stages = min(max(tile.stages * routed.stack.bits // stack.bits, 1), cdiv(steps_of(stack), tile.split_k))
    return replace(
        routed,
        stack=stack,
        tile=replace(tile, block_k=STEP, stages=stages),
        top_k=1,
        capacity=0,
        weighted=False,
        is_shared=True,
    )


def _shared_up(routed: Gemm, spec: LayerSpec, bucket: int) -> Gemm:
    gemm = replace(_like(routed, spec.up), activation=spec.activation)
    if bucket <= gemm.tile.block_m:
        return gemm
    # All tokens choose this expert, so its tile is wide. That leaves fewer registers for the weights.
    block_m, stages = (2, gemm.tile.stages) if bucket == 2 else (8, min(gemm.tile.stages, 2))
    return replace(gemm, tile=replace(gemm.tile, block_m=block_m, stages=stages))


def _summing_kernel(routed: Gemm, stack: StackSpec, bucket: int, is_gated: bool, target: Target) -> Kernel:
    shared, tile = _like(routed, stack), routed.tile
    shared = replace(shared, tile=replace(shared.tile, stages=min(shared.tile.stages, 2)), weighted=is_gated)
    # The shared expert's first round is held through all the others.
    held = shared.tile.stages * (tile.block_n // 16 * tile.split_k // tile.warps) * (2 * stack.bits + 4)
    registers = limits.registers_needed(routed.stack, tile, routed.top_k, held)
    # A program of a second wave would load its weights only after the up GEMM, so squeeze them into one.
    in_one_wave = limits.most_registers(tile.warps * cdiv(routed.stack.rows, tile.block_n * target.sm_count))
    if bucket == 1 and in_one_wave >= 0.75 * registers:
        registers = min(registers, in_one_wave)
    return Kernel(_by_token, _Pair(routed, shared), target, tile.warps, 1, registers, _ALIGNED)


class _GemmPair:
    def __init__(self, routed: Gemm, shared: Gemm, target: Target) -> None:
        registers = max(limits.registers_needed(each.stack, each.tile, 0) for each in (routed, shared))
        self.kernel = Kernel(
            _by_expert, _Pair(routed, shared), target, routed.tile.warps, 1, registers, _ALIGNED
        )
        self.block_m = shared.tile.block_m
        self.blocks, self.shared_blocks = (
            cdiv(each.stack.rows, each.tile.block_n) for each in (routed, shared)
        )

    def __call__(
        self,
        routed: tuple[torch.Tensor, PackedStack, Routing, Order | None, torch.Tensor],
        shared: tuple[torch.Tensor, PackedStack, torch.Tensor],
    ) -> None:
        tokens = shared[2].shape[0]
        shared_lines = cdiv(self.shared_blocks * cdiv(tokens, self.block_m), self.blocks)
        grid = self.blocks, shared_lines + group_count(routed[2], routed[3])
        launch(self.kernel, grid, *routed, *shared, tokens, shared_lines)


@gluon.jit
def _by_expert(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: gl.tensor,
    shared_source: gl.tensor,
    shared_stack: PackedStack,
    shared_out: gl.tensor,
    tokens: gl.tensor,
    shared_lines: gl.tensor,
    P: gl.constexpr,
) -> None:
    """The grid's first lines are the shared expert's, whose up GEMM need not wait for the routing."""
    ROUTED: gl.constexpr = P.routed
    SHARED: gl.constexpr = P.shared
    BLOCKS: gl.constexpr = (SHARED.stack.rows + SHARED.tile.block_n - 1) // SHARED.tile.block_n
    block, line = gl.program_id(0), gl.program_id(1)
    if line >= shared_lines:
        multiply_group(source, stack, routing, order, out, tokens, block, line - shared_lines, ROUTED)
    else:
        program = line * gl.num_programs(0) + block
        if program // BLOCKS * SHARED.tile.block_m < tokens:
            multiply_group(
                shared_source,
                shared_stack,
                None,
                None,
                shared_out,
                tokens,
                program % BLOCKS,
                program // BLOCKS,
                SHARED,
            )


@gluon.jit
def _by_token(
    source: gl.tensor,
    stack: PackedStack,
    routing: Routing,
    out: gl.tensor,
    shared_source: gl.tensor,
    shared_stack: PackedStack,
    gate: gl.tensor,
    P: gl.constexpr,
) -> None:
    ROUTED: gl.constexpr = P.routed
    SHARED: gl.constexpr = P.shared
    ROUND: gl.constexpr = SHARED.tile.stages * SHARED.tile.split_k
    place = summing.start_token(ROUTED)
    early = summing.load_round(shared_stack, None, gate, (), 0, place, SHARED)
    sums = summing.add_routed(source, stack, routing, place, ROUTED)
    sums = summing.add_round(shared_source, shared_stack, early, sums, place, SHARED)
    for first in range(ROUND, summing.item_count(SHARED), ROUND):
        loaded = summing.load_round(shared_stack, None, gate, (), first, place, SHARED)
        sums = summing.add_round(shared_source, shared_stack, loaded, sums, place, SHARED)
    summing.store_token(sums, out, place, ROUTED)
