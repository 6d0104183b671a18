"""Expert weights as AITER takes them, described so that kernels read them where they lie."""

import functools
from typing import Any, NamedTuple

import torch

from briskmoe.calls.borrowing import on_meta, signature_of
from briskmoe.calls.model_checks import check_bias, check_sizes
from briskmoe.checks.arguments import FLOATS, FP8, HALVES, check_tensor, shape_error
from briskmoe.checks.sizes import round_up
from briskmoe.compat.aiter import _layouts as layouts
from briskmoe.compat.aiter._arguments import check_multiples, reshaped
from briskmoe.compat.aiter.dtypes import i4x2
from briskmoe.compat.aiter.ops.enum import QuantType
from briskmoe.formats.check import E8M0
from briskmoe.formats.groups import DEFAULT_BLOCK, MX_GROUP
from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.layouts import strided
from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import StackSpec

FP4 = (torch.float4_e2m1fn_x2, torch.uint8)

_NIBBLES = {"int4_channel": layouts.WORD_ORDER, "int4_group": layouts.BYTE_ORDER}
_BLOCK_FORMATS = dict.fromkeys(FP8, "fp8_block")
_FORMATS: dict[QuantType, dict[torch.dtype, str]] = {
    QuantType.No: dict.fromkeys(HALVES, "unquantized"),
    QuantType.per_Tensor: dict.fromkeys(FP8, "fp8_tensor"),
    QuantType.per_Token: dict.fromkeys(FP8, "fp8_channel")
    | dict.fromkeys((torch.uint32, torch.int32), "int4_channel")
    | {torch.int8: "int8_channel"},
    QuantType.per_1x32: dict.fromkeys(FP4, "mxfp4") | dict.fromkeys(FP8, "mxfp8") | {i4x2: "int4_group"},
    QuantType.per_1x128: _BLOCK_FORMATS,
    QuantType.per_128x128: _BLOCK_FORMATS,
}


class Weights(NamedTuple):
    w1: torch.Tensor
    w2: torch.Tensor
    w1_scale: torch.Tensor | None
    w2_scale: torch.Tensor | None
    bias1: torch.Tensor | None = None
    bias2: torch.Tensor | None = None
    smooth_scale: torch.Tensor | None = None  # [E, 1, I], multiplies the intermediate


class Layout(NamedTuple):
    """Everything besides the tensors that decides how they are read."""

    format: str
    shuffled: bool | None  # None: only those that lie where `shuffle_weight` put them
    interleaved: bool
    placeholder: bool = False  # the last expert only stands in for the shared one
    prefix: str = ""  # of the arguments' names


def format_of(w1: torch.Tensor, quant_type: QuantType) -> str:
    formats = _FORMATS.get(quant_type)
    if formats is None:
        raise NotImplementedError(f"quant_type: briskmoe does not support {quant_type}")
    if not isinstance(w1, torch.Tensor) or w1.dtype not in formats:
        if getattr(w1, "dtype", None) == torch.int8:
            raise NotImplementedError(
                "w1: briskmoe supports INT8 weights only with per_Token; INT4 must come packed"
            )
        check_tensor(f"w1 with {quant_type}", w1, formats)
    return formats[w1.dtype]


def borrow(weights: Weights, layout: Layout) -> tuple[tuple[StackSpec, ...], tuple[PackedStack, ...]]:
    """Only tensors that are not contiguous, and scales that need arithmetic, are copied for the call."""
    device, shuffled = weights.w1.device, (bool(layout.shuffled),) * 2
    check_tensor(f"{layout.prefix}w2", weights.w2, (weights.w1.dtype,), device)
    if layout.shuffled is None:
        shuffled = tuple(each.untyped_storage() in layouts.shuffled_memory for each in weights[:2])  # type: ignore[assignment]
    tensors: list[Any] = []
    for stage, (codes, scale, bias) in enumerate((weights[0:6:2], weights[1:6:2]), 1):
        tensors += (
            layouts.as_bytes(codes) if FORMATS[layout.format].bits == 4 else codes.contiguous(),  # type: ignore[arg-type, union-attr]
            _flat_scale(f"{layout.prefix}w{stage}_scale", scale, layout.format, device),
            bias if bias is None else check_tensor(f"bias{stage}", bias, FLOATS, device).contiguous(),
        )
    up, down = _specs_of(signature_of(tensors), layout, shuffled)
    if weights.smooth_scale is not None:
        tensors[1] = _smoothed(tensors[1], check_tensor("a2_scale", weights.smooth_scale, FLOATS, device), up)
    return (up, down), (strided.lend(up, *tensors[:3]), strided.lend(down, *tensors[3:]))


