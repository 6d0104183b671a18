"""Writes CSV files, and changes rows of one while the rest stays as its owner wrote it."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from briskmoe.plans.csv_file import CsvFile, Record, normal_name

FORMULA_STARTS = ("=", "+", "-", "@", "'")

Cells = Mapping[str, str]  # by column


def format_csv(columns: Sequence[str], rows: Iterable[Cells]) -> str:
    lines = [columns, *([_as_text(row[column]) for column in columns] for row in rows)]
    return "".join(_joined(cells, ",") + "\n" for cells in lines)


class CsvEdit:
    """Keeps the file's encoding, line ends, delimiter, comments and columns. New columns go last."""

    def __init__(self, file: CsvFile, records: Sequence[Record], columns: Iterable[str]) -> None:
        self._file = file
        self._lines = {number: line.rstrip("\r\n") for number, line in enumerate(file.lines, 1)}
        self._inserted: dict[int, list[str]] = defaultdict(list)
        added = [column for column in columns if normal_name(column) not in file.header]
        self._names = [*file.names, *added]
        if added:
            self._lines[file.header_end] += "".join(file.delimiter + column for column in added)
            for record in records:
                self._lines[record.last_line] += file.delimiter * (len(self._names) - len(record.cells))

    def insert(self, cells: Cells, after: Record | None) -> None:
        """Below that record, or below the header."""
        self._inserted[after.last_line if after else self._file.header_end].append(self._line(cells, []))

    def update(self, record: Record, cells: Cells) -> None:
        """The record's other cells stay."""
        _, _, old = next(self._file.rows_from(record.line))
        self.delete(record)
        self._inserted[record.line].insert(0, self._line(cells, old))

    def delete(self, record: Record) -> None:
        for number in range(record.line, record.last_line + 1):
            del self._lines[number]

    def comment_out(self, record: Record) -> None:
        for number in range(record.line, record.last_line + 1):
            self._lines[number] = "# " + self._lines[number]

    def result(self) -> bytes:
        ends = [line[len(line.rstrip("\r\n")) :] for line in self._file.lines]
        usual = ends[self._file.header_end - 1] or "\n"
        text = io.StringIO()
        for number, end in enumerate(ends, 1):
            if number in self._lines:
                text.write(self._lines[number] + (end or usual))
            text.writelines(line + usual for line in self._inserted[number])
        try:
            return text.getvalue().encode(self._file.encoding)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{self._file.path}: nothing was written, as its encoding, {self._file.encoding}, cannot "
                f"hold {error.object[error.start : error.end]!r}; expected a file saved as UTF-8"
            ) from None

    def _line(self, cells: Cells, old: list[str]) -> str:
        new = {normal_name(column): _as_text(cell) for column, cell in cells.items()}
        padded = zip(self._names, old + [""] * len(self._names))
        return _joined([new.get(normal_name(name), cell) for name, cell in padded], self._file.delimiter)


def _as_text(cell: str) -> str:
    """A cell that no spreadsheet takes for a formula. `Record.text` undoes the quoting."""
    cell = cell.replace("\r", " ").strip()
    return "'" + cell if cell.startswith(FORMULA_STARTS) else cell


def _joined(cells: Sequence[str], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerow(cells)
    return text.getvalue().removesuffix("\r\n")
