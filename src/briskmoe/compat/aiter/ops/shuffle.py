"""AITER's weight and scale shuffles, bit for bit."""

import torch

from briskmoe.checks.arguments import FLOATS, FP8, MAX_WIDTH, check_integer, check_tensor, shape_error
from briskmoe.compat.aiter import _layouts as layouts
from briskmoe.compat.aiter._arguments import check_axes, check_multiples, refuse
from briskmoe.formats.check import E8M0

__all__ = [
    "interleave_gate_up_rows",
    "pack_int8_to_packed_int4",
    "shuffle_scale",
    "shuffle_scale_a16w4",
    "shuffle_scale_for_int4",
    "shuffle_weight",
    "shuffle_weight_a16w4",
]

_E8M0_ONE = 0x7F
_BYTES = (torch.int8, torch.uint8)
_WEIGHTS = (*FLOATS, *FP8, *_BYTES, torch.float4_e2m1fn_x2, torch.int32, torch.uint32)


def shuffle_weight(
    x: torch.Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> torch.Tensor:
    """Tiles `[..., N, K]` weights and marks the result `is_shuffled`."""
    check_tensor("x", x, _BYTES if use_int4 else _WEIGHTS)
    refuse(layout=tuple(layout) != (16, 16))
    check_multiples("x", x, 1, 1)
    data = layouts.as_bytes(x.detach())
    check_integer("pad_k_to", pad_k_to, 0, MAX_WIDTH)
    if pad_k_to:
        data = torch.nn.functional.pad(data, (0, -x.shape[-1] % pad_k_to * x.element_size()))
    interleaved = is_guinterleave and gate_up
    rows = layouts.TILE_ROWS * (2 if interleaved else 1)
    check_multiples("x", data.view(x.dtype), rows, 64 if is_guinterleave else 32)
    if interleaved:
        check_axes("x", x, "E", "2I", "K")
        data = layouts.interleave_gate(data)
    width = layouts.INT4_WORD_TILE if use_int4 and not is_guinterleave else layouts.TILE_BYTES
    shuffled = layouts.tile(data, width).view(x.dtype)
    shuffled.is_shuffled = True  # type: ignore[attr-defined]
    layouts.shuffled_memory.add(shuffled.untyped_storage())
    return shuffled


def shuffle_weight_a16w4(src: torch.Tensor, NLane: int, gate_up: bool) -> torch.Tensor:
    """`shuffle_weight`, after alternating 16 gate rows with 16 up rows if `gate_up`."""
    refuse(NLane=NLane != 16)
    return shuffle_weight(src, is_guinterleave=True, gate_up=gate_up)


def shuffle_scale(
    src: torch.Tensor | None,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> torch.Tensor | None:
    """Pads and tiles e8m0 scales `[E·N, K/32]`. None and float32 pass through."""
    if src is None or check_tensor("src", src, (*E8M0, torch.float32)).dtype == torch.float32:
        return src
    rows, columns = check_axes("src", src, "E·N", "K/32")
    check_multiples("src", src, 1, 1)
    data = layouts.as_bytes(src)
    if is_guinterleave:
        check_integer("experts_cnt", experts_cnt, 1, rows)
        assert experts_cnt is not None
        check_multiples("src", src, experts_cnt * layouts.SCALE_TILE_ROWS, 1)
        if gate_up:
            data = layouts.interleave_gate(data.view(experts_cnt, -1, columns)).view(rows, columns)
    extra_rows = 0 if is_guinterleave else -rows % layouts.SCALE_ROW_PADDING
    padding = (0, -columns % layouts.SCALE_TILE_COLUMNS, 0, extra_rows)
    return layouts.tile_scales(torch.nn.functional.pad(data, padding, value=_E8M0_ONE)).view(src.dtype)


def shuffle_scale_a16w4(src: torch.Tensor | None, experts_cnt: int, gate_up: bool) -> torch.Tensor | None:
    """The scales that go with `shuffle_weight_a16w4`."""
    return shuffle_scale(src, experts_cnt, is_guinterleave=True, gate_up=gate_up)


def interleave_gate_up_rows(w: torch.Tensor) -> torch.Tensor:
    """Alternates the gate rows of `[E, 2I, ...]` weights, scales or biases with the up rows, one by one."""
    check_tensor("w", w, (*_WEIGHTS, torch.float8_e8m0fnu))
    if w.dim() < 2 or w.shape[1] % 2:
        raise shape_error("w", w, "[E, 2I, ...]")
    halves = layouts.as_bytes(w.detach().unsqueeze(-1)).unflatten(1, (2, w.shape[1] // 2))
    return halves.transpose(1, 2).contiguous().view(w.dtype).view(w.shape)


def pack_int8_to_packed_int4(x_shuf_i8: torch.Tensor) -> torch.Tensor:
    """Packs shuffled INT4 values, one to an int8, into flat int8."""
    flat = layouts.as_bytes(check_tensor("x_shuf_i8", x_shuf_i8, (torch.int8,))).flatten()
    check_multiples("x_shuf_i8", flat, 8)
    return layouts.order_nibbles(flat, layouts.BYTE_ORDER).view(torch.int8)


def shuffle_scale_for_int4(scale: torch.Tensor, group_size: int = 32) -> torch.Tensor:
    """Pairs the groups of bf16 scales `[E, K/32, N]`, giving `[E, K/64, N, 2]`. Float32 passes through."""
    check_tensor("scale", scale, (torch.bfloat16, torch.float32))
    check_axes("scale", scale, "E", "K/32", "N")
    refuse(group_size=group_size != 32)
    if scale.dtype == torch.float32:
        return scale
    check_multiples("scale", scale, 2, 1)
    return scale.unflatten(1, (-1, 2)).transpose(2, 3).contiguous()
