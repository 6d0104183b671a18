"""Which plan a call gets, and why."""

from dataclasses import dataclass

import torch

from briskmoe.block import Router, check_block
from briskmoe.calls import dispatch
from briskmoe.calls.batch_checks import check_order, check_plan_options
from briskmoe.checks.arguments import INDICES, MAX_TOP_K, check_integer, check_tensor
from briskmoe.experts import Experts
from briskmoe.linear import LinearWeight
from briskmoe.plans.choice import choose
from briskmoe.plans.scratch import scratch_bytes
from briskmoe.specs import BATCHED, CallSpec, Plan, bucket_of


@dataclass(frozen=True)
class Explanation:
    path: str  # direct, small_batch or grouped; torch on a CPU
    plan: str  # as tuned tables name it
    precisions: tuple[str, ...]  # of the activations that enter each GEMM
    origin: str  # why this plan, in words
    scratch_bytes: int | None  # device memory that the call takes besides its result
    router: str | None = None  # the kernels of a block's router
    shared: str | None = None  # its shared expert's plan, or "fused" into the routed experts' kernels

    def __str__(self) -> str:
        block = "".join(f", {name} {each}" for name in ("router", "shared") if (each := getattr(self, name)))
        scratch = "" if self.scratch_bytes is None else f", {self.scratch_bytes:,} bytes of scratch"
        return f"{self.plan} ({self.origin}){block}{scratch}"


def explain(
    weights: Experts | LinearWeight,
    tokens: int,
    top_k: int | None = None,
    *,
    precision: str | None = None,
    path: str | None = None,
    deterministic: bool = True,
    batch_invariant: bool = False,
    expert_map: torch.Tensor | None = None,
    capacity: int | None = None,
    router: Router | None = None,
    shared: Experts | None = None,
) -> Explanation:
    """What `fused_moe` or `linear` would do with these options. Nothing is compiled or launched.

    With `capacity`, it is about `batched_moe`, and `tokens` is that call's `expected_rows`.
    With `router` in place of `top_k`, it is about `moe_block`.
    """
    block = None
    if router is not None or shared is not None:
        _refuse("with a router", top_k=top_k, path=path, capacity=capacity)
        check_block(router, weights, shared, is_mapped=expert_map is not None)  # type: ignore[arg-type]
        assert router is not None
        lowest = check_plan_options(precision, (shared or weights).precision, None)
        block = router._spec(router._tensors(), shared, lowest)
        top_k = block.rule.top_k + block.rule.shared_experts
    options = precision, path, deterministic, batch_invariant, expert_map
    call = described_call(weights, top_k, *options, capacity, check_integer("tokens", tokens, 1))._replace(
        block=block
    )
    layer = weights._layer.spec
    tokens = capacity * layer.up.experts if capacity else tokens
    if (target := dispatch.target_for(weights.device)) is None:
        precisions = (dispatch.torch_precision(layer, call),) * len(layer.stacks)
        return Explanation("torch", "torch", precisions, f"the weights are on {weights.device}", None)
    plan, origin = choose(layer, call, target)
    scratch = None if layer.is_dense else scratch_bytes(layer, call, target, tokens)
    return Explanation(plan.path, plan.name, plan.precisions, origin, scratch, *_of_block(call, plan))


def _of_block(call: CallSpec, plan: Plan) -> tuple[str | None, str | None]:
    if not (call.block and plan.block):
        return None, None
    shared = plan.block.shared.name if plan.block.shared else "fused" if call.block.shared else None
    return f"{plan.block.router_gemm}/{plan.block.top_k}", shared


def described_call(
    weights: Experts | LinearWeight,
    top_k: int | None,
    precision: str | None,
    path: str | None,
    deterministic: bool,
    batch_invariant: bool,
    expert_map: torch.Tensor | None,
    capacity: int | None,
    tokens: int,
) -> CallSpec:
    """Checks the arguments with which `explain` and `warm_up` are told of a call."""
    if not isinstance(weights, Experts | LinearWeight):
        raise TypeError(f"weights: got {type(weights).__name__}; expected briskmoe.Experts or LinearWeight")
    call = CallSpec(
        bucket_of(tokens), precision=check_plan_options(precision, weights.precision, path), path=path
    )
    check_order(deterministic, batch_invariant, path)
    if isinstance(weights, LinearWeight):
        _refuse(
            "with a LinearWeight", top_k=top_k, batch_invariant=batch_invariant or None, capacity=capacity
        )
        return call
    if capacity is not None:
        _refuse(
            "with capacity",
            top_k=top_k,
            path=path,
            batch_invariant=batch_invariant or None,
            expert_map=expert_map,
        )
        rows = check_integer("capacity", capacity, 1) * weights.num_experts
        batched = call._replace(path=BATCHED)
        is_served = dispatch.serves_batched(weights._layer.spec, batched, weights.device)
        return batched if is_served else call._replace(bucket=bucket_of(rows))
    if expert_map is not None:
        call = call._replace(
            map_dtype=check_tensor("expert_map", expert_map, INDICES).dtype, global_experts=expert_map.numel()
        )
    top_k = check_integer("top_k", top_k, 1, MAX_TOP_K)
    return call._replace(top_k=top_k, atomic=not deterministic, invariant=batch_invariant)


def _refuse(where: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name}: got {value!r} {where}; expected None")
