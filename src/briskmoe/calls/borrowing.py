"""The layer on a caller's own [E, N, K] tensors, with any strides. Nothing is kept but their description."""

import functools
import json
from typing import Any

import torch

from briskmoe.activation import Activation
from briskmoe.calls import dispatch, ops
from briskmoe.calls.batch_checks import check_input, check_routing
from briskmoe.calls.gradients import refuse_backward
from briskmoe.calls.model_checks import check_bias, check_sizes
from briskmoe.checks.arguments import check_tensor, shape_error
from briskmoe.formats.check import check_codes, check_stack, separate_halves
from briskmoe.formats.registry import format_named
from briskmoe.kernels.layouts import strided
from briskmoe.kernels.operands import Batch, Layer
from briskmoe.specs import LayerSpec, StackSpec
from briskmoe.specs.call import call_options

# All that a layer may have. The last two are float32 [1].
TENSORS = "w1", "w1_scale", "w1_bias", "w2", "w2_scale", "w2_bias", "input_scale", "intermediate_scale"
_PLAIN = torch.Tensor, torch.nn.Parameter, type(None)


def signature_of(tensors: Any) -> tuple[Any, ...]:
    return tuple([each if each is None else (each.shape, each.stride(), each.dtype) for each in tensors])


def on_meta(signature: tuple[Any, ...]) -> list[Any]:
    """Stand-ins for the tensors, on which checks wait for no device."""
    return [each and torch.empty_strided(*each[:2], dtype=each[2], device="meta") for each in signature]


def borrowed_moe(
    x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, given: dict[str, Any]
) -> torch.Tensor:
    """`fused_moe` on the layer that `Experts.from_quantized(**given)` would make.

    The activation comes as the JSON list of its fields, which an op can take.
    """
    tensors = [given.get(name) for name in TENSORS]
    model = given["format"], given.get("block_size"), given["interleaved"], given["weight_on_input"]
    detached = ops.detached(x, weights, ids, *tensors)
    is_traced = ops.tracing(x) or any(type(each) not in _PLAIN for each in tensors)
    run: Any = _run_as_op if is_traced else _run
    result = run(*detached[:3], detached[3:], given.get("precision"), *model, given["activation"])
    return refuse_backward(result, x, weights, *tensors)


def _run(
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    tensors: list[torch.Tensor | None],
    precision: str | None,
    format: str,
    block_size: int | None,
    interleaved: bool,
    weight_on_input: bool,
    activation: str,
) -> torch.Tensor:
    model = format, block_size, interleaved, weight_on_input, activation
    spec = _spec_of(signature_of(tensors), *model)
    for name, tensor in zip(TENSORS, tensors):
        if tensor is not None and tensor.device != x.device:
            check_tensor(name, tensor, [tensor.dtype], x.device)
    check_input(x, x.device)
    if x.dim() != 2 or x.shape[1] != spec.up.columns:
        raise shape_error("x", x, f"[T, {spec.up.columns}]")
    batch = Batch(x, weights, ids, None)
    check_routing(batch, x.shape[0], x.device)
    stacks = strided.lend(spec.up, *tensors[:3]), strided.lend(spec.down, *tensors[3:6])  # type: ignore[arg-type]
    options = call_options(x.dtype, precision or spec.up.format.default_precision, None, False, False)
    return dispatch.moe(Layer(spec, stacks, *tensors[6:]), batch, options)


_run_as_op = torch.library.custom_op("briskmoe::borrowed_moe", _run, mutates_args=())
_run_as_op.register_fake(lambda x, *others: x.new_empty(x.shape))


@functools.lru_cache(maxsize=1024)
def _spec_of(
    signature: tuple[Any, ...],
    format_name: str,
    block_size: int | None,
    interleaved: bool,
    weight_on_input: bool,
    activation: str,
) -> LayerSpec:
    format = format_named(format_name)
    w1, w1_scale, w1_bias, w2, w2_scale, w2_bias, input_scale, _ = on_meta(signature)
    if w1.dtype != torch.float32 or format.bits < 16:
        check_codes("w1", w1, format)
    sizes = check_sizes(w1, check_tensor("w2", w2, [w1.dtype]), format.values_per_code)

    def stack(name: str, codes: Any, scale: Any, bias: Any, gated: bool) -> StackSpec:
        checked = check_stack(name, format, codes, scale, block_size=block_size, gated=gated)
        bias = check_bias(f"{name}_bias", bias, codes.shape[:2])
        if gated and interleaved:
            separate_halves(checked)  # it refuses blocks

        def by_half(rows: Any) -> Any:
            rows = rows if rows.dim() == 3 else rows[..., None]
            if not gated or rows.shape[1] == 1:
                return rows[:, None]
            return rows.unflatten(1, (-1, 2)).transpose(1, 2) if interleaved else rows.unflatten(1, (2, -1))

        scale, bias = (each if each is None else by_half(each) for each in (checked.scale, bias))
        return strided.spec_of(format, by_half(codes), scale, bias, checked.block or format.group)

    stacks = stack("w1", w1, w1_scale, w1_bias, sizes.gated), stack("w2", w2, w2_scale, w2_bias, False)
    return LayerSpec(stacks, Activation(*json.loads(activation)), weight_on_input, input_scale is not None)
