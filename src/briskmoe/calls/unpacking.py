"""Packed weights seen as plain tensors again."""

from collections.abc import Callable
from typing import Any

import torch

from briskmoe.formats import reference
from briskmoe.formats.chunks import gather_chunks
from briskmoe.formats.dequantize import dequantize
from briskmoe.formats.groups import apply_scale
from briskmoe.kernels import packing
from briskmoe.kernels.layouts import strided
from briskmoe.kernels.operands import Batch, Layer, PackedStack
from briskmoe.specs import StackSpec


def plain_tensors(
    name: str, spec: StackSpec, packed: PackedStack, device: torch.device
) -> dict[str, torch.Tensor]:
    """Copies on `device`, named as the arguments of `from_quantized` are: `name`, `name`_scale and so on."""
    if device.type == "meta":
        packed = PackedStack._make(None if tensor is None else tensor.to(device) for tensor in packed)

    def parts_of(chunk: slice) -> dict[str, torch.Tensor]:
        stack = packing.unpack(spec, packed, chunk)
        parts = {
            name: stack.codes,
            f"{name}_scale": stack.scale,
            f"{name}_zero_point": stack.zero_point,
            f"{name}_global_scale": stack.global_scale,
            f"{name}_bias": None if packed.bias is None else packed.bias[chunk],
        }
        return {key: part for key, part in parts.items() if part is not None}

    return gather_chunks(parts_of, (spec.experts, spec.rows, spec.columns), device)


def dequantize_packed(spec: StackSpec, packed: PackedStack) -> torch.Tensor:
    def values_of(chunk: slice) -> dict[str, torch.Tensor]:
        return {"values": dequantize(packing.unpack(spec, packed, chunk))}

    return gather_chunks(values_of, (spec.experts, spec.rows, spec.columns), packed.codes.device)["values"]


def matrix_of(spec: StackSpec, packed: PackedStack, expert: int) -> torch.Tensor:
    return dequantize(packing.unpack(spec, packed, slice(expert, expert + 1)))[0]


def exact_gemm(spec: StackSpec, packed: PackedStack, _: torch.dtype) -> reference.Multiply:
    """In float32 on the dequantized weights, for any layout and device: what results are checked against."""
    return reference.multiply_by(lambda expert: matrix_of(spec, packed, expert))


def run_in_torch(
    layer: Layer,
    batch: Batch,
    precision: str = "a16",
    row_by_row: bool = False,
    gemm: Callable[[StackSpec, PackedStack, torch.dtype], reference.Multiply] = exact_gemm,
) -> torch.Tensor:
    """The layer's float32 result."""
    spec = layer.spec
    x = batch.x if batch.x_scale is None else apply_scale(batch.x.float(), batch.x_scale)

    def projection(stage: int, precision: str, static_scale: torch.Tensor | None) -> reference.Projection:
        stack, packed = spec.stacks[stage], layer.stacks[stage]
        rounding = reference.rounding_to(precision, stack.fp8, static_scale)
        bias = strided.by_row(stack, packed.bias, stack.where.bias)
        return reference.Projection(gemm(stack, packed, x.dtype), bias, rounding)

    up = projection(0, precision if batch.x_scale is None else "a16", layer.input_scale)
    if spec.is_dense:
        return reference.dense(x, up)
    ids = reference.local_ids(batch.ids, spec.up.experts, batch.expert_map, batch.row_count)
    down = projection(1, precision, layer.intermediate_scale)
    model: dict[str, Any] = {"gated": spec.up.gated, "weight_on_input": spec.weight_on_input}
    return reference.moe(
        x, batch.weights, ids, up, down, activation=spec.activation, row_by_row=row_by_row, **model
    )
