"""The order of the sweep's work: the tiles of one block of rows after another, and the sums in between.

A sum is a `WorkTile` too, whose slots are whole tokens and whose block is inverted. The sums of a block come
after all its tiles, so a program only ever waits for work that a running program has drawn.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.work_tile import WorkTile, row_blocks
from briskmoe.kernels.operands import Order

_LANES = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))


class Sweep(NamedTuple):
    """What the host knows."""

    tokens: int
    sum_tokens: int  # of one sum
    lag: int  # tiles between the last of a block and its first sum


class Queue(NamedTuple):
    tiles: gl.tensor  # of one block, as are the sums
    sums: gl.tensor
    share: gl.tensor  # of the tickets that are sums, in units of 2^-31


class Work(NamedTuple):
    block: gl.tensor  # inverted for a sum
    place: gl.tensor  # among the block's tiles or sums
    entry: gl.tensor  # a tile's, in the sort's list


@gluon.jit
def _lane() -> gl.tensor:
    return ptx.opaque(gl.arange(0, 32, _LANES))


@gluon.jit
def queue_of(order: Order, sweep: Sweep) -> Queue:
    tiles, sums = gl.load(order.tile_count), gl.cdiv(sweep.tokens, sweep.sum_tokens)
    # Rounded down by more than the division's error, so that no sum comes early.
    share = sums.to(gl.float32) / (tiles + sums).to(gl.float32) * (2.0**31 - 2.0**11)
    return Queue(tiles, sums, share.to(gl.int32))


@gluon.jit
def _sums_before(ticket: gl.tensor, queue: Queue, sweep: Sweep) -> gl.tensor:
    mixed = gl.maximum(ticket - queue.tiles - sweep.lag, 0)
    return ptx.apply("mul.hi.u32 $0, $1, $2;", 2 * mixed, queue.share, 0)


@gluon.jit
def work_of(ticket: gl.tensor, order: Order, queue: Queue, sweep: Sweep, G: gl.constexpr) -> Work:
    sums = gl.maximum(_sums_before(ticket, queue, sweep), ticket - queue.tiles * row_blocks(G))
    is_sum = (ticket - sums == queue.tiles * row_blocks(G)) | (_sums_before(ticket + 1, queue, sweep) > sums)
    index = gl.where(is_sum, sums, ticket - sums).to(gl.uint32)
    per_block = gl.where(is_sum, queue.sums, queue.tiles).to(gl.uint32)
    block, place = (index // per_block).to(gl.int32), (index % per_block).to(gl.int32)
    # A lane for each field. ptxas would wait at once for values that it knows to be uniform.
    entry = gl.load(order.tiles + 4 * place + _lane() % 4, is_sum == 0, 0)
    return Work(gl.where(is_sum, ~block, block), place, entry)


@gluon.jit
def as_tile(work: Work) -> WorkTile:
    lane = _lane()
    expert, start, tokens = [gl.sum(gl.where(lane == at, work.entry, 0), 0) for at in (0, 1, 2)]
    return WorkTile(expert, start, tokens, work.block)


@gluon.jit
def as_sum(work: Work, sweep: Sweep) -> WorkTile:
    first = work.place * sweep.sum_tokens
    return WorkTile(first, first, gl.minimum(sweep.tokens - first, sweep.sum_tokens), work.block)
