"""The unit of a grouped GEMM's work: one block of an expert's rows, times one sorted tile of its slots."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.operands import Order
from briskmoe.specs import Gemm


class WorkTile(NamedTuple):
    expert: gl.tensor
    start: gl.tensor  # the position of its first slot
    tokens: gl.tensor  # 0 past the last tile
    block: gl.tensor  # of rows


@gluon.constexpr_function
def row_blocks(gemm: Gemm) -> int:
    return ((gemm.slab or gemm.stack.rows) + gemm.tile.block_n - 1) // gemm.tile.block_n


@gluon.jit
def look_up(order: Order, index: gl.tensor, total: gl.tensor, G: gl.constexpr) -> WorkTile:
    tile, block = index // row_blocks(G), index % row_blocks(G)
    expert, start, tokens = [gl.load(order.tiles + 4 * tile + field, index < total, 0) for field in (0, 1, 2)]
    return WorkTile(expert, start, tokens, block)


@gluon.jit
def source_rows(
    order: Order, tile: WorkTile, token: gl.tensor, START: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    """Which rows of the activations a tile's tokens `START + token` are, or -1."""
    if G.role == "up" and order.slot_of is not None:
        slot = gl.load(order.slot_of + (tile.start + token) + START, token < tile.tokens - START, 0)
        row = slot.to(gl.uint32) // G.top_k
    else:
        row = tile.start + token + START
    return gl.where(token < tile.tokens - START, row.to(gl.int32), -1)


@gluon.jit
def from_here_on(tile: WorkTile) -> WorkTile:
    """The same tile. What is computed from it cannot move before a loop, and hold registers through it."""
    return WorkTile(tile.expert, ptx.opaque(tile.start), ptx.opaque(tile.tokens), ptx.opaque(tile.block))
