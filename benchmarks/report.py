"""Turn the files of `briskmoe bench --peers --json` into Markdown tables and one plot."""

import argparse
import csv
import itertools
import json
import statistics
from pathlib import Path

from briskmoe.tools.bench.report import markdown
from briskmoe.tools.tuning.presets import PRESETS

BANDS = ((1,), (2, 4, 8), (16, 32), (128, 512), (2048, 8192))
QUOTED_TOKENS = 1, 8, 32, 128, 8192


def name_of(layer):
    shape = layer["shape"]
    return f"{shape['intermediate']}×{shape['hidden']}" if shape["kind"] == "dense" else layer["name"]


def band_table(rows):
    """A token count outside the bands has a line of its own."""
    bands = {next((band for band in BANDS if row["tokens"] in band), (row["tokens"],)) for row in rows}
    lines = []
    for band in sorted(bands):
        cells = [row["speed_up"] for row in rows if row["tokens"] in band]
        if ratios := [ratio for ratio in cells if ratio]:
            figures = (f"{f(ratios):.2f}" for f in (statistics.geometric_mean, min, max))
            lines.append([", ".join(map(str, band)), *figures, f"{len(ratios)} of {len(cells)}"])
    return markdown(["Tokens", "Speed-up (geometric mean)", "Worst", "Best", "Cells"], lines)


def cell_table(grid, describe):
    tokens = sorted({count for cells in grid.values() for count in cells})
    lines = [
        [name, *(describe(cells[count]) if count in cells else "" for count in tokens)]
        for name, cells in grid.items()
    ]
    return markdown(["Tokens", *tokens], lines)


def ratio(row):
    failed = [name for name, peer in row["peers"].items() if peer["failure"]]
    if failed := failed + ["briskmoe"] * (not row["is_right"]):
        return f"failed: {', '.join(failed)}"
    value = row["speed_up"]
    return "" if value is None else f"*{value:.2f}*" if value < 1 else f"{value:.2f}"


def times(row):
    figures = (row["microseconds"] * (factor or 0) for factor in (1, row["speed_up"], row["share_of_limit"]))
    return " / ".join("–" if not us else f"{us:.1f}" if us < 100 else f"{us:.0f}" for us in figures)


def plot(device, grid, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, cells), marker in zip(grid.items(), itertools.cycle("osD^v<>P")):
        ratios = [cells[count]["speed_up"] or float("nan") for count in sorted(cells)]
        axes.plot(sorted(cells), ratios, marker=marker, markersize=4, linewidth=1.3, label=name)
    tokens = sorted({count for cells in grid.values() for count in cells})
    axes.axhline(1, color="black", linewidth=1, linestyle="--")
    axes.set_xscale("log", base=2)
    axes.set_xticks(tokens, map(str, tokens))
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.set(xlabel="Tokens", ylabel="Best peer's time ÷ briskmoe's", ylim=(0, None))
    axes.set_title(f"One layer: briskmoe against the best of its peers\n{device}", fontsize=11)
    axes.axhspan(0, 1, color="black", alpha=0.04, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(ncols=4, fontsize=9, frameon=False, loc="lower center")
    figure.savefig(file, dpi=130)


def write_gains(device, grid, file):
    """What `briskmoe info` quotes. The file's rows for other cards stay."""
    rows = list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []
    rows = [row for row in rows if row["card"] != device]
    for name in filter(PRESETS.get, grid):
        gains = {str(n): row["speed_up"] for n, row in grid[name].items() if n in QUOTED_TOKENS}
        rows.append({"preset": name, "card": device} | {n: f"{x:.2f}" for n, x in gains.items() if x})
    with file.open("w") as stream:
        writer = csv.DictWriter(stream, ["preset", "card", *map(str, QUOTED_TOKENS)], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="parts of one comparison; later cells win")
    parser.add_argument("--precision", default="a8", help="of the layers to show (default: a8)")
    parser.add_argument("--plot", type=Path, help="an image file to write")
    parser.add_argument("--gains", type=Path, help="src/briskmoe/cli/gains.csv, to update it")
    args, grid = parser.parse_args(), {}
    try:
        reports = [json.loads(path.read_bytes()) for path in args.results]
        for layer in (layer for report in reports for layer in report["layers"]):
            if layer["shape"]["precision"] == args.precision:
                grid.setdefault(name_of(layer), {}).update({row["tokens"]: row for row in layer["rows"]})
        rows = [row for cells in grid.values() for row in cells.values()]
        has_peers = any(row["speed_up"] for row in rows)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"expected files from briskmoe bench --json; got {type(error).__name__}: {error}")
    device, *others = {report["device"] for report in reports}
    if others or not has_peers:
        parser.error(
            f"expected files from one card, with {args.precision} layers that were timed with --peers"
        )
    sections = {
        f"Speed-up at {args.precision} over the best peer of each cell, on an {device}": band_table(rows),
        "By layer, with losses in italics": cell_table(grid, ratio),
        "Time in µs, as briskmoe / best peer / floor": cell_table(grid, times),
    }
    print(*(f"{title}:\n\n{table}" for title, table in sections.items()), sep="\n\n")
    if args.gains:
        write_gains(device, grid, args.gains)
    if args.plot:
        plot(device, grid, args.plot)


if __name__ == "__main__":
    main()
