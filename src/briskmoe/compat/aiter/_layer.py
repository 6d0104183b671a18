"""Runs one AITER-style call of the layer."""

from typing import NamedTuple

import torch

from briskmoe.calls import dispatch
from briskmoe.checks.arguments import (
    FLOATS,
    FP8,
    HALVES,
    check_integer,
    check_shape,
    check_tensor,
    shape_error,
)
from briskmoe.compat.aiter._arguments import reshaped
from briskmoe.compat.aiter._settings import Settings, activation_of, forced_path, precision_of
from briskmoe.compat.aiter._sorting import check_slots, expert_map_of, row_count_of
from briskmoe.compat.aiter._weights import FP4, Layout, Weights, borrow
from briskmoe.compat.aiter.ops.quant import per_tensor_quant
from briskmoe.formats.check import E8M0
from briskmoe.formats.elements import unpack_nibbles
from briskmoe.formats.groups import DEFAULT_BLOCK, MX_GROUP, apply_scale
from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.operands import Batch, Layer, PackedStack
from briskmoe.specs import CallSpec, LayerSpec, StackSpec

_PER_TOKEN = ("fp8_channel", "int4_channel", "int8_channel")


class Tensors(NamedTuple):
    hidden_states: torch.Tensor
    w1: torch.Tensor
    w2: torch.Tensor
    topk_weight: torch.Tensor
    topk_ids: torch.Tensor
    expert_mask: torch.Tensor | None
    w1_scale: torch.Tensor | None
    w2_scale: torch.Tensor | None
    a1_scale: torch.Tensor | None
    a2_scale: torch.Tensor | None
    num_local_tokens: torch.Tensor | None
    bias1: torch.Tensor | None
    bias2: torch.Tensor | None
    shared_w1: torch.Tensor | None
    shared_w2: torch.Tensor | None
    shared_w1_scale: torch.Tensor | None
    shared_w2_scale: torch.Tensor | None


def run(given: Tensors, settings: Settings, dtype: torch.dtype, shared_expert_id: int) -> torch.Tensor:
    device = given.w1.device
    shared = _shared_expert(given, settings, shared_expert_id)
    quantized = given.hidden_states.dtype not in HALVES
    smooth = smooth_scale(settings, None if quantized else given.a1_scale, given.a2_scale, given.bias1)
    weights = Weights(given.w1, given.w2, given.w1_scale, given.w2_scale, given.bias1, given.bias2, smooth)
    specs, stacks = borrow(weights, settings.layout._replace(placeholder=True) if shared else settings.layout)
    tokens, _ = check_slots("topk_weight", given.topk_weight, given.topk_ids, device)
    x, x_scale, static = _input(given, settings.format, tokens, specs[0].columns)
    # Mixed 16-bit types meet in bf16, which holds the range of both.
    if x_scale is None and x.dtype != dtype:
        x = x.bfloat16()
    expert_map, row_count = (
        expert_map_of(given.expert_mask, device),
        row_count_of(given.num_local_tokens, device),
    )
    precision, path = precision_of(settings, tokens), forced_path()

    def through(layer: Layer, ids: torch.Tensor, precision: str) -> torch.Tensor:
        batch = Batch(x, given.topk_weight, ids, None, x_scale, expert_map, row_count)
        out_dtype = x.dtype if x_scale is None else dtype
        return dispatch.moe(layer, batch, CallSpec(out_dtype=out_dtype, precision=precision, path=path))

    out = through(_layer(specs, stacks, settings, static), given.topk_ids, precision)
    if shared:
        # Each of the two layers skips the other's slots, whose ids lie outside its range.
        layer = _layer(*borrow(*shared), settings, ())
        out += through(layer, given.topk_ids - shared_expert_id, "a16" if precision == "a16" else "a8")
    return out if out.dtype == dtype else out.to(dtype)


def smooth_scale(
    settings: Settings,
    a1_scale: torch.Tensor | None,
    a2_scale: torch.Tensor | None,
    bias1: torch.Tensor | None,
) -> torch.Tensor | None:
    """`a2_scale` where AITER takes it as a smoothing scale. Raises where AITER refuses static scales."""
    if settings.format in _PER_TOKEN and settings.weight_on_input:
        if a2_scale is not None and (
            bias1 is not None or settings.limit is not None or settings.activation not in ("silu", "gelu")
        ):
            raise NotImplementedError(
                "a2_scale: briskmoe supports a smoothing scale only with unclamped Silu or Gelu and no bias1"
            )
        return a2_scale
    if settings.format in (*_PER_TOKEN, "fp8_block"):
        for name, scale in ("a1_scale", a1_scale), ("a2_scale", a2_scale):
            if scale is not None:
                raise ValueError(f"{name}: got a static scale; expected one only with QuantType.per_Tensor")
    return None


