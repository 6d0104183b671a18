"""How a matrix is stored, as a quantization config says it. What has no kernels is refused."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from briskmoe.checkpoints.integers import PLAIN, Packing
from briskmoe.checkpoints.settings import unsupported

FP4_BY_GROUP = {16: "nvfp4", 32: "mxfp4"}


@dataclass(frozen=True)
class Scheme:
    format: str = "unquantized"
    group: int = 0  # integers: columns to a scale, or 0 for a whole row; fp8_block: the side of a block
    precision: str | None = None  # of the activations that the checkpoint was made for
    zero_points: bool = False
    static_scales: bool = False
    scale_dtype: str = ""  # where the maker has one of its own
    scale_divides: bool = False
    packing: Packing | None = None  # of integers
    group_rows: int = 1  # rows of integers that share a scale; 0 for a whole matrix


@dataclass(frozen=True)
class Module:
    """A projection whose scheme is asked for."""

    routed: bool
    covered_by: Callable[[Iterable[str]], str | None]  # the entry of a list that covers it
    known_quantized: bool  # its tensors show that it is, whatever the lists say


def block_scheme(key: str, shape: Any, **details: Any) -> Scheme:
    if shape == [1, 32]:
        return Scheme("mxfp8", **details)
    if not (isinstance(shape, list) and len(shape) == 2 and shape[0] == shape[1]):
        raise unsupported(key, shape, "square blocks")
    if type(shape[0]) is not int or shape[0] <= 0 or shape[0] % 32:
        raise unsupported(key, shape, "a side that is a multiple of 32")
    return Scheme("fp8_block", shape[0], **details)


def integer_scheme(
    module: Module, bits: Any, group: Any, zero_points: bool = False, packing: Packing = PLAIN, **details: Any
) -> Scheme:
    """A `group` of None or -1 is a whole row. Other modules are only dequantized, so any size will do."""
    if type(bits) is not int or bits not in (4, 8) or (bits == 8 and packing.evens_first):
        raise unsupported("bits", bits, "4" if packing.evens_first else "4 or 8")
    by_row = group in (None, -1)
    if not by_row and (type(group) is not int or group <= 0 or (module.routed and group % 32)):
        raise unsupported("group_size", group, "a multiple of 32, or -1")
    format = f"int{bits}_{'channel' if by_row and not zero_points else 'group'}"
    return Scheme(format, 0 if by_row else group, zero_points=zero_points, packing=packing, **details)


def float8_format(strategy: str, group: object) -> str:
    if strategy == "group":
        return chosen("group_size", group, {32: "mxfp8"})
    return chosen("the weights' strategy", strategy, {"tensor": "fp8_tensor", "channel": "fp8_channel"})


def chosen(key: str, value: Any, choices: dict[Any, Any]) -> Any:
    if value not in choices:
        raise unsupported(key, value, f"one of {', '.join(map(str, choices))}")
    return choices[value]


def rotations(key: str) -> ValueError:
    return ValueError(f"config.json: {key} asks for rotations of the activations, which are not supported")
