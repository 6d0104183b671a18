"""Between a layer's parameters, as an engine loads them, and the arguments of `Experts.from_quantized`."""

from dataclasses import dataclass
from typing import Any

import torch

from briskmoe.formats.elements import pack_nibbles, unpack_nibbles
from briskmoe.formats.words import pack_words, unpack_words
from briskmoe.integrations.engines.scheme import Scheme, as_rows

SIDES = {"w1": "w13", "w2": "w2"}  # our name, and the engines'
_STATIC_SCALES = {"input_scale": "w13_input_scale", "intermediate_scale": "w2_input_scale"}


@dataclass(frozen=True)
class Layout:
    """Of one parameter, before packing."""

    shape: torch.Size
    dtype: torch.dtype
    transposed: bool


def parameter_names(scheme: Scheme, has_bias: bool) -> dict[str, str]:
    """For each argument that is packed, the parameter that it comes from."""
    parts = {"": scheme.codes, "_scale": scheme.scale, "_zero_point": scheme.zero_point}
    parts["_bias"] = scheme.bias if has_bias else None
    return {
        f"{ours}{part}": f"{theirs}_{name}"
        for ours, theirs in SIDES.items()
        for part, name in parts.items()
        if name
    }


def read_arguments(layer: Any, scheme: Scheme, names: dict[str, str], are_dummy: bool) -> dict[str, Any]:
    arguments = {argument: _read(argument, getattr(layer, name), scheme) for argument, name in names.items()}
    if are_dummy and scheme.block_size:  # a negative scale would rule out the FP8 GEMMs for real weights too
        for side in SIDES:
            arguments[f"{side}_scale"].abs_().clamp_min_(2.0**-24)
    if scheme.global_scale:
        for ours, theirs in SIDES.items():
            scale = getattr(layer, f"{theirs}_{scheme.global_scale}").data
            arguments[f"{ours}_global_scale"] = 1 / scale if scheme.global_scale_divides else scale
    if scheme.static_scales:  # as in the engines, the largest serves all experts; dummy ones can be negative
        arguments |= {
            ours: getattr(layer, theirs).data.abs().max() for ours, theirs in _STATIC_SCALES.items()
        }
    return arguments | {
        "format": scheme.format,
        "block_size": scheme.block_size,
        "precision": scheme.precision,
    }


def _read(argument: str, parameter: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    tensor = as_rows(parameter)
    if argument.endswith("zero_point"):  # their words run along the outputs
        if scheme.format == "int8_group":
            return _flip(_as_bytes(tensor.mT), scheme).view(torch.int8).mT
        return unpack_words(tensor, 1, scheme.awq_words)
    if argument not in SIDES or tensor.is_floating_point():
        return tensor
    if scheme.awq_words:  # an expert at a time, because the steps take several times the weights' memory
        return torch.stack([pack_nibbles(unpack_words(words, 0, awq=True)) for words in tensor])
    codes = _flip(_as_bytes(tensor), scheme)
    return codes.view(torch.int8) if scheme.format.startswith("int8") else codes


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _flip(codes: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    return codes ^ scheme.flipped_bits if scheme.flipped_bits else codes


def as_loaded(
    argument: str, plain: torch.Tensor, layout: Layout, scheme: Scheme, interleaved: bool
) -> torch.Tensor:
    """What the parameter held, from the tensor of that argument with its gate rows first."""
    if interleaved and argument.startswith("w1"):
        plain = plain.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    if argument.endswith("zero_point") and scheme.format == "int8_group":
        plain = _flip(_as_bytes(plain.mT), scheme).view(layout.dtype).mT
    elif argument.endswith("zero_point"):
        plain = pack_words(plain, 1, scheme.awq_words, layout.dtype)
    elif argument in SIDES and scheme.awq_words:
        plain = torch.stack([pack_words(unpack_nibbles(codes), 0, True, layout.dtype) for codes in plain])
    elif plain.element_size() == 1:
        plain = (_flip(_as_bytes(plain), scheme) if argument in SIDES else plain).view(layout.dtype)
    return (plain.mT if layout.transposed else plain).to(layout.dtype).reshape(layout.shape).contiguous()