def _shared_expert(given: Tensors, settings: Settings, expert_id: int) -> tuple[Weights, Layout] | None:
    w1, w2, w1_scale, w2_scale = tensors = given[-4:]
    if expert_id == -1 and w1 is w2 is w1_scale is w2_scale is None:
        return None
    for name, tensor in zip(Tensors._fields[-4:], tensors):
        if tensor is None:
            raise ValueError(f"{name}: got None; expected all of the shared expert's arguments, or none")
    if settings.format != "mxfp4" or settings.activation != "silu":
        raise ValueError(
            f"shared_w1: got it with {settings.format} and {settings.activation}; expected mxfp4 and silu"
        )
    for name in "expert_mask", "bias1", "bias2":
        if getattr(given, name) is not None:
            raise ValueError(f"{name}: got it with a shared expert; expected None")
    last = len(given.w1) - 1
    check_integer("shared_expert_id", expert_id, 1)
    if expert_id != last:
        raise ValueError(f"shared_expert_id: got {expert_id}; expected {last}, the last expert of w1")
    w1, w2 = (
        check_tensor(name, w, FP8, given.w1.device) for name, w in (("shared_w1", w1), ("shared_w2", w2))
    )
    hidden, intermediate = given.w1.shape[-1] * 2, given.w2.shape[-1] * 2
    check_shape("shared_w1", w1, (1, 2 * intermediate, hidden))
    check_shape("shared_w2", w2, (1, hidden, intermediate))
    return Weights(w1, w2, w1_scale, w2_scale), Layout("mxfp8", True, settings.interleaved, prefix="shared_")


def _input(
    given: Tensors, format: str, tokens: int, hidden: int
) -> tuple[torch.Tensor, torch.Tensor | None, tuple[torch.Tensor, ...]]:
    """`x`, its scales if it is FP8, and the static scales of both stages if there are any."""
    device, a1_scale = given.w1.device, given.a1_scale
    types = (
        HALVES if format in ("unquantized", "int4_group") else (*HALVES, *FP8, *FP4 * (FORMATS[format].is_mx))
    )
    types = (*HALVES, torch.int8) if format == "int8_channel" else types
    x = check_tensor("hidden_states", given.hidden_states, types, device)
    shape = (tokens, hidden // 2 if x.dtype in FP4 else hidden)
    if x.shape != shape:
        raise shape_error("hidden_states", x, f"{list(shape)}, to fit topk_ids and w1")
    if format == "fp8_tensor":
        return _per_tensor_input(x, given)
    if x.dtype in HALVES:
        return x, None, ()
    groups = 1 if format in _PER_TOKEN else hidden // (MX_GROUP if FORMATS[format].is_mx else DEFAULT_BLOCK)
    scale = reshaped("a1_scale", check_tensor("a1_scale", a1_scale, (*FLOATS, *E8M0), device), tokens, groups)
    if x.dtype == torch.int8:
        return (x * scale.float()).bfloat16(), None, ()
    return (x, scale, ()) if x.dtype in FP8 else (_from_mxfp4(x, scale), None, ())


def _per_tensor_input(
    x: torch.Tensor, given: Tensors
) -> tuple[torch.Tensor, torch.Tensor | None, tuple[torch.Tensor, ...]]:
    first = None if given.a1_scale is None and x.dtype in HALVES else _single("a1_scale", given.a1_scale, x)
    second = None if given.a2_scale is None else _single("a2_scale", given.a2_scale, x)
    if x.dtype in HALVES and (first is None) != (second is None):
        # A native layer has static scales for both stages or for neither, so this stage is done here.
        x, first = per_tensor_quant(x, first, quant_dtype=given.w1.dtype)
    return x, first if x.dtype in FP8 else None, () if first is None or second is None else (first, second)


def _single(name: str, scale: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return reshaped(name, check_tensor(name, scale, FLOATS, x.device), 1).float()


def _from_mxfp4(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Exact bf16. An E2M1 value's bits, read as E4M3, are 1/64 of it. Graphs could not capture a table."""
    nibbles = unpack_nibbles(codes.view(torch.uint8))
    values = ((nibbles & 8) << 4 | (nibbles & 7) << 2).view(torch.float8_e4m3fn).float() * 64
    return apply_scale(values, scale).bfloat16()


def _layer(
    specs: tuple[StackSpec, ...],
    stacks: tuple[PackedStack, ...],
    settings: Settings,
    static: tuple[torch.Tensor, ...],
) -> Layer:
    activation = activation_of(settings, specs[0].gated)
    return Layer(LayerSpec(specs, activation, settings.weight_on_input, bool(static)), stacks, *static)


@torch.library.custom_op("briskmoe::aiter_fused_moe", mutates_args=())
def run_as_op(
    tensors: list[torch.Tensor | None],
    dtype: torch.dtype,
    shared_expert_id: int,
    format: str,
    shuffled: bool | None,
    interleaved: bool,
    activation: str,
    limit: float | None,
    beta: float,
    linear_beta: float,
    weight_on_input: bool,
    precision: str = "",
) -> torch.Tensor:
    """A compiler's tensors have no memory, by which shuffled weights are known."""
    settings = Settings(
        format, shuffled, interleaved, activation, limit, beta, linear_beta, weight_on_input, precision
    )
    return run(Tensors._make(tensors), settings, dtype, shared_expert_id)


@run_as_op.register_fake
def _result_shape(tensors: list[torch.Tensor], dtype: torch.dtype, *settings: object) -> torch.Tensor:
    hidden_states, _, w2 = tensors[:3]
    return hidden_states.new_empty((hidden_states.shape[0], w2.shape[1]), dtype=dtype)
