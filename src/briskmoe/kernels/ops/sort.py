"""A counting sort of slots by expert, in two launches, or in one where a single program takes all slots.

Slots of one expert come in no fixed order. No result depends on it: a GEMM treats each row alike.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.operands import Order, Routing
from briskmoe.kernels.ops.slots import await_inputs, local_expert
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import Target

_MOST_BLOCKS = 32


@dataclass(frozen=True)
class _Sort:
    experts: int
    top_k: int
    dependent: bool
    width: int = 1024  # slots that a program takes at a time

    @property
    def bins(self) -> int:
        return max(int(triton.next_power_of_2(self.experts)), 32)


def most_tiles(slots: int, experts: int, tile_tokens: int) -> int:
    return min(slots, slots // tile_tokens + experts)


def sort_slots(routing: Routing, experts: int, top_k: int, tile_tokens: int, target: Target) -> Order:
    sort, count, scatter = _kernels(experts, top_k, target)
    slots = routing.slots
    blocks = min(cdiv(slots, sort.width), _MOST_BLOCKS)
    shapes = (slots, slots, (most_tiles(slots, experts, tile_tokens), 4), 3, (blocks, sort.bins))
    order = Order(*(routing.ids.new_empty(shape, dtype=torch.int32) for shape in shapes))
    if blocks > 1:
        launch(count, (blocks, 1), routing, order)
    launch(scatter, (blocks, 1), routing, order, tile_tokens)
    return order


def list_rows(counts: torch.Tensor, capacity: int, tile_tokens: int, target: Target) -> Order:
    """The tiles of expert-major input, which is in order already: a row's position is its slot."""
    experts = counts.shape[0]
    tiles = counts.new_empty((experts * cdiv(capacity, tile_tokens), 4))
    order = Order(None, None, tiles, counts.new_empty(3), None)
    launch(_listing_kernel(experts, target), (1, 1), counts, order, capacity, tile_tokens)
    return order


@functools.cache
def _listing_kernel(experts: int, target: Target) -> Kernel:
    return Kernel(_list_rows, _Sort(experts, 1, target.dependent_launch), target, aligned=("order",))


@functools.cache
def _kernels(experts: int, top_k: int, target: Target) -> tuple[_Sort, Kernel, Kernel]:
    sort = _Sort(experts, top_k, target.dependent_launch)
    count, scatter = (Kernel(each, sort, target, warps=8, aligned=("order",)) for each in (_count, _scatter))
    return sort, count, scatter


@triton.jit(repr=named("sort_count"))
def _count(routing: Routing, order: Order, S: tl.constexpr) -> None:
    """Count this block's slots of each expert, and note each slot's rank among them."""
    await_inputs(S.dependent)
    counts = order.counts + tl.program_id(0) * S.bins
    tl.store(counts + tl.arange(0, S.bins), 0)
    tl.debug_barrier()
    for first in range(tl.program_id(0) * S.width, routing.slots, tl.num_programs(0) * S.width):
        slot = first + tl.arange(0, S.width)
        expert = local_expert(routing, slot, S.top_k, S.experts)
        rank = tl.atomic_add(counts + expert, 1, expert >= 0, sem="relaxed")
        tl.store(order.position_of + slot, rank, expert >= 0)


@triton.jit(repr=named("sort_scatter"))
def _scatter(routing: Routing, order: Order, tile_tokens: tl.tensor, S: tl.constexpr) -> None:
    BINS: tl.constexpr = S.bins
    block, blocks = tl.program_id(0), tl.num_programs(0)
    if blocks == 1:
        _count(routing, order, S)
        tl.debug_barrier()
    elif S.dependent:
        gdc_launch_dependents()  # before the wait, so that the input is prepared beside both launches
        gdc_wait()
    bins = tl.arange(0, BINS)
    total = tl.zeros([BINS], tl.int32)
    earlier = tl.zeros([BINS], tl.int32)
    for first_block in range(0, blocks, 8):
        other = first_block + tl.arange(0, 8)[:, None]
        counts = tl.load(order.counts + other * BINS + bins[None, :], other < blocks, 0)
        total += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(other < block, counts, 0), 0)
    start = tl.cumsum(total, 0) - total
    for first in range(block * S.width, routing.slots, blocks * S.width):
        slot = first + tl.arange(0, S.width)
        expert = local_expert(routing, slot, S.top_k, S.experts)
        rank = tl.load(order.position_of + slot, expert >= 0, 0)
        position = tl.gather(start + earlier, tl.maximum(expert, 0), 0) + rank
        tl.store(order.position_of + slot, tl.where(expert >= 0, position, -1), slot < routing.slots)
        tl.store(order.slot_of + position, slot, expert >= 0)
    _write_tiles(order, total, start, tile_tokens)


@triton.jit(repr=named("list_tiles"))
def _list_rows(
    counts: tl.tensor, order: Order, capacity: tl.tensor, tile_tokens: tl.tensor, S: tl.constexpr
) -> None:
    await_inputs(S.dependent)
    bins = tl.arange(0, S.bins)
    total = tl.minimum(tl.maximum(tl.load(counts + bins, bins < S.experts, 0), 0), capacity)
    _write_tiles(order, total, bins * capacity, tile_tokens)


@triton.jit
def _write_tiles(order: Order, total: tl.tensor, start: tl.tensor, tile_tokens: tl.tensor) -> None:
    """From each expert's number of slots and first position."""
    bins, block, blocks = tl.arange(0, total.shape[0]), tl.program_id(0), tl.num_programs(0)
    # A wide tile's time grows in units of 32 slots. An expert's units are shared evenly among its tiles.
    unit = tl.minimum(tile_tokens, 32)
    tiles, units = tl.cdiv(total, tile_tokens), tl.cdiv(total, unit)
    share = units // tl.maximum(tiles, 1)
    first_longer = tiles * (share + 1) - units
    first_tile = tl.cumsum(tiles, 0) - tiles
    for index in range(block, tl.max(tiles, 0), blocks):
        before = unit * (index * share + tl.maximum(index - first_longer, 0))
        entry = order.tiles + 4 * (first_tile + index)
        tl.store(entry, bins, index < tiles)
        tl.store(entry + 1, start + before, index < tiles)
        tl.store(
            entry + 2, tl.minimum(unit * (share + (index >= first_longer)), total - before), index < tiles
        )
    if block == 0:
        tl.store(order.tile_count, tl.sum(tiles, 0))
        tl.store(order.tile_count + 1, tl.sum(total, 0))
        tl.store(order.tile_count + 2, 0)
