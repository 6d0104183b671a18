"""Tuned tables on disk."""

import difflib
import math
import re
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from briskmoe.plans.csv_file import MAX_ROWS, CsvFile, Record, UnservedRow, normal_name
from briskmoe.plans.csv_writing import format_csv
from briskmoe.plans.files import MAX_FILE_BYTES, read_bytes, write_atomically
from briskmoe.plans.migration import current_name
from briskmoe.plans.shape import Shape, ShapeKey
from briskmoe.plans.shape_cells import DETAIL_COLUMNS, KEY_COLUMNS, read_shape, shape_cells
from briskmoe.specs import BUCKETS

TABLE_VERSION = 1
_VERSION_EXPECTED = f"{TABLE_VERSION}, the table format that this release reads"
SIZE_COLUMNS = ({"hidden", "intermediate"}, {"modeldim", "interdim"}, {"n", "k"})
_TABLE_COLUMNS = ("version", "arch", "card", "tokens", "token", "plan", "us", "rules_us")
KNOWN_COLUMNS = {normal_name(name): name for name in (*KEY_COLUMNS, *DETAIL_COLUMNS, *_TABLE_COLUMNS)}


class NotATableError(ValueError):
    """The file lists shapes, or another library's kernels, but holds no plans."""


@dataclass(frozen=True)
class Row:
    """The plan that was fastest for one shape and token bucket on one card."""

    arch: str
    card: str  # empty: any card of the architecture
    shape: Shape
    bucket: int
    plan: str
    us: float | None = None
    rules_us: float | None = None  # the time of the rules' first choice, in the same run
    place: str = field(default="", compare=False)

    @property
    def key(self) -> tuple[str, str, ShapeKey, int]:
        return self.arch, card_key(self.card), self.shape.key, self.bucket


def card_key(card: str) -> str:
    return " ".join(card.casefold().split())


def open_csv(path: Path, data: bytes | None = None) -> CsvFile:
    """A tuned table or a shape list, this library's or AITER's."""
    expected = "the columns hidden and intermediate, or model_dim and inter_dim, or N and K"
    data = read_bytes(path) if data is None else data
    return CsvFile(path, data, lambda names: any(sizes <= names for sizes in SIZE_COLUMNS), expected)


def warn_of_misspelt_columns(file: CsvFile) -> None:
    """Other columns are the user's own notes. A misspelt one would silently give way to its default."""
    absent = KNOWN_COLUMNS.keys() - file.header.keys() if "hidden" in file.header else ()
    for name, (_, written) in file.header.items():
        if name not in KNOWN_COLUMNS and (near := difflib.get_close_matches(name, absent, 1, 0.8)):
            message = f"ignoring the column {written!r}; did you mean {KNOWN_COLUMNS[near[0]]!r}?"
            warnings.warn(f"{file.path}: {message}", stacklevel=1)


class Table:
    """A tuned table as it was read. A malformed cell raises ValueError with its line and column."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        self.file = open_csv(path, data)
        warn_of_misspelt_columns(self.file)
        if "plan" not in self.file.header:
            raise NotATableError(
                f"{path}: got a list of shapes, expected a tuned table with a column 'plan'; "
                "`briskmoe tune --shapes` makes one from it"
            )
        self.records = self.file.records()
        if self.records and all(record.integer("version", 0) != TABLE_VERSION for record in self.records):
            raise self.records[0].error("version", _VERSION_EXPECTED)
        self.rows_by_line: dict[int, Row] = {}
        self.unserved: list[str] = []  # the place of each other row, and why
        for record in self.records:
            try:
                self.rows_by_line[record.line] = _read_row(record)
            except UnservedRow as error:
                self.unserved.append(str(error))

    @property
    def rows(self) -> list[Row]:
        return list(self.rows_by_line.values())

    def warn_of_unserved(self) -> None:
        if self.unserved:
            more = f" and {len(self.unserved) - 1} more, which `briskmoe info --check` lists"
            warnings.warn(f"skipping {self.unserved[0]}{more if self.unserved[1:] else ''}", stacklevel=1)


def read_table(path: Path) -> list[Row]:
    table = Table(path)
    table.warn_of_unserved()
    return table.rows


def _read_row(record: Record) -> Row:
    if record.integer("version", 0) != TABLE_VERSION:
        raise record.unserved("version", _VERSION_EXPECTED)
    if not re.fullmatch(r"sm_\d+|gfx[0-9a-f]+", record.word("arch")):
        raise record.unserved("arch", "an architecture such as sm_90 or gfx942")
    if record.integer("tokens") not in BUCKETS:
        raise record.unserved("tokens", f"a power of two from 1 to {BUCKETS[-1]}")
    if not record.text("plan"):
        raise record.error("plan", "the name of a plan")
    shape = read_shape(record)
    return Row(
        arch=record.word("arch"),
        card=record.text("card"),
        shape=shape,
        bucket=record.integer("tokens"),
        plan=current_name(record.word("plan"), shape, record.word("arch")),
        us=record.number("us"),
        rules_us=record.number("rules_us"),
        place=record.place,
    )


def row_cells(row: Row) -> dict[str, str]:
    return {
        "version": str(TABLE_VERSION),
        "arch": row.arch,
        "card": row.card,
        **shape_cells(row.shape),
        "tokens": str(row.bucket),
        "plan": row.plan,
        "us": _time_cell(row.us),
        "rules_us": _time_cell(row.rules_us),
    }


def _time_cell(us: float | None) -> str:
    return "" if not us else f"{us:.2f}" if round(us, 2) == us else str(us)


def format_table(rows: Iterable[Row]) -> str:
    cells = [row_cells(row) for row in sorted(rows, key=lambda row: row.key)]
    details = [column for column in DETAIL_COLUMNS if any(row[column] for row in cells)]
    columns = ["version", "arch", "card", *KEY_COLUMNS, *details, "tokens", "plan", "us", "rules_us"]
    return format_csv(columns, cells)


def readable(path: Path, data: bytes, rows: int) -> bytes:
    """`data`, if it would read back from `path` as a table of that many rows."""
    if rows > MAX_ROWS or len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path}: it would get {rows} rows in {len(data)} bytes, so nothing was written; expected "
            f"at most {MAX_ROWS} rows and {MAX_FILE_BYTES >> 20} MiB (a folder of tables can hold more)"
        )
    try:
        if (found := len(Table(path, data).rows_by_line)) != rows:
            raise ValueError(f"{path}: got {found} rows, expected {rows}")
    except ValueError as error:
        raise ValueError(f"nothing was written, because it would not read back: {error}") from None
    return data


def write_table(path: Path, rows: Collection[Row]) -> None:
    write_atomically({path: readable(path, format_table(rows).encode(), len(rows))})


def fastest_rows(rows: Iterable[Row]) -> list[Row]:
    """One row for each key. Of equally fast ones, the first is kept."""
    kept: dict[object, Row] = {}
    for row in sorted(rows, key=lambda row: row.us or math.inf):
        kept.setdefault(row.key, row)
    return list(kept.values())