def _flat_scale(name: str, scale: object, format: str, device: torch.device) -> torch.Tensor | None:
    if format == "unquantized":
        if scale is not None:
            raise ValueError(f"{name}: got a scale with {QuantType.No}; expected None, or a quant_type")
        return None
    if FORMATS[format].is_mx:
        return layouts.as_bytes(check_tensor(name, scale, E8M0, device))
    if format == "int4_group":
        return check_tensor(name, scale, (torch.bfloat16, torch.float32), device).contiguous()
    return check_tensor(name, scale, FLOATS, device).float().contiguous()


def _smoothed(scale: torch.Tensor, smooth: torch.Tensor, spec: StackSpec) -> torch.Tensor:
    """The intermediate is linear in the up rows, so their scales can carry the factor."""
    if not spec.gated:
        raise NotImplementedError("a2_scale: briskmoe supports a smoothing scale only with a gate")
    gate, up = scale.detach().view(spec.experts, -1).chunk(2, 1)
    return torch.cat([gate, up * reshaped("a2_scale", smooth.detach(), spec.experts, spec.outputs)], 1)


@functools.lru_cache(maxsize=1024)
def _specs_of(
    signature: tuple[Any, ...], layout: Layout, shuffled: tuple[bool, bool]
) -> tuple[StackSpec, StackSpec]:
    tensors, format = on_meta(signature), FORMATS[layout.format]
    gated = check_sizes(tensors[0], tensors[3], format.values_per_code).gated

    def spec_of(stage: int, halves: int) -> StackSpec:
        codes, scale, bias = tensors[3 * stage - 3 : 3 * stage]
        interleaved = layout.interleaved and halves == 2
        if format.has_blocks:
            check_multiples(f"w{stage}", codes, DEFAULT_BLOCK, DEFAULT_BLOCK)
        if scale is not None:
            shape = *codes.shape[:2], codes.shape[2] * format.values_per_code
            name = f"{layout.prefix}w{stage}_scale"
            scale = _scale_view(name, scale, format.name, shape, halves, interleaved)
        if bias is not None:
            bias = check_bias(f"bias{stage}", bias, codes.shape[:2]).view(len(codes), halves, -1, 1)  # type: ignore[union-attr]
        if shuffled[stage - 1]:
            # Those of int4_group were tiled before they were packed.
            width = layouts.TILE_BYTES // (2 if format.name == "int4_group" else codes.itemsize)
            codes = layouts.untiled(codes, width, halves, interleaved)
        else:
            codes = codes.unflatten(1, (halves, -1))
        codes = codes[:-1] if layout.placeholder else codes
        return strided.spec_of(format, codes, scale, bias, format.group, _NIBBLES.get(format.name, 0))

    return spec_of(1, 2 if gated else 1), spec_of(2, 1)


def _scale_view(
    name: str, scale: torch.Tensor, format: str, shape: tuple[int, ...], halves: int, interleaved: bool
) -> torch.Tensor:
    (experts, rows, columns), groups = shape, shape[2] // MX_GROUP
    match format:
        case "fp8_tensor":
            return reshaped(name, scale, experts, 1)[..., None, None]
        case "fp8_channel" | "int4_channel" | "int8_channel":
            view = reshaped(name, scale, experts, rows, 1)
        case "fp8_block":
            view = reshaped(name, scale, experts, rows // DEFAULT_BLOCK, columns // DEFAULT_BLOCK)
        case "int4_group" if scale.dtype == torch.float32:
            view = reshaped(name, scale, experts, groups, rows).mT
        case "int4_group":
            if groups % 2:
                raise ValueError(
                    f"{name}: got bf16 scales for {groups} groups; expected float32, or pairs of groups"
                )
            view = reshaped(name, scale, experts, groups // 2, rows, 2).transpose(1, 2).unsqueeze(2)
        case _:
            height, width = experts * rows, round_up(groups, layouts.SCALE_TILE_COLUMNS)
            padded = round_up(height, layouts.SCALE_ROW_PADDING)
            if scale.numel() not in (height * width, padded * width):
                expected = (
                    f"[{height}, {width}] from shuffle_scale_a16w4, or [{padded}, {width}] from e8m0_shuffle"
                )
                raise shape_error(name, scale, expected)
            return layouts.untiled_scales(
                scale.view(-1, width)[:height].view(experts, rows, width), halves, interleaved
            )
    return view.unflatten(1, (halves, -1))
