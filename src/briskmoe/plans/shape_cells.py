"""A `Shape` as the cells of a CSV row."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from briskmoe.activation import Activation
from briskmoe.plans.shape import DENSE, MOE, Shape, ShapeError, ShapeKey
from briskmoe.plans.sheet import Record

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "swiglu", "situv2")
ACTIVATION_NUMBERS = ("limit", "alpha", "beta", "linear_beta")
WORDS = ("format", "precision", "element", "scale_dtype", "bias_dtype", "dtype")
FLAGS = ("gated", "atomic", "zero_points", "weight_on_input", "static_scales")
KEY_COLUMNS = ShapeKey._fields
DETAIL_COLUMNS = (
    *(field.name for field in dataclasses.fields(Shape) if field.name not in KEY_COLUMNS),
    *ACTIVATION_NUMBERS,
)


def activation_named(name: str, **numbers: float | None) -> Activation:
    """The activation with the defaults that `Experts` gives it."""
    given: dict[str, Any] = {field: value for field, value in numbers.items() if value is not None}
    if name == "swiglu":
        given.setdefault("limit", 7.0)
    return Activation(name, **given)


def located(record: Record, build: Callable[[], Shape], columns: Mapping[str, str] | None = None) -> Shape:
    """`build()`, with a wrong field blamed on its cell. `columns` names those called otherwise."""
    try:
        return build()
    except ShapeError as error:
        column = (columns or {}).get(error.field, error.field)
        raise record.error(column, str(error).rpartition(", expected ")[2]) from None


def read_shape(record: Record) -> Shape:
    kind = record.word("kind") or MOE
    activation = record.word("activation") or "silu"
    if activation not in ACTIVATIONS:
        raise record.error("activation", f"one of {', '.join(ACTIVATIONS)}")
    numbers = {name: record.number(name) for name in ACTIVATION_NUMBERS}
    fields: dict[str, Any] = {
        **{name: record.word(name) for name in WORDS},
        **{name: record.flag(name, default=name == "gated") for name in FLAGS},
        **{name: record.integer(name) for name in ("hidden", "intermediate")},
        **{name: record.integer(name, 1 if kind == DENSE else None) for name in ("experts", "top_k")},
        "kind": kind,
        "group": record.integer("group", 0),
        "dtype": record.word("dtype") or "bfloat16",
        "activation": activation_named(activation, **numbers),
    }
    return located(record, lambda: Shape(**fields))


def shape_cells(shape: Shape) -> dict[str, str]:
    """The cells of `shape`. Details that have their usual value are empty."""
    usual = _values(Shape(**shape.key._asdict()))
    usual.update(_activation_values(activation_named(shape.activation.name)), activation="silu")
    return {
        column: _cell(value) if column in KEY_COLUMNS or value != usual[column] else ""
        for column, value in _values(shape).items()
    }


def _values(shape: Shape) -> dict[str, object]:
    return {**vars(shape), **_activation_values(shape.activation), "activation": shape.activation.name}


def _activation_values(activation: Activation) -> dict[str, object]:
    return {name: getattr(activation, name) for name in ACTIVATION_NUMBERS}


def _cell(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)
