"""A `Shape` as the cells of a CSV row."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from briskmoe.activation import NAMES as ACTIVATIONS
from briskmoe.activation import Activation
from briskmoe.plans.csv_file import Record
from briskmoe.plans.shape import DENSE, MOE, Shape, ShapeError, ShapeKey
from briskmoe.specs import BATCHED

ACTIVATION_NUMBERS = ("limit", "alpha", "beta", "linear_beta")
WORDS = ("format", "precision", "element", "scale_dtype", "bias_dtype", "dtype")
FLAGS = ("gated", "atomic", "zero_points", "weight_on_input", "static_scales")
KEY_COLUMNS = tuple(name for name in ShapeKey._fields if name not in ("expert_ranks", "shared"))
DETAIL_COLUMNS = (
    *(field.name for field in dataclasses.fields(Shape) if field.name not in KEY_COLUMNS),
    *ACTIVATION_NUMBERS,
)


@contextlib.contextmanager
def blaming_cells(record: Record, columns: Mapping[str, str] = {}) -> Iterator[None]:
    """Blames a wrong field of a `Shape` on its cell. `columns` names those called otherwise."""
    try:
        yield
    except ShapeError as error:
        raise record.unserved(columns.get(error.field, error.field), error.expected) from None


def read_shape(record: Record) -> Shape:
    kind = record.word("kind") or MOE
    fields: dict[str, Any] = {
        **{name: record.word(name) for name in WORDS},
        **{name: record.flag(name, default=name == "gated") for name in FLAGS},
        **{name: record.integer(name) for name in ("hidden", "intermediate")},
        "experts": record.integer("experts", 1 if kind == DENSE else None),
        "top_k": record.integer("top_k", 1 if kind in (DENSE, BATCHED) else None),
        "kind": kind,
        "group": record.integer("group", 0),
        "expert_ranks": record.integer("expert_ranks", 1),
        "shared": record.integer("shared", 0),
        "dtype": record.word("dtype") or "bfloat16",
        "activation": _read_activation(record),
    }
    with blaming_cells(record):
        return Shape(**fields)


def _read_activation(record: Record) -> Activation:
    name = record.word("activation") or "silu"
    if name not in ACTIVATIONS:
        raise record.unserved("activation", f"one of {', '.join(ACTIVATIONS)}")
    activation = Activation(name)
    for column in ACTIVATION_NUMBERS:
        given: dict[str, Any] = {column: record.number(column)}
        try:
            activation = dataclasses.replace(activation, **given) if given[column] else activation
        except ValueError:
            raise record.unserved(column, f"an empty cell with {name}") from None
    return activation


def shape_cells(shape: Shape) -> dict[str, str]:
    """The cells of `shape`. Details that have their usual value are empty."""
    plainest = Shape(**shape.key._replace(expert_ranks=1, shared=0)._asdict())
    usual = vars(plainest) | _numbers(Activation(shape.activation.name)) | {"activation": "silu"}
    values = vars(shape) | _numbers(shape.activation) | {"activation": shape.activation.name}
    return {
        column: _cell(value) if column in KEY_COLUMNS or value != usual[column] else ""
        for column, value in values.items()
    }


def _numbers(activation: Activation) -> dict[str, object]:
    return {name: getattr(activation, name) for name in ACTIVATION_NUMBERS}


def _cell(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)
