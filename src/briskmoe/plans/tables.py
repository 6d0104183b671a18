"""The tuned rows that this process knows, merged in memory. Nothing here writes a file."""

import functools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from briskmoe.plans.csv_file import NoHeaderError
from briskmoe.plans.shape import ShapeKey
from briskmoe.plans.table_file import NotATableError, Row, Table, card_key, fastest_rows
from briskmoe.specs import Target

ENVIRONMENT_VARIABLE = "BRISKMOE_TABLES"
SHIPPED_FOLDER = Path(__file__).parent / "shipped"
USER, PREBUILT, SHIPPED = "user", "prebuilt", "shipped"

Index = dict[tuple[str, ShapeKey, int], list[Row]]

on_change: list[Callable[[], None]] = []  # whoever caches a plan registers here to forget it


def load_tables(*paths: str | os.PathLike[str]) -> int:
    """Use the tuned tables in these files or folders from now on, and return the number of rows.

    They win over shipped tables and over those loaded earlier. A bad file raises ValueError with its
    line and column, and then nothing is loaded. A row that this release cannot serve is skipped with a
    warning. Graphs that are already captured keep their plans.
    """
    for path in paths:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"paths: got {type(path).__name__}, expected a str or a path for each table")
    tables = [read_tables(Path(path)) for path in paths]
    for rows in tables:
        add_rows(USER, rows)
    return sum(map(len, tables))


def tables_in(path: Path, skipped: tuple[type[Exception], ...] = (NoHeaderError,)) -> list[Table]:
    """A table, or a folder's tables. Of its other files, those that raise `skipped` cost only a warning."""
    if not path.is_dir():
        return [Table(path)]
    found = []
    for file in sorted(path.iterdir()):
        is_special = file.exists() and not file.is_file()
        if file.suffix.casefold() != ".csv" or file.name.startswith((".", "~$")) or is_special:
            continue
        try:
            found.append(Table(file))
        except NotATableError:  # shape lists lie beside their tables
            continue
        except skipped as error:
            warnings.warn(f"ignoring a file: {error}", stacklevel=1)
    return found


def read_tables(path: Path, skipped: tuple[type[Exception], ...] = (NoHeaderError,)) -> list[Row]:
    """The rows of `tables_in`, with one warning for each table that has rows which cannot be served."""
    found = tables_in(path, skipped)
    for table in found:
        table.warn_of_unserved()
    return [row for table in found for row in table.rows]


def add_rows(source: str, rows: Iterable[Row]) -> None:
    _insert(_indexes()[source], rows)
    _notify()


def reset() -> None:
    """Forget what was loaded; the environment and the shipped tables are read again when needed."""
    _indexes.cache_clear()
    _notify()


def rows_for(key: ShapeKey, bucket: int, target: Target) -> list[tuple[str, Row]]:
    """The rows that may serve, best first: this card's own, then those of its architecture."""
    found = [
        (source, row)
        for source, index in _indexes().items()
        for row in index.get((target.arch, key, bucket), ())
    ]
    # Sorting is stable, so within each half the order of the sources holds.
    return sorted(
        found,
        key=lambda found: (
            is_borrowed(found[1], target),
            _precedence(*found),
            found[0] == SHIPPED and not _is_of_model(found[1], target),
        ),
    )


def is_borrowed(row: Row, target: Target) -> bool:
    return card_key(row.card) not in ("", card_key(target.card))


def known_rows() -> list[tuple[str, Row]]:
    return [(source, row) for source, index in _indexes().items() for rows in index.values() for row in rows]


def _is_of_model(row: Row, target: Target) -> bool:
    """Whether the two names share a model, as NVIDIA H200 does with NVIDIA H200 NVL."""
    model = re.search(r"[a-z]+[0-9]+", card_key(row.card))
    return model is not None and model[0] in card_key(target.card)


def _precedence(source: str, row: Row) -> int:
    """A bundle's row for any card yields to its row for this card, but not to a shipped one."""
    return {USER: 0, PREBUILT: 1 if row.card else 2, SHIPPED: 3}[source]


@functools.cache
def _indexes() -> dict[str, Index]:
    indexes: dict[str, Index] = {source: defaultdict(list) for source in (USER, PREBUILT, SHIPPED)}
    if SHIPPED_FOLDER.is_dir():
        _insert(indexes[SHIPPED], read_tables(SHIPPED_FOLDER))
    faults = OSError, ValueError  # this runs inside a forward call, which must go on
    # As in PATH, the first entry wins.
    for entry in reversed(os.environ.get(ENVIRONMENT_VARIABLE, "").split(os.pathsep)):
        try:
            _insert(indexes[USER], read_tables(Path(entry).expanduser(), faults) if entry else ())
        except faults as error:
            warnings.warn(f"{ENVIRONMENT_VARIABLE}: ignoring {entry}: {error}", stacklevel=1)
    return indexes


def _insert(index: Index, rows: Iterable[Row]) -> None:
    for row in sorted(fastest_rows(rows), key=lambda row: row.card, reverse=True):
        rivals = index[row.arch, row.shape.key, row.bucket]
        rivals[:] = [row, *(rival for rival in rivals if rival.key != row.key)]


def _notify() -> None:
    for forget in on_change:
        forget()
