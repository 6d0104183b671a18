"""Ranked plans. They come from counting registers and programs, not from timing a card."""

import torch

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.cdna.geometry import FRAGMENT, UNIT, geometries_of, units_of
from briskmoe.kernels.cdna.limits import MOST_RESIDENT_UNITS, why_not_gemm
from briskmoe.kernels.ranking import pairs
from briskmoe.specs import DIRECT, GROUPED, CallSpec, Feature, LayerSpec, Plan, StackSpec, Stage, Target, Tile

_PROGRAMS_PER_CU = 2  # a grid with fewer leaves CUs idle, or with too few loads in flight
_MOST_SUMS_AND_WEIGHTS = 128  # of a lane's 256 registers; activations and addresses need the rest
_TILES_TRIED = 4  # for each GEMM


Stages = list[tuple[Stage, ...]]


def _local_slots(layer: LayerSpec, call: CallSpec) -> int:
    return cdiv(call.slots, call.ranks(layer.up.experts))


def streamed_stages(path: str, layer: LayerSpec, call: CallSpec, target: Target) -> Stages:
    slots = _local_slots(layer, call)
    groups = slots if path == DIRECT else min(slots, layer.up.experts)
    ups, downs = (_streamed_tiles(stack, groups, target) for stack in layer.stacks)
    downs = _sweeping_tiles(layer.down, 16, (4, 2), groups, target)[:3] + downs
    return _legal_stages(path, layer, call, target, "a16", ups, downs)


def tiled_stages(path: str, layer: LayerSpec, call: CallSpec, target: Target) -> Stages:
    """The narrowest activations lead: the sort has cost a launch already, and every precision is native."""
    format, slots, ranked = layer.up.format, _local_slots(layer, call), []
    lowest = format.precisions.index(format.served_precision(call.precision))
    for precision in format.precisions[lowest::-1]:
        for block_m in _block_ms(layer, call, precision):
            groups = min(slots, layer.up.experts + slots // block_m)
            converts = precision == "a16" and format.is_mx and call.x_dtype == torch.float16
            ups = _tiled_tiles(layer.up, precision, block_m, groups, target, converts)
            downs = _tiled_tiles(layer.down, precision, block_m, groups, target)
            downs = _sweeping_tiles(layer.down, block_m, (4, 8), groups, target)[:2] + downs
            ranked.append(_legal_stages(path, layer, call, target, precision, ups, downs))
    return [plans[0] for plans in ranked if plans] + [plan for plans in ranked for plan in plans[1:]]


def dense_stages(layer: LayerSpec, call: CallSpec, target: Target) -> Stages:
    widest = 64 if layer.up.format.has_blocks or call.scale_groups > 1 else 128  # for a second set of sums
    block_m = min(max(call.bucket, 16), widest)
    tiles = _tiled_tiles(layer.up, "a8", block_m, cdiv(call.bucket, block_m), target)
    plans = (Plan("cdna.dense", GROUPED, (Stage("a8", tile),)) for tile in tiles if call.precision != "a16")
    return [
        plan.stages for plan in plans if not why_not_gemm(geometries_of(layer, call, plan, target)[0], target)
    ]


def _legal_stages(
    path: str,
    layer: LayerSpec,
    call: CallSpec,
    target: Target,
    precision: str,
    ups: list[Tile],
    downs: list[Tile],
) -> Stages:
    def legal(tiles: list[Tile], role: int) -> list[Stage]:
        plans = (Plan(f"cdna.{path}", path, (Stage(precision, tile),) * 2) for tile in tiles)
        fitting = (
            each for each in plans if not why_not_gemm(geometries_of(layer, call, each, target)[role], target)
        )
        return [plan.up for plan in fitting][:_TILES_TRIED]

    return [*pairs(legal(ups, 0), legal(downs, 1))]


def _fullest_first(tiles: list[Tile], stack: StackSpec, groups: int, target: Target) -> list[Tile]:
    """Those whose grid fills the card keep their order. The others follow, by the size of their grid."""
    wanted = _PROGRAMS_PER_CU * target.sm_count
    return sorted(
        dict.fromkeys(tiles), key=lambda tile: -min(groups * cdiv(stack.rows, tile.block_n), wanted)
    )


def _streamed_tiles(stack: StackSpec, groups: int, target: Target) -> list[Tile]:
    most_split = 1 << units_of(stack).bit_length() - 1
    # Where programs are plenty, a wave keeps 8 steps or more. Where they are few, K is split to the utmost.
    split_k = min(max(most_split // 8, 1), 4)
    tiles = [Tile(256 // split_k, 16, UNIT, 4, 2, split_k)]
    most = 4 if units_of(stack) <= 32 else 3  # all steps at once, or few enough for two programs on a CU
    for rows, split_k, stages in ((64, 4, 2), (32, 4, 2), (32, 8, 2), (64, 8, 2), (16, 8, most), (16, 4, 4)):
        split_k = min(split_k, most_split)
        tiles.append(Tile(rows, 16, UNIT, split_k, stages, split_k))
    return _fullest_first(tiles, stack, groups, target)


def _sweeping_tiles(
    stack: StackSpec, block_m: int, waves: tuple[int, ...], groups: int, target: Target
) -> list[Tile]:
    """For a down GEMM with a short K."""
    if (units := units_of(stack)) > MOST_RESIDENT_UNITS:
        return []
    tiles = [
        Tile(rows, block_m, units * UNIT, warps, 1)
        for rows in (1024, 512, 256, 128, 64)
        for warps in waves
        if stack.rows % rows == 0 and rows >= 32 * warps * (2 if units == 1 else 1)
    ]
    return _fullest_first(tiles, stack, groups, target)


def _block_ms(layer: LayerSpec, call: CallSpec, precision: str) -> list[int]:
    # 16-bit activations take twice the registers and LDS, and block scales a second set of sums.
    widest = 64 if precision == "a16" or layer.up.format.has_blocks else 128
    expected = 1.25 * call.slots_per_expert(layer.up.experts)
    fitting = next((rows for rows in (16, 32, 64) if rows >= expected), widest)
    return [fitting, fitting // 2 if fitting > 16 else 32]


def _tiled_tiles(
    stack: StackSpec, precision: str, block_m: int, groups: int, target: Target, converts: bool = False
) -> list[Tile]:
    tiles = []
    for rows, warps in ((256, 4), (256, 8), (128, 4), (128, 2), (64, 2)):
        fragments = rows // warps // FRAGMENT
        registers = fragments * block_m // 4 * (2 if stack.format.has_blocks else 1)  # of the sums
        registers += 8 * fragments * (precision == "a16")  # of widened weights
        registers += block_m // 4 * converts  # of fp16 activations, converted to meet MX weights
        # A scaled MFMA takes a whole unit, so a step of two has more MFMAs between its barriers.
        for units in (2, 1) if target.has(Feature.SCALED_MFMA) and precision != "a16" else (1,):
            if registers + 2 * units * fragments * stack.bits <= _MOST_SUMS_AND_WEIGHTS:
                tiles.append(Tile(rows, block_m, units * UNIT, warps, 2))
                break
    return _fullest_first(tiles, stack, groups, target)
