"""A layer's format, from the parameters that the engine made for it and from the checkpoint's settings."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from briskmoe.checks.arguments import FLOATS, FP8, WIDTH_STEP
from briskmoe.formats.check import E8M0
from briskmoe.formats.groups import BLOCK_SIZES
from briskmoe.formats.registry import FORMATS
from briskmoe.integrations.engines.declining import NotServed

_SHARD_STEPS = {"unquantized": 1, "fp8_tensor": 1, "fp8_channel": 1, "nvfp4": 16}
_STATIC_FORMATS = ("fp8_tensor", "fp8_channel", "mxfp4")
_ZERO_POINTS = ("weight_zero_point", "qzeros")
# They do not change the weights: scales of activations, and what only the engines' own kernels read.
_SPARE = (
    *(f"input_{part}" for part in ("scale", "scale_2", "global_scale", "zero_point")),
    *("weight_shape", "g_idx_sort_indices"),
)
_COLUMN_ORDERS = ("g_idx", "weight_g_idx")
_MISSING = object()


@dataclass(frozen=True)
class Scheme:
    """The weights are in parameters called w13_NAME and w2_NAME."""

    format: str
    codes: str = "weight"
    scale: str | None = None
    zero_point: str | None = None
    global_scale: str | None = None
    block_size: int | None = None
    awq_words: bool = False  # INT4 packed along the outputs, in AWQ's order
    flipped_bits: int = 0  # in each byte of integer codes: our INT4 is offset, and our INT8 is signed
    bias: str | None = None
    static_scales: bool = False
    precision: str | None = None  # of the activations, where the checkpoint asks for less than our default

    @property
    def is_integer(self) -> bool:
        return FORMATS[self.format].is_integer

    @property
    def global_scale_divides(self) -> bool:
        return self.global_scale == "weight_global_scale"

    def as_served(self, precision: str | None, will_change: bool, is_balanced: bool) -> "Scheme":
        """Graphs outlive the weights, whose values decide if MX suits the FP8 GEMMs.

        Under load balancing, an expert can arrive that needs larger static scales than this rank's.
        """
        usual = "a16" if will_change and self.format.startswith("mx") else self.precision
        return replace(
            self, precision=precision or usual, static_scales=self.static_scales and not is_balanced
        )


class Settings:
    """One layer's part of the checkpoint's quantization config, as the engine's objects have parsed it.

    Only the engine knows which of a config's entries covers a layer, since it renames the modules.
    """

    def __init__(self, *methods: Any) -> None:
        parts = [getattr(each, part, None) for each in methods for part in ("weight_quant", "quant_config")]
        self._holders = [*methods, *parts]

    def get(self, *names: str, default: Any = None) -> Any:
        found = (getattr(each, name) for each in self._holders for name in names if hasattr(each, name))
        return next(found, default)


def scheme_of(layer: torch.nn.Module, hidden: int, settings: Settings) -> Scheme:
    """Raises NotServed unless every parameter of `layer` has a meaning that we know."""
    parameters = dict(layer.named_parameters(recurse=False))
    up = {name.removeprefix("w13_"): each for name, each in parameters.items() if name.startswith("w13_")}

    def first(*names: str) -> str | None:
        return next((name for name in names if name in up), None)

    if (codes := first("weight", "weight_packed", "qweight")) is None:
        raise NotServed(f"there are no kernels for their parameters ({', '.join(parameters)})")
    scale = first("weight_scale", "weight_scale_inv", "scales")
    named = Scheme("unquantized", codes, scale, bias=first("bias", "weight_bias"))
    if scale is None:
        scheme = named
    elif up[codes].dtype in FP8:
        scheme = _fp8(named, up[codes], up[scale], settings)
    else:
        scheme = _in_words(named, parameters, hidden, settings)
    known = [codes, scale, scheme.global_scale, scheme.bias, *_SPARE, *_COLUMN_ORDERS]
    known += _ZERO_POINTS if scheme.is_integer else ()
    if unknown := [name for name in parameters if name.removeprefix("w13_").removeprefix("w2_") not in known]:
        raise NotServed(f"they have a parameter {unknown[0]}")
    return replace(scheme, static_scales="input_scale" in up and scheme.format in _STATIC_FORMATS)


def check_sizes(scheme: Scheme, hidden: int, shard: int, interleaved: bool, step: int | None = None) -> None:
    """A tensor-parallel shard must end at a `step` of the format, and is padded from there."""
    if interleaved and scheme.block_size:
        raise NotServed("their gate and up rows alternate inside FP8 blocks")
    if hidden % WIDTH_STEP or shard % (step or _SHARD_STEPS.get(scheme.format, WIDTH_STEP)):
        raise NotServed(f"their sizes ({hidden}, {shard}) are not multiples of {WIDTH_STEP}")


def block_size_of(shape: list[int]) -> int:
    if shape[0] != shape[1] or shape[0] not in BLOCK_SIZES:
        raise NotServed(f"their FP8 blocks are {shape[0]}x{shape[1]}")
    return shape[0]


def is_transposed(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "is_transposed", False) and parameter.dim() == 3


def as_rows(parameter: torch.Tensor) -> torch.Tensor:
    """With each expert's outputs before its inputs."""
    return parameter.data.mT if is_transposed(parameter) else parameter.data


