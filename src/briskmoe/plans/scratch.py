"""The scratch memory that a call takes. Fewer tokens never take more.

An engine measures memory on its longest batch, whose plan and chunks may need less than a shorter one's. So
each call takes as much as any shorter one could.
"""

import functools

from briskmoe.kernels import routers
from briskmoe.kernels.ops import chunking
from briskmoe.kernels.schedules import SCHEDULES
from briskmoe.plans import tables
from briskmoe.plans.choice import choose
from briskmoe.specs import BATCHED, CallSpec, LayerSpec, Plan, Target


def scratch_bytes(layer: LayerSpec, call: CallSpec, target: Target, tokens: int) -> int:
    """Of a MoE layer. On the batched path, `tokens` counts every row of the input."""
    plan, token_bytes, of_shorter = _needs(layer, call, target)
    own = chunking.scratch_bytes(call, plan, token_bytes, tokens)
    if call.block and plan.block:
        parts, shared = (
            routers.MOST_PARTS if call.bucket <= routers.MOST_SPLIT_TOKENS else 1,
            call.block.shared,
        )
        own += tokens * 4 * (parts * (call.block.experts + 1) + 1)  # the logits and the gate
        if shared and plan.block.shared:
            own = max(own, scratch_bytes(shared, call.of_shared_expert(), target, tokens))
        if shared:
            own += tokens * (2 * shared.down.rows + 2 * shared.up.outputs + 12)
    return max(own, of_shorter)


@functools.cache
def _needs(layer: LayerSpec, call: CallSpec, target: Target) -> tuple[Plan, int, int]:
    """The plan, its bytes for each token, and the most that an earlier bucket takes."""
    plan, half = choose(layer, call, target).plan, call.bucket // 2
    has_shorter = half and call.path != BATCHED
    of_shorter = scratch_bytes(layer, call._replace(bucket=half), target, half) if has_shorter else 0
    return plan, SCHEDULES[plan.schedule].bytes_per_token(layer, call, plan), of_shorter


tables.on_change.append(_needs.cache_clear)
