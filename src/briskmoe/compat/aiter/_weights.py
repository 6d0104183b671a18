"""Expert weights as AITER takes them, converted to the plain tensors of `Experts.from_quantized`."""

from typing import Any, NamedTuple

import torch

from briskmoe.calls.model_checks import check_sizes
from briskmoe.checks.arguments import FLOATS, FP8, HALVES, check_tensor, shape_error
from briskmoe.compat.aiter import _layouts as layouts
from briskmoe.compat.aiter._arguments import check_multiples, reshaped
from briskmoe.compat.aiter.dtypes import i4x2
from briskmoe.compat.aiter.ops.enum import QuantType
from briskmoe.formats.check import E8M0
from briskmoe.formats.elements import INT4_ZERO, pack_nibbles
from briskmoe.formats.groups import DEFAULT_BLOCK, MX_GROUP
from briskmoe.formats.registry import FORMATS

FP4 = (torch.float4_e2m1fn_x2, torch.uint8)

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
    smooth_scale: torch.Tensor | None = None  # [E, 1, I], multiplies the intermediate


class Layout(NamedTuple):
    """Everything besides the tensors that decides what their packed copy holds."""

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


def check_sources(weights: Weights, layout: Layout) -> list[torch.Tensor]:
    """The tensors that the copy is made from. Their shapes are checked when it is made."""
    prefix, device = layout.prefix, weights.w1.device
    sources = [weights.w1, check_tensor(f"{prefix}w2", weights.w2, (weights.w1.dtype,), device)]
    dtypes = E8M0 if FORMATS[layout.format].is_mx else FLOATS
    for name, scale in ("w1_scale", weights.w1_scale), ("w2_scale", weights.w2_scale):
        if layout.format != "unquantized":
            sources.append(check_tensor(prefix + name, scale, dtypes, device))
        elif scale is not None:
            raise ValueError(f"{name}: got a scale with {QuantType.No}; expected None, or a quant_type")
    if weights.smooth_scale is not None:
        sources.append(check_tensor("a2_scale", weights.smooth_scale, FLOATS, device))
    return sources


def plain_arguments(weights: Weights, layout: Layout) -> dict[str, Any]:
    format = layout.format
    w1, w2 = (_as_codes(w.detach(), format) for w in (weights.w1, weights.w2))
    sizes = check_sizes(w1, w2, FORMATS[format].values_per_code)
    interleaved = layout.interleaved and sizes.gated
    plain = {}
    for name, codes, scale, mixed in (
        ("w1", w1, weights.w1_scale, interleaved),
        ("w2", w2, weights.w2_scale, False),
    ):
        if format == "fp8_block":
            check_multiples(name, codes, DEFAULT_BLOCK, DEFAULT_BLOCK)
        if scale is not None:
            shape = (*codes.shape[:2], codes.shape[2] * FORMATS[format].values_per_code)
            scale = _plain_scale(f"{layout.prefix}{name}_scale", scale.detach(), format, *shape)
            plain[f"{name}_scale"] = layouts.separate_gate(scale) if mixed else scale
        memory = getattr(weights, name).untyped_storage()
        if layout.shuffled or (layout.shuffled is None and memory in layouts.shuffled_memory):
            codes = _unshuffled(codes, format)
        plain[name] = layouts.separate_gate(codes.view(torch.uint8)).view(codes.dtype) if mixed else codes
    if weights.smooth_scale is not None:
        if not sizes.gated:
            raise NotImplementedError("a2_scale: briskmoe supports a smoothing scale only with a gate")
        # The intermediate is linear in the up rows, so their scales can carry the factor.
        smooth = reshaped("a2_scale", weights.smooth_scale.detach(), sizes.experts, sizes.intermediate, 1)
        gate, up = plain["w1_scale"].float().chunk(2, 1)
        plain["w1_scale"] = torch.cat([gate, up * smooth], 1)
    if layout.placeholder:
        plain = {name: tensor[:-1] for name, tensor in plain.items()}
    return {**plain, "format": format}


def _as_codes(weight: torch.Tensor, format: str) -> torch.Tensor:
    """Gives every 4-bit type two values to an element, as the native formats have."""
    return layouts.as_bytes(weight) if FORMATS[format].values_per_code == 2 else weight


def _unshuffled(codes: torch.Tensor, format: str) -> torch.Tensor:
    if format == "int4_channel":
        values = layouts.untile(layouts.restore_nibbles(codes, layouts.WORD_ORDER), layouts.INT4_WORD_TILE)
    elif format == "int4_group":
        values = layouts.untile(layouts.restore_nibbles(codes, layouts.BYTE_ORDER))
    else:
        return layouts.untile(layouts.as_bytes(codes)).view(codes.dtype)
    return pack_nibbles(values.bitwise_xor_(INT4_ZERO))  # from two's complement to an offset of 8


def _plain_scale(
    name: str, scale: torch.Tensor, format: str, experts: int, rows: int, columns: int
) -> torch.Tensor:
    match format:
        case "fp8_tensor":
            return reshaped(name, scale, experts, 1)
        case "fp8_channel" | "int4_channel" | "int8_channel":
            return reshaped(name, scale, experts, rows, 1)
        case "fp8_block":
            return reshaped(name, scale, experts, rows // DEFAULT_BLOCK, columns // DEFAULT_BLOCK)
        case "int4_group":
            return _plain_int4_scale(name, scale, experts, rows, columns // MX_GROUP)
    return _plain_mx_scale(name, scale, experts, rows, columns // MX_GROUP)


def _plain_int4_scale(name: str, scale: torch.Tensor, experts: int, rows: int, groups: int) -> torch.Tensor:
    if scale.dtype == torch.float32:
        return reshaped(name, scale, experts, groups, rows).mT.contiguous()
    check_tensor(name, scale, (torch.bfloat16, torch.float32))
    if groups % 2:
        raise ValueError(f"{name}: got bf16 scales for {groups} groups; expected float32, or pairs of groups")
    return reshaped(name, scale, experts, groups // 2, rows, 2).transpose(1, 2).flatten(2).contiguous()


def _plain_mx_scale(name: str, scale: torch.Tensor, experts: int, rows: int, groups: int) -> torch.Tensor:
    height, width = experts * rows, layouts.round_up(groups, layouts.SCALE_TILE_COLUMNS)
    padded_height = layouts.round_up(height, layouts.SCALE_ROW_PADDING)
    if scale.numel() not in (height * width, padded_height * width):
        expected = (
            f"[{height}, {width}] from shuffle_scale_a16w4, or [{padded_height}, {width}] from e8m0_shuffle"
        )
        raise shape_error(name, scale, expected)
    plain = layouts.untile_scales(layouts.as_bytes(scale).view(-1, width))
    return plain[:height, :groups].reshape(experts, rows, groups).contiguous()
