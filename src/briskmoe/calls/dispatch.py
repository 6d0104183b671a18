"""Runs checked calls: in kernels on a GPU, in plain PyTorch on a CPU."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from briskmoe.calls.cpu_gemm import CpuGemm
from briskmoe.calls.unpacking import run_in_torch
from briskmoe.formats import reference
from briskmoe.formats.elements import decode_scale
from briskmoe.kernels.operands import Batch, Block, Layer, RouterTensors, batch_of, on_meta
from briskmoe.kernels.schedules import launcher_of
from briskmoe.plans import tables
from briskmoe.plans.candidates import candidates
from briskmoe.plans.choice import choose
from briskmoe.plans.scratch import scratch_bytes
from briskmoe.specs import (
    DIRECT,
    GROUPED,
    SMALL_BATCH,
    CallSpec,
    LayerSpec,
    Plan,
    RoutingRule,
    Target,
    interpreting,
    target_of,
)

if TYPE_CHECKING:  # the CPU path must work without Triton, so what needs it is imported on first use
    from briskmoe.kernels.runtime.launch import Launch

_ALIGNMENT = 16
_ALREADY_CURRENT = contextlib.nullcontext()

# Short batches take longer to launch than to run, so each kind of call is worked out only once.
_replays: dict[object, Callable[[tuple[Any, ...]], None] | None] = {}
tables.on_change.append(_replays.clear)
# The packed weights that a captured graph multiplies in 8 bits, which not all values allow.
captured_in_fp8: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def target_for(device: torch.device) -> Target | None:
    """None for the PyTorch path."""
    return target_of(device) if device.type == "cuda" else None


def torch_precision(layer: LayerSpec, call: CallSpec) -> str:
    """Rounding gains no speed in PyTorch, so it is done only when the grouped path is asked for."""
    return layer.up.format.served_precision(call.precision) if call.path == GROUPED else "a16"


def moe(layer: Layer | Block, given: Batch, options: CallSpec) -> torch.Tensor:
    """`given` holds the caller's tensors as they came, and may have no `out`."""
    x, weights, ids, out, x_scale, expert_map, row_count, _ = given
    x = aligned(x)
    if out is None and x_scale is None:
        result = torch.empty_like(x)  # the quickest allocation, for the usual call
    else:
        result = result_for(
            out, (x, weights, ids, x_scale, expert_map, row_count), x.shape, options.out_dtype
        )
    if ids.numel() == 0 or x.is_meta:
        return deliver(result.zero_(), out)
    tensors = (
        x,
        weights.contiguous() if weights.dtype is torch.float32 else weights.float().contiguous(),
        ids.contiguous(),
        result,
        None if x_scale is None else _row_scales(x_scale, len(x)),
        None if expert_map is None else expert_map.contiguous(),
        None if row_count is None else _count(row_count, len(x)),
        None,
    )
    _run(layer, batch_of(tensors), options)
    return result if out is None else deliver(result, out)


def dense(
    layer: Layer, x: torch.Tensor, x_scale: torch.Tensor | None, out: torch.Tensor | None, options: CallSpec
) -> torch.Tensor:
    """`x` is [..., K]; the result has the same leading axes."""
    stack = layer.spec.up
    result = result_for(out, (x, x_scale), (*x.shape[:-1], stack.rows), options.out_dtype)
    if x.numel() and not x.is_meta:
        rows = aligned(x).view(-1, stack.columns)
        x_scale = None if x_scale is None else _row_scales(x_scale, len(rows))
        batch = Batch(rows, None, None, result.view(-1, stack.rows), x_scale)
        _run(layer, batch, options)
    return deliver(result, out)


def batched(layer: Layer, given: Batch, options: CallSpec) -> torch.Tensor:
    """`given.x` and `given.out` are [E, capacity, H], and `options.path` is BATCHED."""
    x, out, x_scale, counts = aligned(given.x), given.out, given.x_scale, given.counts
    assert counts is not None
    result = result_for(out, (x, x_scale, counts), x.shape, options.out_dtype)
    if x.numel() == 0 or x.is_meta:
        return deliver(result, out)
    experts, capacity, _ = x.shape
    rows, result_rows = x.flatten(0, 1), result.flatten(0, 1)
    if x_scale is not None:
        x_scale = decode_scale(x_scale).expand(experts, capacity, x_scale.shape[-1] if x_scale.dim() else 1)
    counts = counts.contiguous() if counts.dtype is torch.int32 else counts.clamp(0, capacity).int()
    batch = Batch(rows, None, None, result_rows, x_scale, counts=counts)
    if serves_batched(layer.spec, batch.spec(options), x.device):
        _run(layer, batch, options)
    else:  # as a batch in which each row chooses one expert
        is_row = torch.arange(capacity, device=x.device) < counts[:, None]
        ids = torch.arange(experts, dtype=torch.int32, device=x.device)[:, None].where(is_row, -1).view(-1, 1)
        routed = Batch(rows, torch.ones_like(ids, dtype=torch.float32), ids, result_rows, x_scale)
        moe(layer, routed, options._replace(path=None))
    return deliver(result, out)


def serves_batched(layer: LayerSpec, call: CallSpec, device: torch.device) -> bool:
    """Whether a schedule serves this call on the batched path."""
    target = target_for(device)
    return target is not None and bool(candidates(layer, call, target))