def _fp8(scheme: Scheme, codes: torch.Tensor, scale: torch.Tensor, settings: Settings) -> Scheme:
    if scale.dtype in E8M0 and scale.shape[1] == codes.shape[1]:
        return replace(scheme, format="mxfp8")
    if shape := settings.get("moe_block_shape", "weight_block_size"):  # the first is a shard's finer one
        return replace(scheme, format="fp8_block", block_size=block_size_of(shape))
    return replace(scheme, format="fp8_channel" if scale[0].numel() == codes.shape[1] else "fp8_tensor")


def _in_words(scheme: Scheme, parameters: dict[str, Any], hidden: int, settings: Settings) -> Scheme:
    """Integers and FP4, whose parameter has an integer dtype."""
    codes, scale = (as_rows(parameters[f"w13_{name}"]) for name in (scheme.codes, scheme.scale))
    awq_words = codes.dtype == torch.int32 and codes.shape[-1] == hidden
    bits = 4 if awq_words else 8 * codes.element_size() * codes.shape[-1] / hidden
    if bits not in (4, 8):
        raise NotServed(f"their weights are {bits:g}-bit integers or floats")
    if bits == 4 and scale.dtype == torch.float8_e4m3fn:
        divides = "w13_weight_global_scale" in parameters
        return replace(
            scheme, format="nvfp4", global_scale="weight_global_scale" if divides else "weight_scale_2"
        )
    takes_fp8 = getattr(settings.get("activation_key"), "dtype", None) in FP8
    precision = "a8" if takes_fp8 or settings.get("input_quant", "input_dtype") else None
    if bits == 4 and scale.dtype in E8M0:
        return replace(scheme, format="mxfp4", precision=precision)
    signed = codes.dtype == torch.int8  # W8A8 and W4AFP8
    is_integer = (signed and bits == 8) or settings.get("group_size", default=_MISSING) is not _MISSING
    if scale.dtype not in FLOATS or not is_integer:
        raise NotServed(f"there are no kernels for {codes.dtype} weights with {scale.dtype} scales")
    if bits == 8:
        return _integers(replace(scheme, flipped_bits=0 if signed else 0x80), 8, parameters, settings)
    if signed:
        scheme, precision = replace(scheme, flipped_bits=0x88), "a8"
    return _integers(replace(scheme, awq_words=awq_words, precision=precision), 4, parameters, settings)


def _integers(scheme: Scheme, bits: int, parameters: dict[str, Any], settings: Settings) -> Scheme:
    # Some methods make flat placeholders, for tensors of the checkpoint that they do not use.
    shapes = {name.removeprefix("w13_"): each.shape for name, each in parameters.items()}
    may_reorder = any(len(shapes.get(name, ())) == 2 for name in _COLUMN_ORDERS)
    if settings.get("desc_act", "actorder", default=may_reorder) in (True, "group", "dynamic"):
        raise NotServed("their groups follow the activations' order")
    zero_point = next((name for name in _ZERO_POINTS if len(shapes.get(name, ())) == 3), None)
    if scheme.awq_words and not settings.get("zero_point"):
        raise NotServed("they are AWQ without zero points")
    if zero_point and not scheme.awq_words and settings.get("is_sym", "is_symmetric"):
        zero_point = None
    if zero_point == "qzeros" and not scheme.awq_words and parameters["w13_qweight"].dtype == torch.int32:
        raise NotServed("they are GPTQ with zero points")
    scales = (as_rows(parameters[f"{side}_{scheme.scale}"]) for side in ("w13", "w2"))
    by_row = not zero_point and all(each.shape[2:].numel() == 1 for each in scales)
    format = f"int{bits}_{'channel' if by_row else 'group'}"
    return replace(scheme, format=format, zero_point=zero_point)
