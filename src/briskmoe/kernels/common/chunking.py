"""How a long batch is cut into chunks of tokens, so that its scratch memory has a bound."""

from collections.abc import Callable

import torch

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.family import Schedule
from briskmoe.kernels.operands import Activations, Batch, Layer, Routing
from briskmoe.specs import BUCKETS, GROUPED, CallSpec, LayerSpec, Plan

_SCRATCH_LIMIT = 3 << 29
_LONGEST_CHUNK = 1 << 16


def in_chunks(run: Callable[[Layer, Activations, Routing, torch.Tensor], None], most_tokens: int) -> Schedule:
    def run_each(layer: Layer, batch: Batch) -> None:
        tokens, chunk = batch.x.shape[0], batch
        size = cdiv(tokens, cdiv(tokens, most_tokens))  # the fewest chunks, since each reads the weights
        for first in range(0, tokens, size):
            if size < tokens:
                by_token = (each if each is None else each[first : first + size] for each in batch[:5])
                chunk = Batch._make((*by_token, *batch[5:]))
            run(layer, Activations(chunk.x, chunk.x_scale), chunk.routing(first), chunk.out)

    return run_each


def chunk_tokens(spec: LayerSpec, call: CallSpec, plan: Plan, slabs: int = 1) -> int:
    """The most tokens in one chunk, when the output's columns are computed in `slabs` parts."""
    longest = _LONGEST_CHUNK if call.bucket == BUCKETS[-1] else call.bucket
    return min(max(_SCRATCH_LIMIT // _bytes_per_token(spec, plan, call.top_k, slabs), 1), longest)


def scratch_bytes(layer: LayerSpec, call: CallSpec, plan: Plan, tokens: int, slabs: int = 1) -> int:
    """An upper bound on the memory that a call takes beside its arguments."""
    tokens = min(tokens, chunk_tokens(layer, call, plan, slabs))
    return tokens * _bytes_per_token(layer, plan, call.top_k, slabs) + (1 << 20)


def _bytes_per_token(spec: LayerSpec, plan: Plan, top_k: int, slabs: int) -> int:
    splits = ((stage.tile.split_k, stack) for stage, stack in zip(plan.stages, spec.stacks))
    partials = sum(4 * split_k * stack.rows for split_k, stack in splits if split_k > 1)
    hidden, inter = spec.up.columns, spec.down.columns
    throughout = 4 * hidden * plan.atomic + top_k * (2 * inter + partials + 32)
    # The converted input, the rounded intermediate and the results. A replay holds them all at once.
    in_turn = (2 * hidden + 4, top_k * inter, 0 if plan.atomic else top_k * 2 * hidden // slabs)
    return throughout + (max(in_turn) if plan.path == GROUPED else sum(in_turn))
