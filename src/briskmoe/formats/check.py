"""A caller's quantized tensors, checked against their format and put in canonical form."""

from dataclasses import replace

import torch

from briskmoe.checks.arguments import (
    FLOATS,
    WIDTH_STEP,
    check_choice,
    check_finite,
    check_shape,
    check_tensor,
    shape_error,
)
from briskmoe.formats.chunks import expert_chunks
from briskmoe.formats.elements import decode_scale
from briskmoe.formats.format import ELEMENT_DTYPES, Format
from briskmoe.formats.groups import BLOCK_SIZES
from briskmoe.formats.registry import check_applies
from briskmoe.formats.stack import WeightStack

E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def check_option(option: str, given: bool, format: Format, name: str = "") -> None:
    check_applies(name or option, given, format, lambda each: option in each.options)


def check_block_size(format: Format, block_size: int | None) -> int:
    """The side of a block; 0 for a format without blocks."""
    check_option("block_size", block_size is not None, format)
    check_choice("block_size", block_size, (*BLOCK_SIZES, None))
    return (block_size or format.group) if format.has_blocks else 0


def check_codes(name: str, codes: object, format: Format) -> torch.Tensor:
    dtypes = [dtype for element in format.elements for dtype in ELEMENT_DTYPES[element]]
    try:
        return _as_stored(check_tensor(name, codes, dtypes))
    except TypeError as error:
        raise TypeError(f"{error} for format {format.name!r}") from None


def check_stack(
    name: str,
    format: Format,
    codes: torch.Tensor,
    scale: torch.Tensor | None,
    *,
    zero_point: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    block_size: int | None = None,
    gated: bool = False,
) -> WeightStack:
    """`codes` is [E, N, ·] from `check_codes`. Errors call the other tensors `name`_scale and so on."""
    stack = WeightStack(format, codes, block=check_block_size(format, block_size), gated=gated)
    check_applies(f"{name}_scale", scale is not None, format, lambda each: each.scaling != "none")
    check_option("zero_points", zero_point is not None, format, f"{name}_zero_point")
    check_applies(
        f"{name}_global_scale", global_scale is not None, format, lambda each: each.has_global_scale
    )
    if format.scaling == "none":
        return stack
    scale = check_scale_values(f"{name}_scale", scale, format)
    scale = _check_scale_shape(f"{name}_scale", scale, stack)
    if zero_point is not None:
        zero_point = _check_zero_point(f"{name}_zero_point", zero_point, scale, codes.dtype)
    if format.has_global_scale:
        global_scale = _check_global_scale(f"{name}_global_scale", global_scale, stack)
    return replace(stack, scale=scale, zero_point=zero_point, global_scale=global_scale)


def check_scale_values(name: str, scale: object, format: Format) -> torch.Tensor:
    dtypes = [getattr(torch, each) for each in format.scale_dtypes] + [E8M0[1]] * (
        "uint8" in format.scale_dtypes
    )
    checked = _as_stored(check_tensor(name, scale, dtypes))
    rows = torch.atleast_1d(checked)
    for chunk in expert_chunks(len(rows), 4 * rows[:1].numel(), rows.device):  # 4: it widens to float32
        check_finite(name, decode_scale(rows[chunk]))
    return checked


def gate_first(rows: torch.Tensor) -> torch.Tensor:
    """[E, N, ...] with alternating gate and up rows, reordered so that the gate rows come first."""
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def separate_halves(stack: WeightStack) -> WeightStack:
    """`stack`, whose gate and up rows alternate, with the gate rows first."""
    if stack.format.has_blocks:
        raise ValueError(
            f"interleaved: got True with format {stack.format}; expected the gate rows first, "
            "because gate and up each start a block"
        )
    scale, zero_point = stack.scale, stack.zero_point
    return replace(
        stack,
        codes=gate_first(stack.codes),
        scale=scale if scale is None or stack.format.scaling == "matrix" else gate_first(scale),
        zero_point=None if zero_point is None else gate_first(zero_point),
    )


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Few operations accept torch's FP4 and E8M0 dtypes, so those are held as bytes."""
    tensor = tensor.detach()
    return tensor.view(torch.uint8) if tensor.dtype in (torch.float4_e2m1fn_x2, *E8M0) else tensor


def _check_scale_shape(name: str, scale: torch.Tensor, stack: WeightStack) -> torch.Tensor:
    experts, rows, width = stack.codes.shape
    format, columns = stack.format, width * stack.format.values_per_code
    shape = (experts, *format.scale_shape(rows, columns, stack.gated, stack.block or format.group))
    note = f"for {format}"
    if format.scaling == "matrix":
        return _check_per_matrix(name, scale, stack)
    if format.scaling == "row":
        check_shape(name, scale, shape, shape[:2], note=note)
        return scale.reshape(shape)
    if "group_size" in format.options:
        count = scale.shape[2] if scale.dim() == 3 else 0
        if scale.shape[:2] != (experts, rows) or not count or columns % (count * WIDTH_STEP):
            expected = f"[{experts}, {rows}, {columns}/g] {note}, with g a multiple of {WIDTH_STEP}"
            raise shape_error(name, scale, expected)
    else:
        check_shape(name, scale, shape, note=f"{note} with block_size {stack.block}" if stack.block else note)
    return scale


def _check_per_matrix(name: str, scale: torch.Tensor, stack: WeightStack) -> torch.Tensor:
    experts = stack.codes.shape[0]
    shapes = (experts,), (experts, 1), (experts, 2 if stack.gated else 1)
    check_shape(name, scale, *shapes, note=f"for {stack.format}")
    return scale.reshape(experts, -1)


def _check_global_scale(name: str, scale: object, stack: WeightStack) -> torch.Tensor:
    checked = check_tensor(name, scale, FLOATS).detach().float()
    check_finite(name, checked)
    return _check_per_matrix(name, checked, stack)


def _check_zero_point(name: str, zero_point: object, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    checked = check_tensor(name, zero_point, [dtype])
    check_shape(name, checked, tuple(scale.shape), note="like the scales")
    if dtype == torch.uint8 and not checked.is_meta and (largest := int(checked.max())) > 15:
        raise ValueError(f"{name}: got a value of {largest}; expected 0 to 15, one to a byte")
    return checked
