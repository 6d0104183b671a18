"""One GEMM of a layer on row-major or borrowed weights: find the rows, multiply, finish."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.operands import WEIGHTS, Activations, Order, PackedStack, Routing
from briskmoe.kernels.ops.activation import activate
from briskmoe.kernels.ops.addressing import row_offsets
from briskmoe.kernels.ops.elements import encode_fp8, fp8_scale, store_mxfp4
from briskmoe.kernels.ops.slots import await_inputs, local_expert, tile_of_turn
from briskmoe.kernels.portable.main_loop import multiply
from briskmoe.kernels.portable.units import matrix_units
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import GROUPED, Gemm, Target

_ALIGNED = "source.data", *WEIGHTS, "order", "out.data", "partials"
_PROGRAMS_PER_SM = 12  # a multiple of most numbers that fit at once; each takes several tiles


@dataclass(frozen=True)
class _Pass:
    gemm: Gemm
    units: str
    full_sums: bool  # the matrix units add in float32, whatever they multiply
    chiplets: int
    multiplies: bool
    finishes: bool  # a GEMM whose columns are split is finished by a second launch


class PortableGemm:
    def __init__(self, gemm: Gemm, target: Target) -> None:
        self.gemm, self.most_programs, tile = gemm, _PROGRAMS_PER_SM * target.sm_count, gemm.tile
        units = matrix_units(gemm.stack, gemm.precision, tile.block_k, target)
        # On the other paths, the tiles that have work crowd at the start, and no two share weights.
        chiplets = target.chiplets if gemm.path == GROUPED else 1
        first = _Pass(gemm, units, target.is_amd, chiplets, True, tile.split_k == 1)
        self.kernels = [
            (Kernel(_gemm, first, target, tile.warps, tile.stages, aligned=_ALIGNED), tile.split_k)
        ]
        if tile.split_k > 1:
            last = replace(first, multiplies=False, finishes=True)
            self.kernels += [(Kernel(_gemm, last, target, tile.warps, aligned=_ALIGNED), 1)]

    def __call__(
        self,
        source: Activations,
        stack: PackedStack,
        routing: Routing | None,
        order: Order | None,
        out: Activations,
        fixed_scale: torch.Tensor | None = None,
    ) -> None:
        tile, width = self.gemm.tile, self.gemm.stack.rows
        rows = routing.slots if routing else len(source.data)
        groups = len(order.tiles) if order else rows if routing else cdiv(rows, tile.block_m)
        programs = min(groups * cdiv(width, tile.block_n), self.most_programs)
        partials = None
        if tile.split_k > 1:
            partials = source.data.new_empty((tile.split_k, rows, width), dtype=torch.float32)
        for kernel, parts in self.kernels:
            launch(kernel, (programs, parts), source, stack, routing, order, out, fixed_scale, partials, rows)


@triton.jit
def _group_of(
    routing: Routing, order: Order, group: tl.tensor, rows: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A group's expert or -1, and for each member its row in the scratch, its slot and whether it exists."""
    member = tl.arange(0, G.tile.block_m)
    if G.role == "dense":
        expert = 0 * group
        exists = group * G.tile.block_m + member < rows
        slot = tl.where(exists, group * G.tile.block_m + member, 0)
        row = slot
    elif G.path == "grouped":
        expert = tl.load(order.tiles + 4 * group)
        exists = member < tl.load(order.tiles + 4 * group + 2)
        row = tl.load(order.tiles + 4 * group + 1) + tl.where(exists, member, 0)
        slot = tl.load(order.slot_of + row)
    else:
        expert = local_expert(routing, group, G.top_k, G.stack.experts)
        exists = member == 0
        slot = group + 0 * member
        if G.path == "small_batch":
            # An expert's slots go in runs of block_m. The program of a run's first slot does the run.
            other = tl.arange(0, G.capacity)
            is_same = local_expert(routing, other, G.top_k, G.stack.experts) == expert
            expert = tl.where(
                tl.sum((is_same & (other < group)).to(tl.int32)) % G.tile.block_m == 0, expert, -1
            )
            seen = tl.cumsum((is_same & (other >= group)).to(tl.int32), 0)
            slot = tl.sum((seen[None, :] <= member[:, None]).to(tl.int32), 1)
            exists = slot < G.capacity
            slot = tl.where(exists, slot, group)
        row = slot
    return expert, row.to(tl.int64), slot, exists


