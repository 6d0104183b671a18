"""The tiles that are worth trying in the streamed GEMMs.

A tile is described by the kilobytes that each warp loads at a time: enough to keep memory busy, and few
enough for many warps to fit on an SM.
"""

from dataclasses import replace

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.layouts.fragments import STEP, steps_of
from briskmoe.specs import StackSpec, Tile

# Each is (fragments of a warp, warps, warps that share a row, kilobytes).
_NARROW = (1, 8, 8, 2), (1, 8, 8, 4), (1, 8, 8, 6), (1, 8, 8, 8)
_NARROW_4_BITS = (1, 4, 4, 4), (1, 4, 4, 6)
_WIDE = (1, 4, 4, 4), (2, 4, 4, 4), (4, 4, 4, 4)
_HALVED = (2, 4, 2, 4), (4, 4, 2, 4)
_UNDIVIDED = (1, 4, 1, 4), (2, 4, 1, 2), (4, 4, 1, 4)  # for the down GEMM's few columns
_DENSE = (1, 16, 16, 4), (1, 16, 16, 2), (1, 8, 8, 4), (1, 8, 8, 2), (1, 4, 4, 4), (1, 4, 4, 2)
_WIDE_DENSE = (1, 16, 16, 2), (1, 8, 8, 4), (1, 4, 4, 8), (2, 8, 8, 2), (3, 8, 8, 2)
# (fragments, most warps, kilobytes)
_SUMMING = (1, 4, 6), (1, 8, 4), (1, 4, 10), (1, 8, 6), (1, 4, 4), (2, 8, 4)


def up(stack: StackSpec, tokens: int) -> list[Tile]:
    usual, more = (_NARROW, _NARROW_4_BITS) if tokens <= 2 else (_WIDE, _HALVED[: tokens // 8])
    return _tiles(stack, tokens, usual + more * (stack.bits == 4))


def down(stack: StackSpec, tokens: int) -> list[Tile]:
    narrow = _UNDIVIDED[:1] * (stack.bits == 4)
    return _tiles(stack, tokens, narrow if tokens <= 2 else _UNDIVIDED + _WIDE + _HALVED)


def dense(stack: StackSpec, rows: int) -> list[Tile]:
    if stack.bits == 16:  # a tile of one row is no faster, and for some sizes a fifth slower
        rows = max(rows, 2)
    widths, shapes = ([rows if rows <= 2 else 8], _DENSE) if rows <= 8 else ({16, min(rows, 32)}, _WIDE_DENSE)
    fitting = ((tokens, shape) for tokens in widths for shape in shapes if rows <= 16 or shape[0] > 1)
    return list(dict.fromkeys(_tile(stack, tokens, *shape) for tokens, shape in fitting))


def summing(stack: StackSpec, top_k: int) -> list[Tile]:
    """For a down GEMM that sums a token's experts."""
    tiles = []
    for fragments, most_warps, size in _SUMMING:
        steps, split = steps_of(stack), _split(most_warps, 2 * top_k * steps_of(stack))
        at_once = _steps_in(stack, size / fragments)
        # Each run has its own expert and scales, which cost about a third of a step.
        runs = (run for run in range(1, at_once + 1) if steps % run == 0)
        run = min(runs, key=lambda run: cdiv(top_k * steps, run * split) * (run + 0.3))
        stages = _even_stages(top_k * steps // run, split, at_once // run)
        tiles.append(Tile(16 * fragments, 1, STEP * run, split, stages, split))
    return list(dict.fromkeys(tiles))


def shared_up(stack: StackSpec, bucket: int, routed_stack: StackSpec, routed: Tile) -> Tile:
    """With the warps of the routed up GEMM, and no more bytes in flight."""
    stages = min(
        max(routed.stages * routed_stack.bits // stack.bits, 1), cdiv(steps_of(stack), routed.split_k)
    )
    if bucket <= routed.block_m:
        return replace(routed, stages=stages)
    # All tokens choose this expert, so its tile is wide. That leaves fewer registers for the weights.
    return (
        replace(routed, block_m=2, stages=stages)
        if bucket == 2
        else replace(routed, block_m=8, stages=min(stages, 2))
    )


def shared_down(stack: StackSpec, bucket: int, routed: Tile) -> Tile:
    """With those warps too, and no more registers than they usually have."""
    tokens, kilobytes = (bucket, 4) if bucket <= 2 else (8, min(stack.bits / 2, 4))
    split = _split(routed.warps, cdiv(steps_of(stack), _steps_in(stack, kilobytes)))  # for a single round
    return _tile(stack, tokens, 1, routed.warps, split, kilobytes)


def _tiles(stack: StackSpec, tokens: int, shapes: tuple[tuple[int, int, int, int], ...]) -> list[Tile]:
    """A warp's step of weights must fit in its registers, and should outweigh its step of activations."""
    fitting = (
        shape
        for shape in shapes
        if (shape[0] < 4 or stack.bits == 4) and shape[0] * stack.bits >= min(tokens, 16)
    )
    return list(dict.fromkeys(_tile(stack, tokens, *shape) for shape in fitting))


def _tile(stack: StackSpec, tokens: int, fragments: int, warps: int, split: int, kilobytes: float) -> Tile:
    row_warps, split = warps // split, _split(split, steps_of(stack))
    stages = _even_stages(steps_of(stack), split, _steps_in(stack, kilobytes / fragments))
    return Tile(16 * fragments * row_warps, tokens, STEP, row_warps * split, stages, split)


def _split(most: int, items: int) -> int:
    return min(most, 1 << (items.bit_length() - 1))


def _steps_in(stack: StackSpec, kilobytes: float) -> int:
    return max(int(4 * kilobytes / stack.bits), 1)


def _even_stages(items: int, split: int, most: int) -> int:
    """The fewest stages that take no more rounds than `most` would."""
    share = cdiv(items, split)
    return cdiv(share, cdiv(share, most))
