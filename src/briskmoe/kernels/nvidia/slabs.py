"""How the long-batch GEMMs use scratch memory and the L2 cache. It imports without Triton."""

from briskmoe.kernels.ops import chunking
from briskmoe.specs import BATCHED, CallSpec, LayerSpec, Plan

_L2_BYTES_FOR_RESULTS = 44 << 20
_LEAST_DISCARDED_BYTES = 10 << 20


def bytes_per_token(layer: LayerSpec, call: CallSpec, plan: Plan) -> int:
    if plan.path == BATCHED:
        return 2 * layer.up.columns + 3 * layer.up.outputs + 32
    return chunking.bytes_per_token(layer, call, plan, slab_count(layer, call, plan))


def slab_count(spec: LayerSpec, call: CallSpec, plan: Plan) -> int:
    """Into how many N slabs the down GEMM is cut. Each is summed before the next is computed.

    Slabs let a chunk hold more tokens. Each chunk reads the weights, and each slab the intermediate. Slabs
    that save no chunk only cost time. The count depends on the bucket alone, since each width is a kernel.
    """
    blocks, rest = divmod(spec.down.rows, plan.down.tile.block_n)
    weights = sum(each.experts * each.rows * each.columns * each.bits // 8 for each in spec.stacks)
    intermediate = call.top_k * spec.down.columns * (2 if plan.down.precision == "a16" else 1)
    counts = (
        [1]
        if rest or spec.down.is_borrowed
        else [count for count in range(1, blocks + 1) if blocks % count == 0]
    )
    return min(
        counts,
        key=lambda count: (
            weights / chunking.chunk_tokens(call, chunking.bytes_per_token(spec, call, plan, count))
            + count * intermediate
        ),
    )


def reads_weights_once(spec: LayerSpec, call: CallSpec, plan: Plan) -> bool:
    """Whether most experts have one tile. Their weights should then leave L2 to the activations."""
    return call.slots_per_expert(spec.up.experts) <= plan.up.tile.block_m


def keeps_results_in_l2(spec: LayerSpec, call: CallSpec) -> bool:
    """Whether the slots' results can be written, summed and dropped without reaching memory."""
    return _result_bytes(spec, call) <= _L2_BYTES_FOR_RESULTS


def is_worth_discarding(spec: LayerSpec, call: CallSpec) -> bool:
    """Dropping the results holds up the sum's end by a few microseconds, which is longer than writing few."""
    return _result_bytes(spec, call) >= _LEAST_DISCARDED_BYTES


def _result_bytes(spec: LayerSpec, call: CallSpec) -> float:
    return call.slots / call.ranks(spec.up.experts) * spec.down.rows * 2


def expert_tiles(spec: LayerSpec, call: CallSpec, plan: Plan) -> int:
    """1 if nearly every expert has one tile, else 0."""
    return int(call.slots_per_expert(spec.up.experts) >= 3 and reads_weights_once(spec, call, plan))