@triton.jit
def _store_hidden(
    out: Activations,
    hidden: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    block: tl.tensor,
    fixed_scale: tl.tensor,
    G: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = hidden.shape[1]
    column = block * WIDTH + tl.arange(0, WIDTH)[None, :]
    hidden = tl.where(column < G.stack.outputs, hidden, 0.0)
    if G.output_precision == "a4":
        store_mxfp4(out, hidden, row, exists, block * WIDTH, G.stack.outputs)
    else:
        if G.output_precision == "a8":
            if fixed_scale is None:
                scale = fp8_scale(tl.max(tl.abs(hidden), 1), out.data.dtype.element_ty)  # type: ignore[attr-defined]
            else:
                scale = tl.zeros([hidden.shape[0]], tl.float32) + tl.load(fixed_scale)
            tl.store(out.scales + row * ((G.stack.outputs + WIDTH - 1) // WIDTH) + block, scale, exists)
            hidden = encode_fp8(hidden, scale, out.data.dtype.element_ty, VIA_FP16=True)  # type: ignore[attr-defined]
        inside = exists[:, None] & (column < G.stack.outputs)
        tl.store(out.data + row[:, None] * G.stack.outputs + column, hidden, inside)


@triton.jit(repr=named("portable"))
def _gemm(
    source: Activations,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: Activations,
    fixed_scale: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    PASS: tl.constexpr,
) -> None:
    G: tl.constexpr = PASS.gemm
    ROWS: tl.constexpr = G.tile.block_n
    TOKENS: tl.constexpr = G.tile.block_m
    SPLIT: tl.constexpr = G.tile.split_k
    UNITS: tl.constexpr = PASS.units
    FULL_SUMS: tl.constexpr = PASS.full_sums
    N: tl.constexpr = G.stack.rows
    BLOCKS: tl.constexpr = (N + ROWS - 1) // ROWS
    await_inputs(G.dependent)
    if G.role == "dense":
        groups = tl.cdiv(rows, TOKENS)
    else:
        groups = tl.load(order.tile_count) if G.path == "grouped" else rows
    for turn in range(tl.program_id(0), groups * BLOCKS, tl.num_programs(0)):
        tile = tile_of_turn(turn, groups * BLOCKS, PASS.chiplets)
        expert, row, slot, exists = _group_of(routing, order, tile // BLOCKS, rows, G)
        if expert >= 0:
            column = tile % BLOCKS * ROWS + tl.arange(0, ROWS)
            inside = exists[:, None] & (column < N)[None, :]
            weight_row = column % N
            if PASS.multiplies:
                source_row = (slot // G.top_k).to(tl.int64) if G.role == "up" else row
                z = tl.trans(
                    multiply(
                        source, source_row, stack, expert, weight_row, tl.program_id(1), UNITS, FULL_SUMS, G
                    )
                )
            else:
                z = tl.zeros([TOKENS, ROWS], tl.float32)
                for part in tl.static_range(SPLIT):
                    z += tl.load(partials + (part * rows + row)[:, None] * N + column[None, :], inside, 0.0)

            if not PASS.finishes:
                tl.store(partials + (tl.program_id(1) * rows + row)[:, None] * N + column[None, :], z, inside)
            else:
                if stack.row_scale is not None:
                    z *= tl.load(stack.row_scale + row_offsets(expert, weight_row, "row_scale", G))[None, :]
                if G.weighted and G.role == "up":
                    z *= tl.load(routing.weights + slot)[:, None]
                if stack.bias is not None:
                    bias = tl.load(stack.bias + row_offsets(expert, weight_row, "bias", G))
                    z += bias.to(tl.float32)[None, :]
                if G.role == "up":
                    if G.stack.gated:
                        gate, up = tl.split(tl.reshape(z, [TOKENS, ROWS // 2, 2]))
                        hidden = activate(gate, up, G)
                    else:
                        hidden = activate(z, None, G)
                    _store_hidden(out, hidden, row, exists, tile % BLOCKS, fixed_scale, G)
                elif G.output_precision == "sum":
                    if G.weighted:
                        z *= tl.load(routing.weights + slot)[:, None]
                    token = (slot // G.top_k).to(tl.int64)
                    tl.atomic_add(out.data + token[:, None] * N + column[None, :], z, inside, sem="relaxed")
                else:
                    tl.store(out.data + row[:, None] * N + column[None, :], z, inside)
