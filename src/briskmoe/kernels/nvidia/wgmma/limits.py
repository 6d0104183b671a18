"""What the grouped GEMM can take, and the shared memory that it needs. It imports without Triton."""

from dataclasses import replace

from briskmoe.checks.sizes import power_of_two
from briskmoe.kernels.layouts.fragments import scale_words
from briskmoe.specs import StackSpec, Stage, Target, Tile

BLOCK_N = 256
BLOCK_MS = (16, 32, 64, 96, 128, 160)
WARPS = 4  # of a warp group
CONSUMERS = 2
_LEAST_STAGES, _MOST_STAGES = 3, 10
_RESERVED_BYTES = 256  # for Triton's own barriers, and alignment
_BARRIER_BYTES, _WORD_BYTES = 8, 4


def why_not_stage(stack: StackSpec, stage: Stage, target: Target) -> str | None:
    tile = stage.tile
    if stage.precision != "a16" and not (stage.precision == "a8" and stack.folds_to_fp8):
        return f"these weights have no {stage.precision} GEMM"
    if tile.block_m not in BLOCK_MS:
        return f"block_m of {tile.name} must be one of {BLOCK_MS}"
    if stack.is_borrowed and (tile.block_m > 128 or stack.columns % tile.block_k):
        return "borrowed weights need whole steps, and leave registers for a block_m of at most 128"
    deepest = deepest_tile(stack, stage.precision, tile.block_m, target)
    if replace(tile, stages=deepest.stages) != deepest or not _LEAST_STAGES <= tile.stages <= deepest.stages:
        return f"{tile.name} must be {deepest.name}, or that with fewer stages, down to {_LEAST_STAGES}"
    return None


def tile_widths(tokens: int) -> tuple[int, ...]:
    """A tile's slots are rounded up to the first of these that holds them."""
    narrower = {16: (), 32: (16,), 64: (16, 32), 96: (32, 64, 80), 128: (64, 96), 160: (96, 128)}[tokens]
    return *narrower, tokens


def deepest_tile(stack: StackSpec, precision: str, block_m: int, target: Target) -> Tile:
    """With as many stages as fit in shared memory."""
    block_k = 64 if stack.bits == 16 else 128
    codes = BLOCK_N * block_k * stack.bits // 8
    words = 2 * block_k // stack.group if stack.is_borrowed and stack.group else scale_words(stack)
    group_scales = BLOCK_N // 2 * words * _WORD_BYTES  # a lane holds those of two rows
    tokens = block_m * block_k * (1 if precision == "a8" else 2)
    row_and_token_scales = (BLOCK_N + power_of_two(block_m)) * _WORD_BYTES
    stage = codes + group_scales + tokens + row_and_token_scales + 2 * _BARRIER_BYTES
    return Tile(
        BLOCK_N, block_m, block_k, WARPS, min((target.shared_bytes - _RESERVED_BYTES) // stage, _MOST_STAGES)
    )
