"""Plain weights into the layout that a GPU's kernels read, and back. No value changes."""

import dataclasses
from collections.abc import Iterable

import torch

from briskmoe.formats.chunks import expert_chunks
from briskmoe.formats.stack import WeightStack
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.packing import fragments, rows
from briskmoe.kernels.specs import ELEMENT_DTYPES, FRAGMENTS, ROWS, StackSpec, dtype_name

_LAYOUTS = {ROWS: rows, FRAGMENTS: fragments}
_ELEMENTS = {dtype: element for element, dtype in ELEMENT_DTYPES.items()}


def layout_for(stack: WeightStack, arch: str | None) -> str:
    return FRAGMENTS if arch == "sm_90" and fragments.can_hold(_spec_of(stack, ROWS, None)) else ROWS


def shared_layout(stacks: Iterable[WeightStack], arch: str | None) -> str:
    """Both products of a layer run on kernels of one kind."""
    return FRAGMENTS if all(layout_for(stack, arch) == FRAGMENTS for stack in stacks) else ROWS


def pack(
    stack: WeightStack, layout: str, bias: torch.Tensor | None = None, device: torch.device | None = None
) -> tuple[StackSpec, PackedStack]:
    """Copy `stack` to `device`, a few experts at a time."""
    spec, device = _spec_of(stack, layout, bias), torch.device(device or stack.codes.device)
    whole: list[torch.Tensor | None] = []
    folds = layout == FRAGMENTS
    # On a CPU, malloc keeps several chunks' worth of freed temporaries. On a GPU, small ones waste launches.
    copies = 8 if device.type == "cpu" else 1
    for experts in expert_chunks(spec.experts, copies * spec.rows * spec.columns, device):
        plain = _plain(spec, stack, experts, device)
        part = _LAYOUTS[layout].pack(spec, plain)
        folds = folds and fragments.folds_to_fp8(spec, plain)
        whole = whole or [None if t is None else t.new_empty(spec.experts, *t.shape[1:]) for t in part]
        for into, tensor in zip(whole, part, strict=True):
            if into is not None and tensor is not None:
                into[experts] = tensor
    if bias is not None:
        whole[-1] = bias.detach().to(device, copy=True).contiguous()
    return dataclasses.replace(spec, folds_to_fp8=folds), PackedStack(*whole)  # type: ignore[arg-type]


def unpack(spec: StackSpec, packed: PackedStack, experts: slice = slice(None)) -> WeightStack:
    some = PackedStack._make(tensor if tensor is None else tensor[experts] for tensor in packed)
    plain = _LAYOUTS[spec.layout].unpack(spec, some)
    codes = plain.codes.view(ELEMENT_DTYPES.get(spec.element, torch.uint8))
    scale, whole_scale = plain.group_scale, None
    if plain.row_scale is not None:
        whole_scale = plain.row_scale[:, :: spec.outputs].contiguous()
        if scale is None:
            scale = whole_scale if spec.format == "fp8_tensor" else plain.row_scale[..., None]
    if spec.format == "nvfp4" and scale is not None:
        scale = scale.view(torch.float8_e4m3fn)
    global_scale = whole_scale if spec.format == "nvfp4" else None
    block = spec.group if spec.format == "fp8_block" else 0
    return WeightStack(spec.format, codes, scale, plain.zero_point, global_scale, block, spec.gated)


def _spec_of(stack: WeightStack, layout: str, bias: torch.Tensor | None) -> StackSpec:
    experts, row_count, columns = stack.codes.shape
    element = _ELEMENTS.get(stack.codes.dtype) or ("int4" if stack.format.startswith("int4") else "e2m1")
    columns *= 2 if element in ("int4", "e2m1") else 1
    group = stack.block
    if stack.scale is not None and stack.format in ("mxfp8", "mxfp4", "nvfp4", "int4_group"):
        group = columns // stack.scale.shape[2]
    scale_dtype = ""
    if group and stack.scale is not None:
        is_widened = stack.format == "fp8_block" and stack.scale.is_floating_point()
        scale_dtype = dtype_name(torch.float32 if is_widened else stack.scale.dtype)
    return StackSpec(
        stack.format,
        element,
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
    """Some experts in their given order, with each scale sorted into its role and 8-bit floats as bytes."""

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
