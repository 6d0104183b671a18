"""Ranked tiles for Hopper's streamed GEMMs.

A tile is described by the kilobytes that each warp loads at a time: enough to keep memory busy, and few
enough for many warps to fit on an SM.
"""

from dataclasses import replace

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.hopper.layout import STEP, steps_of
from briskmoe.specs import CallSpec, StackSpec, Target, Tile


def narrow(stack: StackSpec, tokens: int, call: CallSpec, target: Target) -> list[Tile]:
    """For an up GEMM of one or two tokens. The fewer fragments there are, the more warps share each."""
    fragments = cdiv(call.slots, call.ranks(stack.experts)) * stack.rows / 16 / target.sm_count
    usual = 6 if stack.bits == 4 and stack.element != "int4" else 4
    shapes = [(1, 4, usual), (1, 8, usual), (1, 8, 8), (1, 8, 2), (1, 4, 10 - usual), (2, 4, 6), (1, 16, 4)]
    if stack.bits == 4:
        leader = shapes[1 if call.bucket <= 2 and fragments < 9 else 0]
    else:
        # An SM holds just two of the deepest. A few more would run alone, and for several rounds.
        has_tail = call.bucket == 1 and stack.bits == 8 and fragments > 2 and steps_of(stack) > 32
        leader = shapes[1 if has_tail else 2]
    return [_tile(stack, tokens, count, split, split, size) for count, split, size in [leader, *shapes]]


def wide(stack: StackSpec, is_crowded: bool, tokens: int = 8) -> list[Tile]:
    """For an up GEMM of 8 or 16 tokens, whose activations can outweigh one fragment of the weights."""
    if stack.bits == 4:
        shapes = [(4, 4), (2, 2), (2, 4), (4, 2)] if tokens == 8 else [(4, 4), (4, 2)]
    else:
        shapes = [(2, 4), (2, 2), (1, 4)] if is_crowded else [(1, 4), (2, 4)]
    return [_tile(stack, tokens, fragments, 4, split, 4) for fragments, split in shapes]


def by_expert(stack: StackSpec, is_sparse: bool, tokens: int = 8) -> list[Tile]:
    """For a down GEMM of one expert. With many columns undivided, the last programs would run alone."""
    whole = [_tile(stack, tokens, 2, 4, 1, 2), _tile(stack, tokens, 1, 4, 1, 4)]
    divided = wide(stack, True, tokens)[:2] * (steps_of(stack) >= 8)
    halved = [_tile(stack, tokens, 4 if stack.bits == 4 else 2, 4, 2, 4)] * (steps_of(stack) >= 4)
    if stack.bits == 4:
        narrow = [_tile(stack, 2, 1, 4, 1, 4)] * is_sparse
        tall, others = _tile(stack, tokens, 4, 4, 1, 4), [*halved, whole[0]]
        has_few_programs = tokens == 8 and stack.rows < 16 * tall.block_n
        return narrow + divided + ([*others, tall] if has_few_programs else [tall, *others])
    return divided + (whole + halved if is_sparse else halved + whole)


def by_token(stack: StackSpec, tokens: int, top_k: int, target: Target) -> list[Tile]:
    """For a down GEMM that sums a token's experts. One token's weights should all be loaded at once."""
    shapes = [(1, 4, 6), (1, 8, 4), (1, 4, 10), (1, 8, 6), (1, 4, 4), (2, 8, 4), (1, 16, 2), (1, 2, 10)]
    programs = stack.rows / 16 / target.sm_count  # of one token, on each SM
    if stack.bits == 16 or (tokens == 1 and programs < (2 if stack.bits == 8 else 1.5)):
        shapes.insert(0, shapes[1])
    elif programs <= 1:
        shapes.insert(0, shapes[3])
    elif tokens == 1 and stack.bits == 8:
        shapes.insert(0, shapes[2])
    if steps_of(stack) == 1:  # so little to do that fewer warps can win
        shapes.insert(1, shapes.pop())
    tiles = []
    for fragments, most_warps, size in shapes:
        steps, split = steps_of(stack), _split(most_warps, 2 * top_k * steps_of(stack))
        at_once = _steps_in(stack, size / fragments)
        # Each run has its own expert and scales, which cost about a third of a step.
        runs = (run for run in range(1, at_once + 1) if steps % run == 0)
        run = min(runs, key=lambda run: cdiv(top_k * steps, run * split) * (run + 0.3))
        stages = _even_stages(top_k * steps // run, split, at_once // run)
        tiles.append(Tile(16 * fragments, 1, STEP * run, split, stages, split))
    return tiles


def dense(stack: StackSpec, rows: int, target: Target) -> list[Tile]:
    """More fragments to a warp share more of the activations, until some SMs have no program."""
    if rows <= 8:
        shapes = [(1, 8, 4), (1, 8, 6), (1, 4, 4), (2, 8, 4)]
        return [
            _tile(stack, rows if rows <= 2 else 8, fragments, split, split, size)
            for fragments, split, size in shapes
        ]
    fragments = min(max(cdiv(stack.rows, 16 * target.sm_count), 2), 3)
    sizes = dict.fromkeys([min(rows, 32), 16])
    return [_tile(stack, tokens, count, 8, 8, 2) for tokens in sizes for count in (fragments, 5 - fragments)]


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
