"""Plain weights into the layout that a GPU's kernels read, and back. No value changes."""

import dataclasses
from collections.abc import Iterable

import torch

from briskmoe.formats.chunks import gather_chunks
from briskmoe.formats.format import ELEMENT_DTYPES
from briskmoe.formats.stack import WeightStack
from briskmoe.kernels.layouts import LAYOUTS, row_major, strided
from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import StackSpec, dtype_name, features_of

# Every GPU reads it, and so does torch's own FP8 GEMM, which dense layers use.
ROW_MAJOR = row_major.NAME


def layout_for(stacks: Iterable[WeightStack], arch: str | None) -> str:
    """One for all of a layer's stacks, since one schedule runs them."""
    specs = [_spec_of(stack, ROW_MAJOR, None) for stack in stacks]
    return next(
        name
        for name, layout in LAYOUTS.items()
        if all(layout.accepts(each, features_of(arch)) for each in specs)
    )


def pack(
    stack: WeightStack, layout: str, bias: torch.Tensor | None = None, device: torch.device | None = None
) -> tuple[StackSpec, PackedStack]:
    """Copy `stack` to `device`, a few experts at a time."""
    spec, device = _spec_of(stack, layout, bias), torch.device(device or stack.codes.device)
    folds = []

    def parts_of(experts: slice) -> dict[str, torch.Tensor]:
        plain = _plain(spec, stack, experts, device)
        folds.append(LAYOUTS[layout].folds_to_fp8(spec, plain))
        packed = LAYOUTS[layout].pack(spec, plain)._asdict()
        return {name: part for name, part in packed.items() if part is not None}

    # On a CPU, malloc keeps several chunks' worth of freed temporaries. On a GPU, small ones waste launches.
    copies = 8 if device.type == "cpu" else 1
    whole = gather_chunks(parts_of, (spec.experts, copies * spec.rows, spec.columns), device)
    bias = None if bias is None else bias.detach().to(device, copy=True).contiguous()
    packed = PackedStack._make(map(whole.get, PackedStack._fields))._replace(bias=bias)
    return dataclasses.replace(spec, folds_to_fp8=all(folds)), packed


def unpack(spec: StackSpec, packed: PackedStack, experts: slice = slice(None)) -> WeightStack:
    if spec.is_borrowed:
        plain = strided.unpack(spec, packed, experts)
    else:
        some = PackedStack._make(tensor if tensor is None else tensor[experts] for tensor in packed)
        plain = LAYOUTS[spec.layout].unpack(spec, some)
    codes = plain.codes.view(ELEMENT_DTYPES[spec.element][0])
    scale, whole_scale = plain.group_scale, None
    if plain.row_scale is not None:
        whole_scale = plain.row_scale[:, :: spec.outputs].contiguous()
        if scale is None:
            scale = whole_scale if spec.format.scaling == "matrix" else plain.row_scale[..., None]
    if spec.group and scale is not None:
        scale = scale.view(getattr(torch, spec.scale_dtype))
    global_scale = whole_scale if spec.format.has_global_scale else None
    block = spec.group if spec.format.has_blocks else 0
    zero_point = None if plain.zero_point is None else plain.zero_point.view(codes.dtype)
    return WeightStack(spec.format, codes, scale, zero_point, global_scale, block, spec.gated)


def _spec_of(stack: WeightStack, layout: str, bias: torch.Tensor | None) -> StackSpec:
    experts, row_count, columns = stack.codes.shape
    columns *= stack.format.values_per_code
    group = stack.block
    if stack.scale is not None and stack.format.scaling == "group":
        group = columns // stack.scale.shape[2]
    scale_dtype = ""
    if group and stack.scale is not None:
        is_widened = stack.format.has_blocks and stack.scale.is_floating_point()
        scale_dtype = dtype_name(torch.float32 if is_widened else stack.scale.dtype)
    return StackSpec(
        stack.format,
        stack.element,
        experts,
        row_count,
        columns,
        stack.gated,
        layout,
        group,
        group_rows=stack.block or 1,
        scale_dtype=scale_dtype,
        zero_points=stack.zero_point is not None,
        bias_dtype="" if bias is None else dtype_name(bias.dtype),
    )


def _plain(spec: StackSpec, stack: WeightStack, experts: slice, device: torch.device) -> PackedStack:
    """Some experts in their given order, with each scale sorted into its role and 8-bit values as bytes."""

    def take(tensor: torch.Tensor) -> torch.Tensor:
        part = tensor.detach()[experts]
        return (part.view(torch.uint8) if part.element_size() == 1 else part).to(device).contiguous()

    row_scale = group_scale = None
    if spec.group and stack.scale is not None:
        group_scale = take(stack.scale)
        group_scale = group_scale.float() if spec.scale_dtype == "float32" else group_scale
    if (given := stack.global_scale if spec.group else stack.scale) is not None:
        row_scale = take(given).float().flatten(1)
        row_scale = row_scale.repeat_interleave(spec.rows // row_scale.shape[1], 1)
    zero_point = None if stack.zero_point is None else take(stack.zero_point)
    return PackedStack(take(stack.codes), row_scale, group_scale, zero_point, None)
