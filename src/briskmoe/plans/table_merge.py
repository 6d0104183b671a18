"""Adds rows to a table that others may be adding to, and that its owner may have written in."""

import bisect
from collections.abc import Iterable
from pathlib import Path

from briskmoe.plans.csv_writing import CsvEdit
from briskmoe.plans.files import locked, remove_partials, write_atomically
from briskmoe.plans.table_file import (
    KNOWN_COLUMNS,
    Row,
    Table,
    fastest_rows,
    readable,
    row_cells,
    write_table,
)


def existing_table(path: Path) -> Table | None:
    """None for an absent or empty file. Raises for a file of another kind, so that it is never replaced."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: got a folder or a device; expected a file for the table")
    return Table(path) if path.exists() and path.stat().st_size else None


def merge_into(path: Path, rows: Iterable[Row], *, replace: bool = False) -> int:
    """Keeps the faster row of each key, or with `replace` the new one. Returns the table's number of keys."""
    new = fastest_rows(rows)
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with locked(path):
        remove_partials(path)
        table = existing_table(path)
        if table is None:
            write_table(path, new)
            return len(new)
        old = fastest_rows(table.rows)
        winners = {row.key: row for row in ([*old, *new] if replace else fastest_rows([*new, *old]))}
        data = _edited(table, old, sorted(winners.values(), key=lambda row: row.key))
        write_atomically({path: readable(path, data, len(winners))})
        return len(winners)


def _edited(table: Table, old: list[Row], winners: list[Row]) -> bytes:
    """`old` is the table's fastest row of each key. `winners` are sorted."""
    records = {record.place: record for record in table.records}
    held = {row.key: row for row in old}
    changed = {row.key: row_cells(row) for row in winners if row != held.get(row.key)}
    columns = dict.fromkeys(column for cells in changed.values() for column in cells if cells[column])
    edit = CsvEdit(table.file, table.records, columns)
    keys = sorted(held)
    for key, cells in changed.items():
        if key in held:
            edit.update(records[held[key].place], cells)
        else:  # below the next smaller key: a sorted table stays sorted, and a comment stays above its row
            smaller = bisect.bisect(keys, key)
            edit.insert(cells, after=records[held[keys[smaller - 1]].place] if smaller else None)
    ours = {position for name, (position, _) in table.file.header.items() if name in KNOWN_COLUMNS}
    for row in table.rows:
        if row is not held[row.key]:  # a slower duplicate, which may carry a note
            record = records[row.place]
            has_note = any(cell for position, cell in enumerate(record.cells) if position not in ours)
            (edit.comment_out if has_note else edit.delete)(record)
    return edit.result()
