"""The producer's copies of a tile's tokens, by `cp.async`. Eight lanes copy 128 bytes of one token.

Each token keeps its address in registers of its own. If all were computed into the same ones, each copy
would wait until the one before had read them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.wgmma.pipeline import Pipeline, rows_of
from briskmoe.kernels.nvidia.work_tile import WorkTile, source_rows
from briskmoe.kernels.operands import Order
from briskmoe.kernels.runtime.gluon_names import load_gathered
from briskmoe.specs import Gemm

_AT_ONCE = gl.constexpr(16)  # tokens, by the four warps


@gluon.constexpr_function
def _item_bytes(gemm: Gemm) -> int:
    return 1 if gemm.precision == "a8" else 2


@gluon.constexpr_function
def _layout(gemm: Gemm) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 16 // _item_bytes(gemm)], [4, 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _chunk(gemm: Gemm) -> int:
    """The tokens that are skipped together if the tile has none of them."""
    return min(gemm.tile.block_m, 32 if gemm.tile.block_m <= 64 else 64)


@gluon.jit
def first_addresses(data: gl.tensor, order: Order, tile: WorkTile, G: gl.constexpr) -> gl.tuple:
    """For each chunk, where the lane's bytes of its tokens start."""
    CHUNK: gl.constexpr = _chunk(G)
    TOKENS: gl.constexpr = G.tile.block_m
    addresses = ()
    for start in gl.static_range(0, TOKENS, CHUNK):
        row = source_rows(order, tile, start, min(CHUNK, TOKENS - start), gl.SliceLayout(1, _layout(G)), G)
        first = data + row.to(gl.int64) * G.stack.columns
        addresses += (first.to(gl.int64) + 16 * (ptx.lane_of(row) & 7),)
    return addresses


@gluon.jit
def copy_step(
    pipeline: Pipeline,
    stage: gl.tensor,
    addresses: gl.tuple,
    tile: WorkTile,
    step: gl.tensor,
    G: gl.constexpr,
) -> gl.tuple:
    """Returns the addresses, advanced to that step."""
    CHUNK: gl.constexpr = _chunk(G)
    RUN: gl.constexpr = 16 // _item_bytes(G)
    addresses = [
        ptx.advance(each, gl.minimum(step, 1), G.tile.block_k * _item_bytes(G)) for each in addresses
    ]
    column = gl.arange(0, G.tile.block_k, gl.SliceLayout(0, _layout(G)))[None, :]
    offset = column % RUN + column // (8 * RUN) * (8 * RUN)  # the address has the rest
    offset = gl.max_contiguous(gl.multiple_of(offset, [RUN, RUN]), [1, RUN])
    for chunk in gl.static_range(len(addresses)):
        into = rows_of(pipeline.tokens, stage, chunk * CHUNK, addresses[chunk].shape[0])
        token = gl.arange(0, into.shape[0], gl.SliceLayout(1, _layout(G)))[:, None]
        # Only the first term differs between lanes, and the second is a constant.
        inside = token % _AT_ONCE - ptx.opaque(tile.tokens) < -(token // _AT_ONCE * _AT_ONCE + chunk * CHUNK)
        if G.stack.columns % G.tile.block_k:
            inside &= step * G.tile.block_k + column < G.stack.columns
        address = gl.multiple_of(addresses[chunk].to(gl.pointer_type(into.dtype)), 16)
        # Chunks past the last token keep what they held; their results are never stored.
        if chunk == 0 or tile.tokens > chunk * CHUNK:
            load_gathered(into, address[:, None] + offset, inside)
    return addresses
