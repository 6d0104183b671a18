"""How a long batch is cut up, so that its scratch memory has a bound."""

import functools
from typing import NamedTuple

from briskmoe.kernels.hopper.limits import is_pipelined
from briskmoe.kernels.specs import BUCKETS, GROUPED, LayerSpec, Plan, bucket_of

_SCRATCH_LIMIT = 3 << 29
_LONGEST_CHUNK = 1 << 16


class Cut(NamedTuple):
    tokens: int  # the most in one chunk
    bands: int  # of the output's columns; each is multiplied and summed before the next


@functools.cache
def cut_for(spec: LayerSpec, plan: Plan, top_k: int, bucket: int) -> Cut:
    """The cut that moves the fewest bytes. Each chunk reads the weights, and each band the intermediate."""
    assert plan.down is not None
    longest = _LONGEST_CHUNK if bucket == BUCKETS[-1] else bucket
    blocks, rest = divmod(spec.down.rows, plan.down.tile.rows)
    most_bands = blocks if is_pipelined(spec.down, plan.path, plan.down.tile) and not rest else 1
    cuts = [
        Cut(min(max(_SCRATCH_LIMIT // _bytes_per_token(spec, plan, top_k, bands), 1), longest), bands)
        for bands in range(1, most_bands + 1)
        if most_bands % bands == 0
    ]
    weights = sum(each.experts * each.rows * each.columns * each.bits // 8 for each in (spec.up, spec.down))
    intermediate = top_k * spec.down.columns * (1 if plan.down.precision == "a8" else 2)
    return min(cuts, key=lambda cut: weights / cut.tokens + cut.bands * intermediate)


def scratch_bytes(spec: LayerSpec, plan: Plan, tokens: int, top_k: int) -> int:
    """An upper bound on the memory that a call takes beside its arguments."""
    cut = cut_for(spec, plan, top_k, bucket_of(tokens))
    return min(tokens, cut.tokens) * _bytes_per_token(spec, plan, top_k, cut.bands) + (1 << 20)


def _bytes_per_token(spec: LayerSpec, plan: Plan, top_k: int, bands: int) -> int:
    assert plan.down is not None
    stages = ((plan.up.tile, spec.up), (plan.down.tile, spec.down))
    partials = sum(4 * tile.split * stack.rows for tile, stack in stages if tile.split > 1)
    hidden, inter = spec.up.columns, spec.down.columns
    throughout = 4 * hidden * plan.atomic + top_k * (2 * inter + partials + 32)
    # The converted input, the rounded intermediate and the results. A replay holds them all at once.
    in_turn = (2 * hidden + 4, top_k * inter, top_k * 2 * hidden // bands)
    return throughout + (max(in_turn) if plan.path == GROUPED else sum(in_turn))
