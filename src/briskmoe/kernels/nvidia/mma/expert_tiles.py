"""Which slots a program of the streamed GEMM multiplies. An expert tile is one expert with a few slots.

Without a sort, a program starts for every slot, and leaves at once unless its slot is the first of a tile.
Even that takes time, so under an expert map programs start only for the rank's usual share.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.mma import main_loop
from briskmoe.kernels.nvidia.mma.limits import resident_programs
from briskmoe.kernels.operands import Order, Routing
from briskmoe.kernels.ops.slots import local_expert
from briskmoe.specs import GROUPED, CallSpec, Gemm, Target


def usual_tiles(gemm: Gemm, call: CallSpec, target: Target, registers: int) -> int:
    """The expert tiles that a rank usually has, or as many as fill the GPU.

    Most slots belong to other ranks, and even a program that finds no work takes time to start.
    """
    tile_count = mean = call.slots_per_expert(gemm.stack.experts)  # of one expert
    if gemm.path == GROUPED:
        tile_count = max(1 - math.exp(-mean), mean / gemm.tile.block_m + 0.5 * (mean > gemm.tile.block_m / 2))
    programs = resident_programs(gemm.tile, registers) * target.sm_count
    blocks = cdiv(gemm.stack.rows, gemm.tile.block_n)
    return max(math.ceil(tile_count * gemm.stack.experts), cdiv(programs, blocks))


def grid_height(routing: Routing, order: Order | None, usual: int) -> int:
    """The extent of `program_id(1)`. Under an expert map it is smaller, and programs loop over tiles."""
    tile_count = order.tiles.shape[0] if order else routing.slots
    return tile_count if routing.expert_map is None else min(tile_count, usual)


@gluon.jit
def expert_tile(
    routing: Routing, order: Order, tile_id: gl.tensor, rows: gl.tensor, lane: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """The tile's expert or -1, its n-th slot or -1 in lane n, and the number of tiles."""
    if G.role == "dense" or G.is_shared:
        expert, tile_count = 0, gl.cdiv(rows, G.tile.block_m)
        slot = tile_id * G.tile.block_m + lane
        slot = gl.where((slot < rows) & (lane < G.tile.block_m), slot, -1)
    elif order is not None:
        entry = order.tiles + 4 * tile_id  # read before it is known to exist, which saves a round trip
        expert, start, count = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        tile_count = gl.load(order.tile_count)
        expert = gl.where(tile_id < tile_count, expert, -1)
        slot = gl.load(order.slot_of + start + lane, (lane < count) & (expert >= 0), -1)
    else:
        if routing.expert_map is not None:
            experts = _experts_of_all(routing, lane, G)
            expert, first, tile_count = _nth_local(experts, tile_id, lane)
        else:
            expert, first, tile_count = (
                local_expert(routing, tile_id, G.top_k, G.stack.experts),
                tile_id,
                rows,
            )
            experts = _experts_of_all(routing, lane, G) if G.tile.block_m > 1 else ()
        slot = gl.where(lane == 0, first, -1)
        if G.tile.block_m > 1:
            expert, slot = _run_from(first, expert, experts, lane, G)
    return expert, slot, tile_count


@gluon.jit
def _experts_of_all(routing: Routing, lane: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """Of 32 slots at a time."""
    CAPACITY: gl.constexpr = G.capacity
    experts = ()
    for first in gl.static_range(0, CAPACITY, 32):
        experts += (local_expert(routing, first + lane, G.top_k, G.stack.experts),)
    return experts


@gluon.jit
def _nth_local(experts: gl.tuple, n: gl.tensor, lane: gl.tensor) -> gl.tuple:
    """The expert and the index of this rank's n-th slot, or -1, and how many slots the rank has."""
    expert, slot, count = 0 * lane - 1, 0 * lane - 1, 0 * lane
    for index in gl.static_range(len(experts)):
        local = ptx.ballot(experts[index] >= 0)
        is_nth = (experts[index] >= 0) & (count + ptx.count_bits(local & (1 << lane) - 1) == n)
        expert, slot = gl.where(is_nth, experts[index], expert), gl.where(is_nth, 32 * index + lane, slot)
        count += ptx.count_bits(local)
    return main_loop.scalar(expert), main_loop.scalar(slot), main_loop.scalar(count)


@gluon.jit
def _run_from(
    first: gl.tensor, expert: gl.tensor, experts: gl.tuple, lane: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """An expert's slots go in runs of block_m. The expert and the slots if one starts at `first`, else -1."""
    earlier, wanted, found, found_at = 0 * lane, lane, 0 * lane, 0 * lane - 32
    for index in gl.static_range(len(experts)):
        is_same = experts[index] == expert
        earlier += (is_same & (32 * index + lane < first)).to(gl.int32)
        later = ptx.ballot(is_same & (32 * index + lane >= first))
        is_here = (wanted >= 0) & (wanted < ptx.count_bits(later))
        found, found_at = gl.where(is_here, later, found), gl.where(is_here, 32 * index + wanted, found_at)
        wanted -= ptx.count_bits(later)
    expert = gl.where(main_loop.scalar(gl.sum(earlier, 2, keep_dims=True)) % G.tile.block_m == 0, expert, -1)
    slot = (found_at & -32) + ptx.nth_bit(found, found_at & 31)
    return expert, gl.where((found_at >= 0) & (lane < G.tile.block_m), slot, -1)
