"""What `briskmoe report` found on a card, as Markdown."""

import os
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

from briskmoe.tools.bench.report import markdown

Row = dict[str, Any]  # as in the JSON of `briskmoe bench`; AITER's have only tokens, a time and an error
_LOG_LINES = 30


@dataclass
class CardReport:
    card: str
    versions: str = ""
    holds: bool = True
    _layers: dict[str, dict[str, dict[int, Row]]] = field(default_factory=dict)
    _failures: list[str] = field(default_factory=list)

    def add_rows(self, layer: str, column: str, rows: list[Row]) -> None:
        self._layers.setdefault(layer, {})[column] = {row["tokens"]: row for row in rows}
        self.holds &= all(row.get("is_right", True) for row in rows)

    def add_failure(self, step: str, reason: str, output: str, is_ours: bool) -> None:
        self._failures += [f"## Failed: {step}, {reason}", _quoted(output.splitlines()[-_LOG_LINES:])]
        self.holds &= not is_ours

    @property
    def verdict(self) -> str:
        if self.holds:
            return "Every result of briskmoe's that was checked is within its bound."
        return "**A result of briskmoe's is wrong, or one of its steps failed.**"

    def markdown(self) -> str:
        parts = [f"# briskmoe on {self.card}", self.verdict, _quoted(self.versions.splitlines())]
        for layer, columns in self._layers.items():
            parts += [f"## {layer}", _table(columns)]
        return "\n\n".join([*parts, *self._failures]) + "\n"


def _quoted(lines: list[str]) -> str:
    """Indented, so that nothing is read as Markdown, and without folders, which name people and projects."""
    home, folder = re.escape(os.path.expanduser("~")), r"""/[^\s/"']+(?=/)"""
    text = re.sub(rf"(?<![\w.])(?:{home}\b|{folder})(?:{folder})*", "…", "\n".join(lines))
    return textwrap.indent(text, "    ")


def _table(columns: dict[str, dict[int, Row]]) -> str:
    titles = ["Tokens", *(f"{column} {unit}" for column in columns for unit in ("µs", "error")), "Plan"]
    lines = []
    for tokens in sorted({tokens for rows in columns.values() for tokens in rows}):
        rows = [rows.get(tokens) for rows in columns.values()]
        plans = [f"`{row['plan']}`" for row in rows if row and "plan" in row]
        lines.append([tokens, *map(_cells, rows), plans[-1] if plans else ""])
    return markdown(titles, lines)


def _cells(row: Row | None) -> str:
    if row is None:
        return " | "
    error = "not finite" if row["error"] is None else f"{row['error']:.4f}"
    return f"{row['microseconds']:,.1f} | {error}{'' if row.get('is_right', True) else ' **WRONG**'}"
