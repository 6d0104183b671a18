"""The checks that only AITER's conventions need. Errors name arguments as its callers write them."""

import enum
import math
from typing import TypeVar

import torch

from briskmoe.checks.arguments import either, shape_error

Member = TypeVar("Member", bound=enum.Enum)


def check_member(name: str, value: object, kind: type[Member]) -> Member:
    """Accepts a member, its value, or the member of AITER's own enum."""
    if isinstance(value, kind):
        return value
    try:
        return kind(getattr(value, "value", value))
    except ValueError:
        raise ValueError(f"{name}: got {value!r}; expected {either(list(kind))}") from None


def check_axes(name: str, tensor: torch.Tensor, *axes: str) -> torch.Size:
    if tensor.dim() != len(axes):
        raise shape_error(name, tensor, f"[{', '.join(axes)}]")
    return tensor.shape


def check_multiples(name: str, tensor: torch.Tensor, *multiples: int) -> None:
    """Requires the last axes to be positive multiples of `multiples`."""
    sizes = tensor.shape[-len(multiples) :]
    if len(sizes) < len(multiples) or any(not size or size % step for size, step in zip(sizes, multiples)):
        raise shape_error(name, tensor, f"it to end in multiples of {list(multiples)}")


def reshaped(name: str, tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """AITER reads scales as flat memory, so its callers merge axes or add axes of one at will."""
    if tensor.shape == shape:
        return tensor
    found, wanted = ([size for size in sizes if size != 1] for sizes in (tensor.shape, shape))
    if tensor.numel() != math.prod(shape) or (len(found) == len(wanted) and found != wanted):
        raise shape_error(name, tensor, str(list(shape)))
    return tensor.reshape(shape)


def check_mark(name: str, weight: object, shuffled: bool) -> None:
    """Refuses a weight whose `is_shuffled` says that it has the other layout."""
    if (mark := getattr(weight, "is_shuffled", shuffled)) != shuffled:
        expected = "weights from shuffle_weight" if shuffled else "plain weights"
        raise ValueError(f"{name}: got weights with is_shuffled = {mark}; expected {expected}")


def refuse(**requested: object) -> None:
    """Raises for the first of these options that the caller has set."""
    for name, wanted in requested.items():
        if wanted:
            raise NotImplementedError(f"{name}: briskmoe does not support it; leave it at its default")