def _run(layer: Layer | Block, batch: Batch, options: CallSpec) -> None:
    index = batch.x.get_device()
    key = layer.spec, index, batch.traits(), options  # all that the `CallSpec` is made from
    if replay := _replays.get(key):
        if index == torch.cuda.current_device():  # entering even an empty context takes time
            return replay(batch + layer.tensors())
        with current(batch.x.device):
            return replay(batch + layer.tensors())
    device, tokens, call = batch.x.device, len(batch.x), batch.spec(options)
    if (target := target_for(device)) is None:
        assert isinstance(layer, Layer)
        with float32_inference():
            precision = torch_precision(layer.spec, call)
            batch.out.copy_(run_in_torch(layer, batch, precision, call.invariant, CpuGemm))
        return
    plan = choose(layer.spec, call, target).plan
    launcher = launcher_of(layer.spec, call, plan, target)
    scratch = 0 if layer.spec.is_dense else scratch_bytes(layer.spec, call, target, tokens)
    with current(device):
        batch.x.new_empty(scratch, dtype=torch.uint8)  # freed at once, and then cut into the buffers
        launcher(layer, batch)
        if capturing(batch.x):
            _note_fp8_weights(layer, plan)
        if plan.path in (DIRECT, SMALL_BATCH) and key not in _replays and not interpreting():
            from briskmoe.kernels.runtime.replay import replay_of

            _replays[key] = replay_of(
                launcher, on_meta(layer), Batch.of_spec(layer.spec, call, tokens), scratch
            )


def _note_fp8_weights(layer: Layer | Block, plan: Plan) -> None:
    if isinstance(layer, Block):
        if layer.shared and plan.block and plan.block.shared:
            _note_fp8_weights(layer.shared, plan.block.shared)
        layer = layer.experts
    rounded = (stack for stack, stage in zip(layer.stacks, plan.stages) if stage.precision == "a8")
    captured_in_fp8.update(stack.codes.untyped_storage() for stack in rounded)


def launches_of(
    layer: Layer, call: CallSpec, plan: Plan, target: Target, shared: Layer | None = None
) -> list[Launch]:
    """What the call would launch. It needs no GPU, and none of the layer's values."""
    from briskmoe.kernels.runtime.launch import recording

    spec = layer.spec
    model = Block(layer, RouterTensors.of_spec(call.block, spec.up.columns), shared) if call.block else layer
    with recording() as launches:
        launcher_of(spec, call, plan, target)(on_meta(model), Batch.of_spec(spec, call, call.bucket))
    return launches


def route(
    logits: torch.Tensor, bias: torch.Tensor | None, rule: RoutingRule, padding: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    if (target := target_for(logits.device)) is None:
        with float32_inference():
            return without_padding(*reference.route(logits, bias, **asdict(rule)), padding)
    from briskmoe.kernels.ops.top_k import run_route

    weights, ids = empty_routing(logits, rule.top_k + rule.shared_experts)
    if len(logits):
        bias, padding = (each if each is None else each.contiguous() for each in (bias, padding))
        with current(logits.device):
            run_route(logits.contiguous(), bias, weights, ids, rule, target, padding=padding)
    return weights, ids


def without_padding(
    weights: torch.Tensor, ids: torch.Tensor, padding: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if padding is None:
        return weights, ids
    pads = padding if padding.dtype is torch.bool else torch.arange(len(ids), device=ids.device) >= padding
    return weights.masked_fill(pads[:, None], 0), ids.masked_fill(pads[:, None], -1)


def empty_routing(logits: torch.Tensor, slots: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (logits.shape[0], slots)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@contextlib.contextmanager
def float32_inference() -> Iterator[None]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.index is None or device.index == torch.cuda.current_device():
        return _ALREADY_CURRENT
    return torch.cuda.device(device)


def capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def aligned(x: torch.Tensor) -> torch.Tensor:
    if x.is_contiguous() and not x.data_ptr() % _ALIGNMENT:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def _row_scales(x_scale: torch.Tensor, rows: int) -> torch.Tensor:
    """Float32 [rows, G]."""
    groups = x_scale.shape[-1] if x_scale.dim() > 1 else 1
    return decode_scale(x_scale).reshape(-1, groups).expand(rows, -1).contiguous()


def _count(row_count: torch.Tensor, tokens: int) -> torch.Tensor:
    return (row_count if row_count.dtype is torch.int32 else row_count.clamp(0, tokens).int()).reshape(1)


def result_for(
    out: torch.Tensor | None, inputs: tuple[Any, ...], shape: Any, dtype: torch.dtype
) -> torch.Tensor:
    """`out`, if kernels can write into it. A strided input is copied first, so its extent does not matter."""
    if out is not None and out.is_contiguous() and not (start := out.data_ptr()) % _ALIGNMENT:
        end = start + out.nbytes
        if not any(each is not None and start - each.nbytes < each.data_ptr() < end for each in inputs):
            return out
    return inputs[0].new_empty(shape, dtype=dtype)


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    if out is result:  # autograd may have saved its old values for another op, and cannot see a kernel write
        torch.autograd.graph.increment_version(out)
    else:
        out.detach().copy_(result)
    return out
