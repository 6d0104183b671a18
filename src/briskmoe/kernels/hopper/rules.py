"""Ranked plans for Hopper's own kernels."""

import math
from collections.abc import Mapping

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.common.ranking import in_turns, pairs
from briskmoe.kernels.hopper import layout, limits, streamed_rules
from briskmoe.specs import CallSpec, LayerSpec, Plan, StackSpec, Stage, Target, Tile
from briskmoe.specs.call import BATCHED, DIRECT, GROUPED, SMALL_BATCH

FAMILY = "hopper"
SCHEDULES: Mapping[str, str] = {
    "direct": DIRECT,
    "batched": BATCHED,
    **dict.fromkeys(("small_batch", "small_batch_summed", "dense"), SMALL_BATCH),
    **dict.fromkeys(("streamed", "pipelined", "scaled_mm"), GROUPED),
}
_TILE_OVERHEAD = 48  # fetching and decoding a tile's weights takes as long as multiplying this many tokens
# Mean slots of an expert, by the weights' bits. With more, tiles of two would read too many experts twice.
_MOST_NARROW_SLOTS = {4: 0.5, 8: 0.3, 16: 0.3}
_MOST_LEADING_NARROW_SLOTS = 0.3  # likewise, for them to rank first from 8 tokens on
_MOST_SUMMED_SLOTS = 0.125  # likewise, for a down GEMM that goes token by token
_MOST_WIDE_SLOTS = {4: 6, 8: 4, 16: 4}  # likewise, for tiles of eight
_MOST_STREAMED_SLOTS = {4: 12, 8: 8, 16: 8}  # likewise, for tiles of sixteen
# In a longer batch, pipelined tiles are enough to fill the GPU, and suffer less from popular experts.
_MOST_STREAMED_TOKENS, _MOST_STREAMED_SLOTS_BEYOND = 64, 4
# Without a sort, a program starts for every slot. Where experts repeat, many then find no work.
_MOST_REPEATING_SLOTS = {4: 32, 8: 128, 16: 128}


def candidates(layer: LayerSpec, call: CallSpec, target: Target) -> list[Plan]:
    if layer.is_dense:
        return _dense_plans(layer.up, call, target)
    if layer.up.layout != layout.NAME:
        return []
    if call.path == BATCHED or call.invariant:
        return _pipelined_plans(layer, call, target)
    return (_grouped_plans if call.path == GROUPED else _sort_free_plans)(layer, call, target)


def ranked_paths(layer: LayerSpec, call: CallSpec) -> tuple[str, ...]:
    if call.bucket == 1:
        return DIRECT, SMALL_BATCH, GROUPED
    mean, bits = call.slots_per_expert(layer.up.experts), layer.up.bits
    repeats = mean >= 1.5 and mean * layer.up.experts > _MOST_REPEATING_SLOTS[bits]
    if call.bucket > 32 or mean > _MOST_WIDE_SLOTS[bits] or repeats:
        return GROUPED, SMALL_BATCH, DIRECT
    return (SMALL_BATCH, DIRECT, GROUPED) if call.bucket <= 4 else (SMALL_BATCH, GROUPED, DIRECT)


def _plan(schedule: str, *stages: Stage) -> Plan:
    return Plan(FAMILY, schedule, SCHEDULES[schedule], stages)


def _streamed_plans(ups: list[Tile], downs: list[tuple[str, Tile]]) -> list[Plan]:
    """Each down tile comes with its schedule."""
    ranked = pairs([*dict.fromkeys(ups)], [*dict.fromkeys(downs)])
    return [_plan(schedule, Stage("a16", up), Stage("a16", down)) for up, (schedule, down) in ranked]


def _sort_free_plans(layer: LayerSpec, call: CallSpec, target: Target) -> list[Plan]:
    up, down = layer.stacks
    ranks = call.ranks(up.experts)
    by_token = streamed_rules.by_token(down, call.bucket, cdiv(call.top_k, ranks), target)
    if call.path == DIRECT:
        ups, most = streamed_rules.narrow(up, 1, call, target), 1 if call.bucket > 4 else None
        return _streamed_plans(ups[:most], [("direct", tile) for tile in by_token[:most]])
    mean = call.slots_per_expert(up.experts)
    is_sparse = mean <= _MOST_NARROW_SLOTS[up.bits]
    narrow = streamed_rules.narrow(up, 2, call, target)[:3] * (is_sparse or call.bucket <= 2)
    wide = streamed_rules.wide(up, is_crowded=mean > 1.5)
    ups = narrow[:1] + wide[:1] + narrow[1:] if narrow else wide
    down_tiles = streamed_rules.by_expert(down, is_sparse)
    if call.bucket >= 8 and is_sparse and mean > _MOST_LEADING_NARROW_SLOTS:
        ups, down_tiles = _led_by_wide(ups), _led_by_wide(down_tiles)
    downs = [("small_batch", tile) for tile in down_tiles]
    summed = [("small_batch_summed", tile) for tile in by_token[:3]]
    if call.bucket <= 2 or mean <= _MOST_SUMMED_SLOTS:
        return _streamed_plans(ups, in_turns(summed, downs))
    return _streamed_plans(ups, in_turns(downs, summed[:2] * is_sparse))


