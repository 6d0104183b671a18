"""The calls as torch.library ops, for torch.compile and torch.export. Eager calls go around them."""

import functools
import itertools
import json
from dataclasses import asdict
from typing import Any

import torch

from briskmoe.activation import Activation
from briskmoe.calls import dispatch
from briskmoe.calls.block import block_spec, run_block
from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.operands import Batch, Block, Layer, PackedStack, RouterTensors
from briskmoe.specs import BATCHED, CallSpec, LayerSpec, RoutingRule, StackSpec
from briskmoe.specs.call import call_options

_STACK_TENSORS = len(PackedStack._fields)


def tracing(tensor: torch.Tensor) -> bool:
    """Whether a call must go through its op: under a compiler, or with a fake or functional tensor."""
    return torch.compiler.is_compiling() or type(tensor) is not torch.Tensor


def detached(*tensors: torch.Tensor | None) -> list[Any]:
    """The ops have no backward, and a compiler would ask for one if an input required a gradient."""
    return [tensor.detach() if tensor is not None and tensor.requires_grad else tensor for tensor in tensors]


def describe(spec: LayerSpec) -> str:
    """A spec as text, which means the same in every process that reads a cached or exported graph."""
    stacks = [vars(stack) | {"format": stack.format.name} for stack in spec.stacks]
    model = {"activation": asdict(spec.activation), "weight_on_input": spec.weight_on_input}
    fields = dict(zip(("up", "down"), stacks)) | model | {"static_scales": spec.static_scales}
    return json.dumps(stacks[0] if spec.is_dense else fields, separators=(",", ":"))


@functools.cache
def _spec_from(description: str) -> LayerSpec:
    def stack(fields: dict[str, Any]) -> StackSpec:
        return StackSpec(FORMATS[fields.pop("format")], **fields)

    fields = json.loads(description)
    if "up" not in fields:
        return LayerSpec((stack(fields),))
    stacks = stack(fields.pop("up")), stack(fields.pop("down"))
    return LayerSpec(stacks, Activation(**fields.pop("activation")), **fields)


@functools.cache
def rule_from(description: str) -> RoutingRule:
    return RoutingRule(*json.loads(description))


def layer_from(description: str, operands: list[Any]) -> Layer:
    spec, rest = _spec_from(description), iter(operands)
    return Layer(
        spec, tuple(PackedStack(*itertools.islice(rest, _STACK_TENSORS)) for _ in spec.stacks), *rest
    )


@torch.library.custom_op("briskmoe::fused_moe", mutates_args=())
def fused_moe(
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    x_scale: torch.Tensor | None,
    expert_map: torch.Tensor | None,
    row_count: torch.Tensor | None,
    operands: list[torch.Tensor | None],
    description: str,
    out_dtype: torch.dtype,
    precision: str,
    path: str | None,
    atomic: bool,
    invariant: bool = False,
) -> torch.Tensor:
    options = call_options(out_dtype, precision, path, atomic, invariant)
    batch = Batch(x, weights, ids, None, x_scale, expert_map, row_count)
    return dispatch.moe(layer_from(description, operands), batch, options)


@fused_moe.register_fake
def _fused_moe_shape(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    out_dtype = next(each for each in arguments if isinstance(each, torch.dtype))
    return x.new_empty(x.shape, dtype=out_dtype)


@torch.library.custom_op("briskmoe::batched_moe", mutates_args=())
def batched_moe(
    x: torch.Tensor,
    counts: torch.Tensor,
    x_scale: torch.Tensor | None,
    operands: list[torch.Tensor | None],
    description: str,
    out_dtype: torch.dtype,
    precision: str,
    bucket: int,
) -> torch.Tensor:
    options = CallSpec(bucket, out_dtype=out_dtype, precision=precision, path=BATCHED)
    return dispatch.batched(
        layer_from(description, operands), Batch(x, None, None, None, x_scale, counts=counts), options
    )


batched_moe.register_fake(_fused_moe_shape)


@torch.library.custom_op("briskmoe::moe_block", mutates_args=())
def moe_block(
    x: torch.Tensor,
    expert_map: torch.Tensor | None,
    router: list[torch.Tensor | None],
    operands: list[torch.Tensor | None],
    shared_operands: list[torch.Tensor | None],
    description: str,
    shared_description: str | None,
    precision: str,
    shared_precision: str,
    atomic: bool,
    invariant: bool,
    rule: str,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    shared = layer_from(shared_description, shared_operands) if shared_description else None
    block = Block(layer_from(description, operands), RouterTensors(*router), shared)  # type: ignore[arg-type]
    spec = block_spec(block.router, rule_from(rule), shared.spec if shared else None, shared_precision)
    options = CallSpec(out_dtype=x.dtype, precision=precision, atomic=atomic, invariant=invariant, block=spec)
    return run_block(x, block, options, expert_map, None)


@moe_block.register_fake
def _block_shapes(x: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    rule = rule_from(arguments[-1])
    return x.new_empty(x.shape), *dispatch.empty_routing(x, rule.top_k + rule.shared_experts)


@torch.library.custom_op("briskmoe::linear", mutates_args=())
def linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    operands: list[torch.Tensor | None],
    description: str,
    out_dtype: torch.dtype,
    precision: str,
    path: str | None,
) -> torch.Tensor:
    options = CallSpec(out_dtype=out_dtype, precision=precision, path=path)
    return dispatch.dense(layer_from(description, operands), x, x_scale, None, options)


@linear.register_fake
def _linear_shape(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, description, out_dtype, _precision, _path = arguments
    return x.new_empty((*x.shape[:-1], _spec_from(description).up.rows), dtype=out_dtype)


@torch.library.custom_op("briskmoe::route", mutates_args=())
def route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    top_k: int,
    scoring: str,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    shared_experts: int,
    shared_weight: float,
    padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    rule = RoutingRule(top_k, scoring, groups, top_groups, renormalize, scale, shared_experts, shared_weight)
    return dispatch.route(logits, bias, rule, padding)


@route.register_fake
def _route_shapes(logits: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    _bias, top_k, *_, shared_experts, _shared_weight = arguments[:9]
    return dispatch.empty_routing(logits, top_k + shared_experts)
