"""The dense FP8 GEMM."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from briskmoe.calls import dispatch, ops
from briskmoe.calls.batch_checks import check_input, check_input_scale, check_output, check_plan_options
from briskmoe.calls.gradients import any_requires_grad, refuse_backward
from briskmoe.calls.model_checks import DeviceLike, check_bias, check_device, check_precision
from briskmoe.calls.unpacking import dequantize_packed, plain_tensors
from briskmoe.checks.arguments import (
    FLOATS,
    FP8,
    check_choice,
    check_have_values,
    check_shape,
    check_tensor,
    check_width,
    shape_error,
)
from briskmoe.formats.check import check_block_size, check_scale_values
from briskmoe.formats.quantize import Recipe, quantize
from briskmoe.formats.registry import FORMATS, LINEAR_FORMATS
from briskmoe.formats.stack import WeightStack
from briskmoe.kernels import packing
from briskmoe.kernels.operands import Layer, PackedStack
from briskmoe.packed import PackedModule
from briskmoe.specs import CallSpec, LayerSpec, StackSpec


class LinearWeight(PackedModule):
    """One FP8 matrix and its bias, packed for `linear`. Make one with `from_float` or `from_quantized`."""

    in_features: int
    out_features: int

    def __init__(self, spec: StackSpec, packed: PackedStack, precision: str) -> None:
        if not isinstance(spec, StackSpec):
            raise TypeError("a LinearWeight is made with from_float or from_quantized")
        super().__init__(Layer(LayerSpec((spec,)), (packed,)), precision)
        self.in_features, self.out_features = spec.columns, spec.rows

    @classmethod
    def from_float(
        cls,
        weight: torch.Tensor,
        format: str = "fp8_channel",
        *,
        block_size: int | None = None,
        fp8_dtype: torch.dtype | None = None,
        bias: torch.Tensor | None = None,
        precision: str | None = None,
        device: DeviceLike | None = None,
    ) -> LinearWeight:
        """Quantizes `weight` ([N, K]) to fp8_channel or fp8_block, and packs it."""
        check_choice("format", format, LINEAR_FORMATS)
        recipe = Recipe(FORMATS[format], block_size=block_size, fp8_dtype=fp8_dtype)
        device = _check_matrix(check_tensor("weight", weight, FLOATS), device)
        return cls._pack(
            quantize(weight[None], recipe, name="weight", device=device), bias, precision, device
        )

    @classmethod
    def from_quantized(
        cls,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        format: str = "fp8_channel",
        *,
        block_size: int | None = None,
        bias: torch.Tensor | None = None,
        precision: str | None = None,
        device: DeviceLike | None = None,
    ) -> LinearWeight:
        """Packs FP8 `weight` ([N, K]). Its scales are [N] or [N, 1], or [⌈N/b⌉, ⌈K/b⌉] for fp8_block."""
        check_choice("format", format, LINEAR_FORMATS)
        record = FORMATS[format]
        block = check_block_size(record, block_size)
        device = _check_matrix(check_tensor("weight", weight, FP8), device)
        scale = check_scale_values("weight_scale", weight_scale, record)
        shape = record.scale_shape(weight.shape[0], weight.shape[1], False, block)
        check_shape("weight_scale", scale, shape, shape if block else shape[:1], note=f"for {format}")
        stack = WeightStack(record, weight.detach()[None], scale.reshape(1, *shape), block=block)
        return cls._pack(stack, bias, precision, device)

    def dequantize(self) -> torch.Tensor:
        """Float32 [N, K]: exactly the values that were given."""
        return dequantize_packed(self._layer.spec.up, self._layer.up)[0]

    def forward(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("a LinearWeight only holds weights; call briskmoe.linear(x, weight)")

    def extra_repr(self) -> str:
        names = "in_features", "out_features", "format", "precision", "device"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    @classmethod
    def _pack(
        cls, stack: WeightStack, bias: torch.Tensor | None, precision: str | None, device: torch.device
    ) -> LinearWeight:
        precision = check_precision(precision, stack.format)
        bias = check_bias("bias", bias, (stack.codes.shape[1],))
        check_have_values({"weight_scale": stack.scale, "bias": bias}, stack.codes.device)
        spec, packed = packing.pack(stack, packing.ROW_MAJOR, None if bias is None else bias[None], device)
        return cls(spec, packed, precision)

    def _plain(self, device: torch.device) -> dict[str, torch.Tensor]:
        stacked = plain_tensors("weight", self._layer.spec.up, self._layer.up, device)
        return {name.replace("weight_bias", "bias"): tensor[0] for name, tensor in stacked.items()}

    @classmethod
    def _build(cls, arguments: dict[str, Any]) -> LinearWeight:
        return cls.from_quantized(**arguments)


def _check_matrix(weight: torch.Tensor, device: DeviceLike | None) -> torch.device:
    if weight.dim() != 2:
        raise shape_error("weight", weight, "[N, K]")
    check_width("weight", "N =", weight.shape[0])
    check_width("weight", "K =", weight.shape[1])
    return check_device(device, weight.device)


def linear(
    x: torch.Tensor,
    weight: LinearWeight,
    *,
    x_scale: torch.Tensor | None = None,
    precision: str | None = None,
    out: torch.Tensor | None = None,
    path: str | None = None,
) -> torch.Tensor:
    """x·Wᵀ + bias: [..., N] from `x` of [..., K]. The options mean what they do in `fused_moe`."""
    if not isinstance(weight, LinearWeight):
        raise TypeError(f"weight: got {type(weight).__name__}; expected briskmoe.LinearWeight")
    precision = check_plan_options(precision, weight.precision, path)
    check_input(x, weight.device)
    if x.dim() == 0 or x.shape[-1] != weight.in_features:
        raise shape_error("x", x, f"[..., {weight.in_features}]")
    check_input_scale(x, x_scale)
    out_dtype = check_output(x, out, weight.out_features)
    if not (ops.tracing(x) or any_requires_grad(x, x_scale, out)):
        options = CallSpec(out_dtype=out_dtype, precision=precision, path=path)
        return dispatch.dense(weight._layer, x, x_scale, out, options)
    tensors = ops.detached(x, x_scale)
    result = ops.linear(*tensors, weight._operands, weight._description, out_dtype, precision, path)
    result = refuse_backward(result, x, x_scale)
    return result if out is None else out.copy_(result)