def _led_by_wide(tiles: list[Tile]) -> list[Tile]:
    return [next(tile for tile in tiles if tile.block_m > 2), *tiles]


def _grouped_plans(layer: LayerSpec, call: CallSpec, target: Target) -> list[Plan]:
    pipelined, mean = _pipelined_plans(layer, call, target), call.slots_per_expert(layer.up.experts)
    if layer.up.format.is_mx and layer.up.bits == 8:  # its FP8 GEMM is not quite exact, so offer the other
        pipelined += _pipelined_plans(layer, call._replace(precision="a16"), target)
    most = _MOST_STREAMED_SLOTS[layer.up.bits]
    if mean > 1.5 * most or call.bucket < 8:
        return pipelined
    widths = (8, 16) if mean <= _MOST_WIDE_SLOTS[layer.up.bits] else (16, 8)
    best, other = (_sorted_streamed_plans(layer, tokens) for tokens in widths)
    streamed = in_turns(best, other[:1] * (4 <= mean <= 8))
    if mean <= (most if call.bucket <= _MOST_STREAMED_TOKENS else _MOST_STREAMED_SLOTS_BEYOND):
        return in_turns(streamed, pipelined)
    return pipelined + streamed


def _sorted_streamed_plans(layer: LayerSpec, tokens: int) -> list[Plan]:
    downs = [("streamed", tile) for tile in streamed_rules.by_expert(layer.down, False, tokens)]
    return _streamed_plans(streamed_rules.wide(layer.up, True, tokens), downs)


def _dense_plans(stack: StackSpec, call: CallSpec, target: Target) -> list[Plan]:
    if call.path == GROUPED:
        return [_plan("scaled_mm", Stage("a8"))] * (
            call.precision != "a16" and limits.can_use_scaled_mm(stack, target)
        )
    tiles = streamed_rules.dense(stack, call.bucket, target) if limits.can_stream_rows(stack, target) else []
    return [_plan("dense", Stage("a16", tile)) for tile in tiles]


def _pipelined_plans(layer: LayerSpec, call: CallSpec, target: Target) -> list[Plan]:
    mean = call.slots_per_expert(layer.up.experts)
    loads = [mean + deviations * mean**0.5 for deviations in (-1.2, -0.5, 0, 0.5, 1.2)] * 4
    loads += [2 * mean, 4 * mean]  # real routing has experts that are several times as popular as the rest
    sizes = sorted(limits.PIPELINED_BLOCK_M, key=lambda block_m: sum(_cost(load, block_m) for load in loads))
    plans, schedule = [], "batched" if call.path == BATCHED else "pipelined"
    for block_m in sizes[: 1 if call.bucket <= 32 and mean < 16 else 4]:
        ups, downs = (_pipelined_stages(stack, call, block_m, target) for stack in layer.stacks)
        # With few tokens, 16 bits for the down GEMM can cost less than the launch that rounds to 8.
        plans += [_plan(schedule, ups[0], down) for down in downs[: 2 if block_m <= 32 else 1]]
    return plans


def _cost(slots: float, tokens: int) -> float:
    """Of one expert, in tokens. Larger tiles leave room for fewer stages."""
    tiles = max(math.ceil(slots / tokens), 1)
    width = next(width for width in limits.tile_widths(tokens) if width * tiles >= slots)
    return tiles * (width + _TILE_OVERHEAD + tokens / 16)


def _pipelined_stages(stack: StackSpec, call: CallSpec, block_m: int, target: Target) -> list[Stage]:
    precisions = ["a8", "a16"] if call.precision != "a16" and stack.folds_to_fp8 else ["a16"]
    return [Stage(each, limits.pipelined_tile(stack, each, block_m, target)) for each in precisions]
