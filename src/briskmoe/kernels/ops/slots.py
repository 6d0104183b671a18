"""Device functions that every kernel uses to read the caller's routing, and to know when it may."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from briskmoe.kernels.operands import Routing


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """Wait for the preceding kernel, then let the next one start.

    In this order, a kernel that is running knows that all of its call but the last launch have ended.

    Other threads' launches may come between a call's. So at least one program of every kernel waits, which
    makes a wait cover all earlier launches. Before its wait, a kernel may write only to memory that was
    allocated before an earlier launch of its call that has waited.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def release_early(DEPENDENT: tl.constexpr) -> None:
    """Lets the next kernel start before this one has waited, which only a call's last kernel may do.

    No first kernel of a call, chunk or slab reads anything before its own wait. That wait covers this kernel,
    and so the kernels that this one waits for.

    A block's top-k counts as the end of a call. The shared expert after it does read x and its weights early,
    which is safe because the router's GEMM has waited for them.
    """
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def await_only(DEPENDENT: tl.constexpr) -> None:
    """The wait of a kernel that has called `release_early`."""
    if DEPENDENT:
        gdc_wait()


@triton.jit
def local_expert(routing: Routing, slot: tl.tensor, TOP_K: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tensor:
    """The expert of each slot, or -1 where it has none."""
    expert = tl.load(routing.ids + slot, slot < routing.slots, -1)
    if routing.expert_map is not None:
        expert = tl.load(routing.expert_map + expert, (expert >= 0) & (expert < routing.mapped), -1)
    is_local = (expert >= 0) & (expert < EXPERTS)
    if routing.row_count is not None:
        is_local &= routing.first_token + slot // TOP_K < tl.load(routing.row_count)
    return tl.where(is_local, expert.to(tl.int32), -1)


@triton.jit
def tile_of_turn(turn: tl.tensor, tiles: tl.tensor, CHIPLETS: tl.constexpr) -> tl.tensor:
    """Gives each chiplet a run of adjacent tiles, so that those of one expert meet in one L2 cache."""
    chiplet = turn % CHIPLETS
    return chiplet * (tiles // CHIPLETS) + tl.minimum(chiplet, tiles % CHIPLETS) + turn // CHIPLETS
