"""Packed weights seen as plain tensors again."""

import torch

from briskmoe import reference
from briskmoe.formats.dequantize import dequantize
from briskmoe.formats.names import A8_FORMATS
from briskmoe.formats.quantize import expert_chunks
from briskmoe.kernels import packing
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.specs import StackSpec


def plain_tensors(name: str, spec: StackSpec, packed: PackedStack) -> dict[str, torch.Tensor]:
    """Named as the arguments of `from_quantized` are: `name`, `name`_scale and so on."""
    stack = packing.unpack(spec, packed)
    tensors = {
        name: stack.codes,
        f"{name}_scale": stack.scale,
        f"{name}_zero_point": stack.zero_point,
        f"{name}_global_scale": stack.global_scale,
        f"{name}_bias": packed.bias,
    }
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


def dequantize_packed(spec: StackSpec, packed: PackedStack) -> torch.Tensor:
    values = packed.codes.new_empty(spec.experts, spec.rows, spec.columns, dtype=torch.float32)
    for chunk in expert_chunks(spec.experts, spec.rows * spec.columns):
        values[chunk] = dequantize(packing.unpack(spec, packed, chunk))
    return values


def served_precision(format: str, precision: str) -> str:
    """`precision`, raised to the lowest that products of `format` can take."""
    if format not in A8_FORMATS:
        return "a16"
    return "a8" if precision == "a4" and format != "mxfp4" else precision


def projection(
    spec: StackSpec, packed: PackedStack, precision: str, static_scale: torch.Tensor | None = None
) -> reference.Projection:
    fp8 = torch.float8_e4m3fnuz if spec.element == "e4m3fnuz" else torch.float8_e4m3fn
    return reference.Projection(
        lambda expert: dequantize(packing.unpack(spec, packed, slice(expert, expert + 1)))[0],
        packed.bias,
        reference.rounding_to(precision, fp8, static_scale),
    )
