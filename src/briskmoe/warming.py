"""Makes a layer's kernels ready in this process, without running them."""

from collections.abc import Sequence
from typing import Any

import torch

from briskmoe.block import Router
from briskmoe.calls import dispatch
from briskmoe.calls.batch_checks import PADDINGS, check_plan_options, with_fp8_input
from briskmoe.checks.arguments import HALVES, INDICES, check_choice, check_flag, check_integer
from briskmoe.experts import Experts, check_experts
from briskmoe.explanation import described_call
from briskmoe.kernels import block, routers
from briskmoe.kernels.operands import Batch, Layer, on_meta
from briskmoe.linear import LinearWeight
from briskmoe.plans import tables
from briskmoe.plans.choice import choose
from briskmoe.specs import BUCKETS, BlockSpec, CallSpec, RoutingRule

_warmed: dict[object, int] = {}
tables.on_change.append(_warmed.clear)


def warm_up(
    weights: Experts | LinearWeight | Router,
    top_k: int | None = None,
    *,
    max_tokens: int | None = None,
    precision: str | None = None,
    deterministic: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    ids_dtype: torch.dtype | None = None,
    expert_map: torch.Tensor | None = None,
    row_count: bool = False,
    x_scale_groups: int = 0,
    batch_invariant: bool = False,
    capacity: int | None = None,
    shared: Experts | None = None,
    padding: torch.dtype | None = None,
) -> int:
    """Compile and load every kernel that calls with these options can need. Returns their number.

    Nothing is launched and no batch is allocated. Layers of one shape share their kernels.

    Args:
        max_tokens: the longest batch; any length unless given.
        dtype: of x and the result.
        ids_dtype: int32 or int64; both unless given.
        expert_map: the map that calls will pass.
        row_count: whether calls will pass one.
        x_scale_groups: calls pass FP8 x, with this many scales in each row.
        capacity: the calls are `batched_moe`'s, and `max_tokens` is their largest `expected_rows`.
        shared: the calls are `moe_block`'s, with this shared expert. Its router needs a call of its own.
        padding: for a `Router`, the dtype of the `padding` that calls will pass.
    """
    largest = BUCKETS[-1] if max_tokens is None else check_integer("max_tokens", max_tokens, 1)
    check_flag("row_count", row_count)
    check_choice("dtype", dtype, HALVES)
    check_choice("ids_dtype", ids_dtype, (*INDICES, None))
    check_integer("x_scale_groups", x_scale_groups, 0)
    check_choice("padding", padding, (None, *PADDINGS) if isinstance(weights, Router) else [None])
    if shared is not None:
        check_experts("shared", shared)
        if not isinstance(weights, Experts) or capacity or row_count or x_scale_groups:
            raise ValueError("shared: got it for a call that moe_block cannot make; expected None")
        ids_dtype = torch.int32  # as its router gives them
    if isinstance(weights, Router):
        check_choice("top_k", top_k, [None])
        return _load_router(weights, largest, dtype, batch_invariant, padding)
    options = top_k, precision, None, deterministic, batch_invariant, expert_map, capacity
    described = [described_call(weights, *options, tokens) for tokens in BUCKETS if tokens < 2 * largest]
    layer, id_types = weights._layer, [torch.int32] if capacity else [ids_dtype] if ids_dtype else INDICES
    tensors: dict[str, Any] = dict(x_dtype=dtype, out_dtype=dtype, row_count=row_count)
    calls = tuple(
        with_fp8_input(call._replace(ids_dtype=ids, **tensors), layer.spec, x_scale_groups)
        for call in dict.fromkeys(described)
        for ids in id_types
    )
    if shared is not None:
        # The router is not known here, so its kernels are left out. Only its gate changes the others.
        lowest = check_plan_options(precision, shared.precision, None)
        rule, dtypes = RoutingRule(calls[0].top_k), [(dtype, None, None, gate) for gate in (None, dtype)]
        blocks = [BlockSpec(rule, rule.top_k, each, shared._layer.spec, lowest) for each in dtypes]
        calls += tuple(call._replace(block=each) for call in calls for each in blocks)
    return load_calls(layer, shared._layer if shared else None, calls, weights.device)


def load_calls(layer: Layer, shared: Layer | None, calls: tuple[CallSpec, ...], device: torch.device) -> int:
    """The kernels of these calls, but for a router's."""
    if (key := (layer.spec, device, calls)) not in _warmed:
        _warmed[key] = _load(layer, shared, calls, device)
    return _warmed[key]


def _load(layer: Layer, shared: Layer | None, calls: Sequence[CallSpec], device: torch.device) -> int:
    if (target := dispatch.target_for(device)) is None:
        return 0  # the PyTorch path
    from briskmoe.kernels.runtime.parallel import load_together

    launches = []
    for call in calls:
        found = dispatch.launches_of(layer, call, choose(layer.spec, call, target).plan, target, shared)
        launches += found[block.ROUTER_LAUNCHES :] if call.block else found
    with torch.cuda.device(device):
        return load_together(launches)


def _load_router(
    router: Router, most_tokens: int, dtype: torch.dtype, invariant: bool, padding: torch.dtype | None
) -> int:
    if (target := dispatch.target_for(router.weight.device)) is None:
        return 0
    from briskmoe.kernels.runtime.launch import recording
    from briskmoe.kernels.runtime.parallel import load_together

    tensors = on_meta(router._tensors(None if padding is None else torch.empty(1, dtype=padding)))
    spec = router._spec(tensors)
    with recording() as launches:
        for tokens in (each for each in BUCKETS if each < 2 * most_tokens):
            call = CallSpec(tokens, x_dtype=dtype, invariant=invariant)
            x = tensors.weight.new_empty((tokens, tensors.weight.shape[1]), dtype=dtype)
            batch = Batch(x, *dispatch.empty_routing(x, spec.rule.top_k + spec.rule.shared_experts), None)
            block.build_router(spec, call, routers.router_plan(spec, call, target), target)(tensors, batch)
    with torch.cuda.device(router.weight.device):
        return load_together(launches)
