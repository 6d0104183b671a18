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
from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.mma import limits, main_loop, tiles
from briskmoe.kernels.nvidia.mma.decode import ALIGNED, multiply_tiles
from briskmoe.kernels.nvidia.mma.expert_tiles import grid_height, usual_tiles
from briskmoe.kernels.operands import WEIGHTS, Order, PackedStack, Routing, SharedExpert
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import CallSpec, Gemm, LayerSpec, StackSpec, Target, Tile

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
    up_height: int  # of the grid
    routed_height: int


class UpGemmWithShared:
    def __init__(self, routed: Gemm, shared: LayerSpec, call: CallSpec, target: Target) -> None:
        self.gemms = gemms = _gemms(routed, shared, call.bucket)
        registers = max(
            limits.registers_needed(each.stack, each.tile, 0) for each in (routed, gemms.up, gemms.down)
        )
        self.kernel = Kernel(_decode_with_shared, gemms, target, routed.tile.warps, 1, registers, _ALIGNED)
        self.blocks = cdiv(routed.stack.rows, routed.tile.block_n)
        self.usual_tiles = usual_tiles(routed, call, target, registers)

    def __call__(
        self,
        x: torch.Tensor,
        stack: PackedStack,
        routing: Routing,
        order: Order | None,
        out: torch.Tensor,
        shared: SharedExpert,
    ) -> torch.Tensor:
        """As `StreamedGemm`. Returns the shared expert's results."""
        tokens, gemms, blocks = x.shape[0], (self.gemms.up, self.gemms.down), self.blocks
        hidden, results = (out.new_empty((tokens, each.stack.outputs)) for each in gemms)
        ups, downs = (
            cdiv(each.stack.rows, each.tile.block_n) * cdiv(tokens, each.tile.block_m) for each in gemms
        )
        heights = cdiv(ups, blocks), grid_height(routing, order, self.usual_tiles)
        work = _Shared(hidden, results, shared.counters, ups, downs, *heights)
        grid = blocks, sum(heights) + cdiv(downs, blocks)
        launch(self.kernel, grid, x, stack, routing, order, out, *shared.layer.stacks, work, tokens)
        return results


def _gemms(routed: Gemm, spec: LayerSpec, bucket: int) -> _Gemms:
    def shared(role: str, stack: StackSpec, tile: Tile) -> Gemm:
        return Gemm(role, stack, routed.path, "a16", tile, routed.dependent, is_shared=True)

    up = shared("up", spec.up, tiles.shared_up(spec.up, bucket, routed.stack, routed.tile))
    down = shared("down", spec.down, tiles.shared_down(spec.down, bucket, routed.tile))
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
    multiply_tiles(source, stack, None, None, out, tokens, program % BLOCKS, program // BLOCKS, 0, after, G)


@gluon.jit(repr=named("up_decode_with_shared"))
def _decode_with_shared(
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
    block, height, blocks = gl.program_id(0), gl.program_id(1), gl.num_programs(0)
    tile_id = height - shared.up_height
    if (tile_id < 0) | (tile_id >= shared.routed_height):
        program = gl.where(tile_id < 0, height, tile_id - shared.routed_height) * blocks + block
        if program < gl.where(tile_id < 0, shared.up_programs, shared.down_programs):
            ticket, ended = gl.atomic_add(shared.counters, 1, sem="relaxed"), shared.counters + 1
            if ticket < shared.up_programs:
                _multiply_shared(source, up_stack, shared.hidden, tokens, ticket, (), UP)
                ptx.count_warp(ended, main_loop.place(0, UP)[2])
            else:
                after = ended, shared.up_programs * (UP.tile.warps // UP.tile.split_k)
                ticket -= shared.up_programs
                _multiply_shared(shared.hidden, down_stack, shared.results, tokens, ticket, after, DOWN)
    else:
        multiply_tiles(
            source, stack, routing, order, out, tokens, block, tile_id, shared.routed_height, (), ROUTED
        )
