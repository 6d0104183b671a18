"""The experts of one MoE layer, packed for the kernels."""

from __future__ import annotations

import os
from typing import Any, NoReturn, Unpack

import torch

from briskmoe.activation import Activation
from briskmoe.calls.model_checks import (
    DeviceLike,
    ModelOptions,
    check_device,
    check_model,
    check_option_names,
    check_precision,
    check_sizes,
)
from briskmoe.calls.unpacking import dequantize_packed, plain_tensors
from briskmoe.checks.arguments import FLOATS, check_have_values, check_tensor
from briskmoe.formats.check import check_codes, check_stack, separate_halves
from briskmoe.formats.quantize import Recipe, quantize
from briskmoe.formats.registry import FORMATS, format_named
from briskmoe.formats.stack import WeightStack
from briskmoe.kernels import packing
from briskmoe.kernels.operands import Layer
from briskmoe.packed import PackedModule
from briskmoe.specs import LayerSpec, target_of


class Experts(PackedModule):
    """The weights of one layer and everything else that belongs to the model.

    Make one with `from_float`, `from_quantized` or `from_checkpoint`; run it with `fused_moe`.
    """

    num_experts: int
    hidden_size: int
    intermediate_size: int
    gated: bool

    def __init__(self, layer: Layer, precision: str) -> None:
        if not isinstance(layer, Layer):
            raise TypeError("Experts are made with from_float, from_quantized or from_checkpoint")
        super().__init__(layer, precision)
        up = layer.spec.up
        self.num_experts, self.gated = up.experts, up.gated
        self.hidden_size, self.intermediate_size = up.columns, up.outputs

    @classmethod
    def from_float(
        cls,
        w1: torch.Tensor,
        w2: torch.Tensor,
        format: str = "unquantized",
        *,
        group_size: int | None = None,
        block_size: int | None = None,
        zero_points: bool = False,
        scale_rounding: str | None = None,
        fp8_dtype: torch.dtype | None = None,
        truncate: bool = False,
        **model: Unpack[ModelOptions],
    ) -> Experts:
        """Quantizes and packs `w1` ([E, 2I, H], or [E, I, H] without a gate) and `w2` ([E, H, I]).

        `group_size` (32) and `zero_points` are for the integer groups, `block_size` (128) for fp8_block,
        `scale_rounding` ("up" or "even") for the MX formats, `fp8_dtype` for the FP8 formats, and
        `truncate` (round toward zero, as AITER does) for int4_channel. `from_quantized` lists the rest.
        """
        check_option_names(model, cls.from_float)
        recipe = Recipe(
            format_named(format), group_size, block_size, zero_points, scale_rounding, fp8_dtype, truncate
        )
        check_tensor("w1", w1, FLOATS)
        check_tensor("w2", w2, [w1.dtype], w1.device)
        sizes = check_sizes(w1, w2, 1)
        recipe.check_columns("w2", sizes.intermediate)
        checked = check_model(model, recipe.format, sizes, w1.device)
        device, interleaved = checked["device"], checked["interleaved"]
        stacks = [
            quantize(w1, recipe, name="w1", gated=sizes.gated, interleaved=interleaved, device=device),
            quantize(w2, recipe, name="w2", device=device),
        ]
        return cls(_pack_layer(stacks, checked), checked["precision"])

    @classmethod
    def from_quantized(
        cls,
        w1: torch.Tensor,
        w2: torch.Tensor,
        w1_scale: torch.Tensor | None = None,
        w2_scale: torch.Tensor | None = None,
        format: str = "unquantized",
        *,
        block_size: int | None = None,
        w1_zero_point: torch.Tensor | None = None,
        w2_zero_point: torch.Tensor | None = None,
        w1_global_scale: torch.Tensor | None = None,
        w2_global_scale: torch.Tensor | None = None,
        **model: Unpack[ModelOptions],
    ) -> Experts:
        """Packs a copy of weights that are already in `format`, without changing a value.

        Model options:
            precision: the default for calls; a8 for FP8 weights and a16 for the rest unless given.
            activation: a name or an `Activation`; silu unless given.
            interleaved: gate and up alternate row by row in w1, its scales and its bias.
            w1_bias, w2_bias: [E, rows of w1] and [E, H].
            weight_on_input: the routing weight multiplies the first GEMM, before its bias.
            input_scale, intermediate_scale: static FP8 activation scales; both or neither.
            device: where the layer is packed; that of w1 unless given.
        """
        check_option_names(model, cls.from_quantized)
        arguments = {"w1": w1, "w1_scale": w1_scale, "w1_zero_point": w1_zero_point}
        arguments |= {"w2": w2, "w2_scale": w2_scale, "w2_zero_point": w2_zero_point}
        arguments |= {"w1_global_scale": w1_global_scale, "w2_global_scale": w2_global_scale}
        return cls._build({**arguments, "format": format, "block_size": block_size, **model})

    @classmethod
    def from_checkpoint(
        cls,
        source: str | os.PathLike[str],
        layer: int,
        *,
        revision: str | None = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        ep_rank: int = 0,
        ep_size: int = 1,
        precision: str | None = None,
        activation: str | Activation | None = None,
        device: DeviceLike | None = None,
    ) -> Experts:
        """Reads one layer, or one rank's shard of it, from a folder, or from a Hub id at `revision`.

        `precision` and `activation` replace the checkpoint's own.
        """
        from briskmoe.checkpoints.checkpoint import Checkpoint
        from briskmoe.checkpoints.layer import read_layer
        from briskmoe.checkpoints.sources import open_source

        check_precision(precision, FORMATS["unquantized"])
        device = check_device(device, torch.device("cpu"))
        if not isinstance(activation, Activation | None):
            activation = Activation(activation)
        checkpoint = Checkpoint(open_source(source, revision), activation=activation)
        arguments = read_layer(checkpoint, layer, (tp_rank, tp_size), (ep_rank, ep_size))
        arguments.update(device=device, precision=precision or arguments.get("precision"))
        return cls._build(arguments)

    @property
    def activation(self) -> Activation:
        return self._layer.spec.activation

    def dequantize(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Float32 w1 and w2, with the gate rows first: exactly the values that were given."""
        layer = self._layer
        return dequantize_packed(layer.spec.up, layer.up), dequantize_packed(layer.spec.down, layer.down)

    def forward(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError(
            "Experts only hold weights; call briskmoe.fused_moe(x, experts, weights, ids)"
        )

    def extra_repr(self) -> str:
        names = "num_experts", "hidden_size", "intermediate_size", "gated", "format", "precision", "device"
        shown = [f"{name}={getattr(self, name)}" for name in names]
        return ", ".join([*shown, f"activation={self.activation.name}"])

    def _plain(self, device: torch.device) -> dict[str, torch.Tensor]:
        layer = self._layer
        plain = plain_tensors("w1", layer.spec.up, layer.up, device)
        plain |= plain_tensors("w2", layer.spec.down, layer.down, device)
        static = {"input_scale": layer.input_scale, "intermediate_scale": layer.intermediate_scale}
        return plain | {
            name: scale.to(device, copy=True) for name, scale in static.items() if scale is not None
        }

    def _options(self) -> dict[str, Any]:
        spec = self._layer.spec
        return super()._options() | {"activation": spec.activation, "weight_on_input": spec.weight_on_input}

    @classmethod
    def _build(cls, arguments: dict[str, Any]) -> Experts:
        stacks, model = _take_stacks(arguments)
        return cls(_pack_layer(stacks, model), model["precision"])


def _take_stacks(arguments: dict[str, Any]) -> tuple[list[WeightStack], dict[str, Any]]:
    """Checks the arguments of `from_quantized`, and moves the weights out of them."""
    format, block_size = format_named(arguments.pop("format")), arguments.pop("block_size", None)
    w1, w2 = (check_codes(name, arguments.pop(name), format) for name in ("w1", "w2"))
    check_tensor("w2", w2, [w1.dtype], w1.device)
    check_have_values(arguments, w1.device)
    sizes = check_sizes(w1, w2, format.values_per_code)
    up, down = (
        check_stack(
            name,
            format,
            codes,
            arguments.pop(f"{name}_scale", None),
            zero_point=arguments.pop(f"{name}_zero_point", None),
            global_scale=arguments.pop(f"{name}_global_scale", None),
            block_size=block_size,
            gated=gated,
        )
        for name, codes, gated in (("w1", w1, sizes.gated), ("w2", w2, False))
    )
    model = check_model(ModelOptions(**arguments), format, sizes, w1.device)  # type: ignore[typeddict-item]
    return [separate_halves(up) if model["interleaved"] else up, down], model


def _pack_layer(stacks: list[WeightStack], model: dict[str, Any]) -> Layer:
    """Empties `stacks`, so that plain w1 can be freed before w2 is packed."""
    device = model["device"]
    layout = packing.layout_for(stacks, target_of(device).arch if device.type == "cuda" else None)
    specs, packed = zip(
        *(packing.pack(stacks.pop(0), layout, model[f"{w}_bias"], device) for w in ("w1", "w2"))
    )
    given = model["input_scale"], model["intermediate_scale"]
    static = [scale.to(device, copy=True) for scale in given if scale is not None]
    return Layer(
        LayerSpec(specs, model["activation"], model["weight_on_input"], bool(static)), packed, *static
    )


def check_experts(name: str, value: object) -> None:
    if not isinstance(value, Experts):
        raise TypeError(f"{name}: got {type(value).__name__}; expected briskmoe.Experts")
