"""How a long batch is cut into chunks of tokens, so that its scratch memory has a bound."""

from collections.abc import Callable

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.operands import Activations, Batch, Launcher, Layer
from briskmoe.specs import BATCHED, BUCKETS, GROUPED, CallSpec, LayerSpec, Plan

_SCRATCH_LIMIT = 3 << 29
_LONGEST_CHUNK = 1 << 16
_SORT_BYTES = 1 << 20  # its counts and tiles for each expert
_ROUNDING_BYTES = 8 << 10  # each buffer starts on 512 bytes
_BYTES_PER_SLOT = 64  # of indices and scales


def in_chunks(run: Callable[..., None], call: CallSpec, token_bytes: int) -> Launcher:
    """`run` takes the layer, a chunk's activations, routing and output, and any further operands."""
    most_tokens = chunk_tokens(call, token_bytes)

    def run_each(layer: Layer, batch: Batch, *operands: object) -> None:
        tokens, chunk = batch.x.shape[0], batch
        size = cdiv(tokens, cdiv(tokens, most_tokens))  # the fewest chunks, since each reads the weights
        for first in range(0, tokens, size):
            if size < tokens:
                by_token = (each if each is None else each[first : first + size] for each in batch[:5])
                chunk = Batch._make((*by_token, *batch[5:]))
            run(layer, Activations(chunk.x, chunk.x_scale), chunk.routing(first), chunk.out, *operands)

    return run_each


def chunk_tokens(call: CallSpec, token_bytes: int) -> int:
    """The most tokens in one chunk."""
    longest = _LONGEST_CHUNK if call.bucket == BUCKETS[-1] else call.bucket
    return min(max(_SCRATCH_LIMIT // token_bytes, 1), longest)


def scratch_bytes(call: CallSpec, plan: Plan, token_bytes: int, tokens: int) -> int:
    """An upper bound on the memory that a call takes beside its arguments."""
    if plan.path == BATCHED:  # it is never cut
        return tokens * token_bytes + _SORT_BYTES
    rest = _SORT_BYTES if plan.path == GROUPED else _ROUNDING_BYTES
    return min(tokens, chunk_tokens(call, token_bytes)) * token_bytes + rest


def bytes_per_token(spec: LayerSpec, call: CallSpec, plan: Plan, slabs: int = 1) -> int:
    """When the output's columns are computed in `slabs` parts."""
    hidden, inter, top_k = spec.up.columns, spec.down.columns, call.top_k
    throughout = 4 * hidden * plan.atomic + top_k * (2 * inter + _BYTES_PER_SLOT)
    # The converted input, the rounded intermediate and the results. A replay holds them all at once.
    in_turn = (2 * hidden + 4, top_k * inter, 0 if plan.atomic else top_k * 2 * hidden // slabs)
    return throughout + (max(in_turn) if plan.path == GROUPED else sum(in_turn))
