"""The streamed schedules, with their plans and costs."""

import itertools
from collections.abc import Iterator
from functools import partial

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels import cost
from briskmoe.kernels.layouts import fragments, row_major, strided
from briskmoe.kernels.nvidia.mma import limits, tiles
from briskmoe.kernels.nvidia.mma.decode_cost import by_expert_us, summing_us
from briskmoe.kernels.schedule import DENSE, Schedule
from briskmoe.specs import (
    DIRECT,
    GROUPED,
    SMALL_BATCH,
    CallSpec,
    Feature,
    LayerSpec,
    Plan,
    Stage,
    Target,
    Tile,
)

_MOST_GRID_ROWS = 65535
_MOST_SHARED_TOKENS = 64  # a shared expert in these GEMMs is read once for each tile of tokens
_MOST_DENSE_STEPS = 32  # that the warps of an SM load at once
_LAYOUTS = fragments.NAME, *strided.NAMES
_LAUNCHES = "briskmoe.kernels.nvidia.mma.launches"

Widths = tuple[int, ...]  # the values of block_m


def _has_too_many_tiles(layer: LayerSpec, call: CallSpec, block_m: int) -> bool:
    return call.slots // block_m + layer.up.experts > _MOST_GRID_ROWS


def _why_not(widths: Widths, layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    up, down, sums = plan.up.tile, plan.down.tile, limits.sums_in_down_gemm(plan)
    if up.block_m not in widths or down.block_m not in ((1,) if sums else widths):
        return f"{plan.schedule} has no kernels for these values of block_m"
    if _has_too_many_tiles(layer, call, up.block_m):
        return "the batch has too many tiles for one grid"
    reason = limits.why_not_streamed(layer.up, plan.up, is_summing=False)
    return reason or limits.why_not_streamed(layer.down, plan.down, sums)


def _candidates(
    path: str, widths: Widths, sums: bool, layer: LayerSpec, call: CallSpec, target: Target
) -> Iterator[tuple[Stage, ...]]:
    for width in (each for each in widths if not _has_too_many_tiles(layer, call, each)):
        if sums:
            downs = tiles.summing(layer.down, cdiv(call.top_k, call.ranks(layer.up.experts)))
        else:  # after a sort, both GEMMs have its tiles
            downs = [
                tile
                for each in ([width] if path == GROUPED else widths)
                for tile in tiles.down(layer.down, each)
            ]
        for pair in itertools.product(tiles.up(layer.up, width), downs):
            yield tuple(Stage("a16", tile) for tile in pair)


def _cost(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> float:
    up = by_expert_us(layer.up, plan.up.tile, plan.path, call, target)
    if layer.is_dense:
        return up
    if limits.sums_in_down_gemm(plan):
        return up + summing_us(layer.down, plan.down.tile, call, target)
    down = by_expert_us(layer.down, plan.down.tile, plan.path, call, target)
    return up + down + cost.sort_and_sum_us(layer, call, plan, target)


def _holds_shared(layer: LayerSpec, shared: LayerSpec, call: CallSpec) -> bool:
    # A much wider one would run long on the few programs that its share of the routed tiles gives it.
    is_narrow = shared.down.columns <= call.top_k * layer.down.columns
    is_read = shared.up.layout in _LAYOUTS and not limits.why_not_in_place(shared)
    return call.bucket <= _MOST_SHARED_TOKENS and is_read and is_narrow


def _streamed(name: str, path: str, widths: Widths, *, sums: bool = False) -> Schedule:
    return Schedule(
        name=f"mma.{name}",
        path=path,
        layouts=_LAYOUTS,
        features=Feature.MMA,
        why_not_weights=limits.why_not_in_place,
        why_not=partial(_why_not, widths),
        candidates=partial(_candidates, path, widths, sums),
        cost=_cost,
        holds_shared=_holds_shared,
        build=f"{_LAUNCHES}:streamed",
    )


def _dense_candidates(layer: LayerSpec, call: CallSpec, target: Target) -> list[tuple[Stage, ...]]:
    """So short a launch cannot hide a second wave of programs, so tiles that need one are left out.

    With few rows, so are tiles that load more at once than it takes to keep memory busy.
    """
    is_narrow = call.bucket <= 8

    def fits(tile: Tile) -> bool:
        resident = limits.resident_programs(tile, limits.registers_needed(layer.up, tile, 0))
        if is_narrow:
            resident = min(resident, _MOST_DENSE_STEPS // (tile.warps * tile.stages))
        return (
            cdiv(layer.up.rows, tile.block_n) * cdiv(call.bucket, tile.block_m) <= resident * target.sm_count
        )

    found = tiles.dense(layer.up, call.bucket)
    found = [tile for tile in found if not limits.may_spill_dense(layer.up, tile, target)] or found
    lightest = [min(found, key=lambda tile: tile.warps * tile.stages)]
    return [(Stage("a16", tile),) for tile in [*filter(fits, found)] or (lightest if is_narrow else found)]


SCHEDULES = [
    _streamed("direct", DIRECT, (1,), sums=True),
    _streamed("small_batch_summed", SMALL_BATCH, (2, 8), sums=True),
    _streamed("small_batch", SMALL_BATCH, (2, 8)),
    _streamed("streamed", GROUPED, (8, 16)),
    Schedule(
        name="mma.dense",
        path=SMALL_BATCH,
        layouts=(row_major.NAME, *strided.NAMES),
        features=Feature.MMA,
        layers=(DENSE,),
        why_not_weights=limits.why_not_in_place,
        why_not=partial(_why_not, (1, 2, 8, 16, 32)),
        candidates=_dense_candidates,
        cost=_cost,
        build=f"{_LAUNCHES}:dense",
    ),
]
