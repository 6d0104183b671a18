"""Which part of a layer a rank holds, and how a matrix is cut to it without changing a value."""

import math
from dataclasses import replace

import torch

from briskmoe.checkpoints.matrix import Matrix
from briskmoe.checks.arguments import WIDTH_STEP, check_integer
from briskmoe.checks.sizes import cdiv
from briskmoe.formats.groups import DEFAULT_BLOCK
from briskmoe.formats.registry import FORMATS


def share_of(count: int, rank: int, size: int) -> range:
    """`count` items cut into `size` runs, of which the first take one more where they do not divide."""
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def local_experts(experts: int, ep_rank: int, ep_size: int) -> range:
    check_integer("ep_size", ep_size, 1, experts)
    check_integer("ep_rank", ep_rank, 0, ep_size - 1)
    return share_of(experts, ep_rank, ep_size)


def local_channels(intermediate: int, tp_rank: int, tp_size: int) -> range:
    if intermediate % WIDTH_STEP:
        raise ValueError(
            f"source: the intermediate size is {intermediate}; expected a multiple of {WIDTH_STEP}"
        )
    check_integer("tp_size", tp_size, 1, intermediate // WIDTH_STEP)
    check_integer("tp_rank", tp_rank, 0, tp_size - 1)
    steps = share_of(intermediate // WIDTH_STEP, tp_rank, tp_size)
    return range(steps.start * WIDTH_STEP, steps.stop * WIDTH_STEP)


def shard_block(block: int, kept: range, size: int) -> int:
    """The side of the FP8 blocks of a shard that keeps some of `size` channels."""
    return math.gcd(block, DEFAULT_BLOCK, kept.start, kept.stop % size)


def cut(matrix: Matrix, axis: int, kept: range) -> Matrix:
    """Keeps some rows (axis 0) or columns (axis 1).

    A block or group that is split, or short, becomes smaller ones.
    """
    spans = [range(size) for size in matrix.shape]
    spans[axis] = kept
    rows, columns = spans
    width = FORMATS[matrix.format].values_per_code
    parts = matrix.parts
    parts["codes"] = matrix.codes[rows.start : rows.stop, columns.start // width : columns.stop // width]
    if matrix.bias is not None:
        parts["bias"] = matrix.bias[rows.start : rows.stop]
    if matrix.block:
        block = shard_block(matrix.block, kept, matrix.shape[axis])
        for side, span in enumerate(spans):
            parts["scale"] = _regroup(parts["scale"], side, span, matrix.block, block)
        return replace(matrix.with_parts(parts), block=block)
    group = matrix.group or FORMATS[matrix.format].group
    new_group = math.gcd(group, columns.start, columns.stop)
    for name in ("scale", "zero_point"):
        if name in parts and parts[name].dim() == 2:
            parts[name] = parts[name][rows.start : rows.stop]
            if FORMATS[matrix.format].scaling == "group":
                parts[name] = _regroup(parts[name], 1, columns, group, new_group)
    return replace(matrix.with_parts(parts), group=matrix.group and new_group)


def _regroup(scale: torch.Tensor, axis: int, kept: range, group: int, new_group: int) -> torch.Tensor:
    if new_group == group:
        return scale.narrow(axis, kept.start // group, cdiv(len(kept), group))
    return scale.index_select(axis, torch.arange(kept.start, kept.stop, new_group, device="cpu") // group)
