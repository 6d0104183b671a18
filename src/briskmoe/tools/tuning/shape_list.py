"""Lists of shapes: this library's, AITER's, and the tuned tables of either."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from briskmoe.activation import Activation
from briskmoe.plans.csv_file import Record, UnservedRow
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.plans.shape_cells import blaming_cells, read_shape
from briskmoe.plans.table_file import open_csv, warn_of_misspelt_columns
from briskmoe.specs import BUCKETS, bucket_of

Value = TypeVar("Value")
MAX_SHAPES = 1000
MAX_TOKENS = 1 << 24

ELEMENTS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float8_e4m3fn": "e4m3fn",
    "float8_e4m3fnuz": "e4m3fn",  # AITER names the encoding of the card that the list was written for
    "float4_e2m1fn_x2": "e2m1",
    "int4": "int4",
    "uint32": "int4",
    "int8": "int8",
    "float8_e5m2": "e5m2",
}
PRECISIONS = {"bf16": "a16", "fp16": "a16", "e2m1": "a4", "int4": "a4"}
ACTIVATIONS = {name: name for name in ("silu", "gelu", "swiglu", "situv2")}
FORMATS = {  # AITER's quantization type, then the weights' element
    "no": dict.fromkeys(("bf16", "fp16"), "unquantized"),
    "per_tensor": {"e4m3fn": "fp8_tensor"},
    "per_token": {"e4m3fn": "fp8_channel", "int4": "int4_channel", "int8": "int8_channel"},
    "per_1x32": {"e4m3fn": "mxfp8", "e2m1": "mxfp4", "int4": "int4_group"},
    "per_1x128": {"e4m3fn": "fp8_block"},
    "per_128x128": {"e4m3fn": "fp8_block"},
}
MOE_COLUMNS = {"hidden": "model_dim", "intermediate": "inter_dim", "experts": "expert", "top_k": "topk"}
DENSE_COLUMNS = {"hidden": "K", "intermediate": "N"}


@dataclass
class ShapeList:
    buckets: dict[Shape, set[int]] = field(default_factory=dict)  # the token buckets asked for
    unserved: list[str] = field(default_factory=list)  # well-formed rows that this release cannot serve

    def add(self, shape: Shape, buckets: Iterable[int] = BUCKETS) -> None:
        self.buckets.setdefault(shape, set()).update(buckets)


def read_shape_list(path: Path) -> ShapeList:
    """Raises ValueError with the line and column of a bad cell. A row without tokens means every bucket."""
    shapes, file = ShapeList(), open_csv(path)
    warn_of_misspelt_columns(file)
    for record in file.records():
        read = read_shape if record.has("hidden") else _read_moe if record.has("model_dim") else _read_dense
        try:
            _refuse_wildcards(record)
            shapes.add(read(record), _buckets(record))
        except UnservedRow as error:
            shapes.unserved.append(str(error))
        if len(shapes.buckets) > MAX_SHAPES:
            raise ValueError(f"{path}: the file has too many different shapes; expected at most {MAX_SHAPES}")
    if not shapes.buckets and not shapes.unserved:
        raise ValueError(f"{path}: got a header alone, expected a row for each shape")
    return shapes


def _refuse_wildcards(record: Record) -> None:
    """AITER's tables have -1 for a size that may be any. Such a row names no one shape."""
    for column in (*MOE_COLUMNS.values(), *DENSE_COLUMNS.values(), "token", "M"):
        if not record.has("hidden") and re.fullmatch(r"[-−][0-9]+(\.0+)?|\*|any", record.word(column)):
            raise record.unserved(column, "one size, not a wildcard")


def _buckets(record: Record) -> tuple[int, ...]:
    for column in ("tokens", "token", "M"):
        if record.text(column):
            if not 1 <= record.integer(column) <= MAX_TOKENS:
                raise record.unserved(column, f"1 to {MAX_TOKENS}")
            return (bucket_of(record.integer(column)),)
    return BUCKETS


def _look_up(record: Record, column: str, values: Mapping[str, Value], default: str = "") -> Value:
    """AITER prefixes its cells with a module or an enum: torch.bfloat16, QuantType.per_Token."""
    name = record.word(column).rpartition(".")[2] or default
    if name not in values:
        raise record.unserved(column, f"one of {', '.join(values)}")
    return values[name]


def _format(record: Record, formats: Mapping[str, str], element: str) -> str:
    if element not in formats:
        cells = " with ".join(filter(None, (record.text("q_dtype_w"), record.text("q_type"))))
        raise UnservedRow(f"{record.place}: no format holds {cells}")
    return formats[element]


def _read_moe(record: Record) -> Shape:
    element = _look_up(record, "q_dtype_w", ELEMENTS)
    formats = _look_up(record, "q_type", FORMATS)
    with blaming_cells(record, MOE_COLUMNS):
        return Shape(
            format=_format(record, formats, element),
            hidden=record.integer("model_dim"),
            intermediate=record.integer("inter_dim"),
            experts=record.integer("expert"),
            top_k=record.integer("topk"),
            precision=PRECISIONS.get(_look_up(record, "q_dtype_a", ELEMENTS), "a8"),
            gated=record.flag("use_g1u1", default=True),
            activation=Activation(_look_up(record, "act_type", ACTIVATIONS, "silu")),
            element=element,
            weight_on_input=record.flag("doweight_stage1", default=False),
            dtype=record.word("dtype").rpartition(".")[2] or "bfloat16",
        )


def _read_dense(record: Record) -> Shape:
    element = _look_up(record, "q_dtype_w", ELEMENTS, "float8_e4m3fn")
    # Of AITER's tables, only those for block scales have no column for the weights' type.
    formats = {"e4m3fn": "fp8_channel" if record.has("q_dtype_w") else "fp8_block"}
    format = record.word("format") or _format(record, formats, element)
    with blaming_cells(record, DENSE_COLUMNS):
        return Shape(format, record.integer("K"), record.integer("N"), kind=DENSE)
