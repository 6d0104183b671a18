"""The results of `briskmoe bench` as a table, as JSON and as a plot."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from briskmoe.plans.shape import DENSE, Shape
from briskmoe.tools.bench.measure import Row
from briskmoe.tools.timing import Ceilings

FORMAT_VERSION = 2
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_WIDTHS = {"tokens": 7, "path": 11, "µs": 11, "GB/s": 7, "TFLOP/s": 8, "of limit": 8, "error": 7}
_ROUNDINGS = {"a16": "keep 16 bits", "a8": "may be rounded to FP8", "a4": "may be rounded to 4 bits"}
LEGEND = """\
µs        the time of one call
of limit  the least time that this machine's memory and arithmetic allow, over that time
error     the relative L2 distance from the same layer in float32
speed-up  the fastest peer's time over briskmoe's; pytorch is a loop over 16-bit experts, outside a graph"""


@dataclass
class Series:
    name: str
    shape: Shape
    peers: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.name}: {self.shape}"

    @property
    def widths(self) -> dict[str, int]:
        titles = [*(f"{name} µs" for name in self.peers), "speed-up"] if self.peers else []
        return _WIDTHS | {title: len(title) + 1 for title in titles}


def shape_in_words(shape: Shape) -> str:
    layer = (
        f"A matrix of {shape.intermediate} by {shape.hidden}"
        if shape.kind == DENSE
        else f"{shape.experts} experts of width {shape.intermediate} at hidden size {shape.hidden}; "
        f"each token chooses {shape.top_k}"
    )
    return f"{layer}. Weights are {shape.format}, and activations {_ROUNDINGS[shape.precision]}."


def _figure(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:,.{min(max(decimals, 0), 4)}f}"


def _line(series: Series, cells: Iterable[str]) -> str:
    return " ".join(cell.rjust(width) for cell, width in zip(cells, series.widths.values()))


def header(series: Series) -> str:
    return _line(series, series.widths)


def describe(series: Series, row: Row) -> str:
    figures = map(_figure, (row.microseconds, row.gigabytes_per_second, row.teraflops))
    cells = [str(row.tokens), row.path, *figures, f"{row.share_of_limit:.0%}", f"{row.error:.4f}"]
    for peer in map(row.peers.get, series.peers):
        cells.append("" if peer is None else _figure(peer.microseconds) if peer.microseconds else "failed")
    line = _line(series, [*cells, f"{row.speed_up:.2f}" if row.speed_up else ""])
    line += "" if row.is_right else f"  WRONG: the bound is {row.error_bound}"
    kernels = [f"{'':19} {_figure(us):>11} {name}" for name, us in (row.kernel_microseconds or {}).items()]
    return "\n".join([line, *kernels])


def verdict(results: list[Series]) -> str:
    rows = [row for series in results for row in series.rows]
    failures = (f"{name} failed: {p.failure}" for row in rows for name, p in row.peers.items() if p.failure)
    lines = [*dict.fromkeys(failures)]
    if wrong := sum(not row.is_right for row in rows):
        lines.append(f"{wrong} of briskmoe's {len(rows)} results are WRONG. Please report that.")
    else:
        lines.append("Every result of briskmoe's is right: its error is within the documented bound.")
    if ratios := [row.speed_up for row in rows if row.speed_up]:
        names = {name for row in rows for name in row.peers}
        mean, other = statistics.geometric_mean(ratios), "the best peer" if len(names) > 1 else names.pop()
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        lines.append(f"briskmoe runs at {mean:.2f} times the speed of {other} here (from {spread}).")
    return "\n".join(lines)


def markdown(titles: Sequence[object], lines: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["---:"] * (len(titles) - 1)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (titles, rule, *lines))


def as_json(device: str, ceilings: Ceilings, results: list[Series]) -> str:
    def cells(row: Row) -> dict[str, object]:
        error = row.error if math.isfinite(row.error) else None  # JSON has no infinity
        return asdict(row) | {"error": error, "is_right": row.is_right, "speed_up": row.speed_up}

    layers = [
        {"name": series.name, "shape": asdict(series.shape), "rows": list(map(cells, series.rows))}
        for series in results
    ]
    report = {"version": FORMAT_VERSION, "device": device, "ceilings": asdict(ceilings), "layers": layers}
    return json.dumps(report, indent=1) + "\n"


def plot(device: str, results: list[Series], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2 + 0.2 * len(results)), layout="constrained")
    times, shares = figure.subplots(1, 2)
    for series in results:
        rows = sorted(series.rows, key=lambda row: row.tokens)
        tokens = [row.tokens for row in rows]
        (line,) = times.plot(tokens, [row.microseconds for row in rows], "o-", label=_literal(series.title))
        shares.plot(tokens, [100 * row.share_of_limit for row in rows], "o-", color=line.get_color())
        if any(row.speed_up for row in rows):
            best = [row.microseconds * (row.speed_up or math.nan) for row in rows]
            times.plot(tokens, best, "x--", color=line.get_color(), label="its fastest peer")
    times.set(ylabel="µs", yscale="log")
    shares.set(ylabel="% of the hardware's limit", ylim=(0, max(100, shares.get_ylim()[1])))
    for axes in (times, shares):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel("Tokens")
        axes.grid(alpha=0.25)
    figure.suptitle(f"briskmoe on {device}")
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    figure.savefig(file, dpi=130)


def _literal(text: str) -> str:
    """Matplotlib reads $…$ as a formula, and drops a label that begins with an underscore."""
    return " " + text.replace("$", r"\$")
