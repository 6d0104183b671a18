"""Turn the --json files of compare.py into Markdown tables and one plot."""

import argparse
import json
import statistics
from pathlib import Path

BANDS = ((1,), (2, 4, 8), (16, 32), (128, 512), (2048, 8192))
SUBJECT = "briskmoe-a8"


def best_peer(row, subject=SUBJECT):
    """The fastest peer's time. An a16 subject is compared with the a16 peers only."""
    suffix = "-a16" if subject.endswith("-a16") else ""
    times = [us for who, us in row["us"].items() if not who.startswith("briskmoe") and who.endswith(suffix)]
    return min(times, default=None)


def speed_up(row, subject=SUBJECT):
    """The best peer's time over the subject's. A cell in which anyone failed has none."""
    peer = best_peer(row, subject)
    return peer / row["us"][subject] if peer and subject in row["us"] and not row["failed"] else None


def markdown(header, lines):
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in (header, rule, *lines))


def band_table(rows, subject=SUBJECT):
    lines = []
    for band in BANDS:
        cells = [speed_up(row, subject) for row in rows if row["tokens"] in band]
        if ratios := [ratio for ratio in cells if ratio]:
            figures = (f"{f(ratios):.2f}" for f in (statistics.geometric_mean, min, max))
            lines.append([", ".join(map(str, band)), *figures, f"{len(ratios)} of {len(cells)}"])
    return markdown(["Tokens", "Speed-up (geometric mean)", "Worst", "Best", "Cells"], lines)


def by_workload(rows):
    """{workload: {tokens: row}}. A later row for a cell replaces an earlier one."""
    grid = {}
    for row in rows:
        grid.setdefault(row["workload"], {})[row["tokens"]] = row
    return grid


def cell_table(rows, describe):
    tokens = sorted({row["tokens"] for row in rows})
    lines = [
        [name, *(describe(cells[count]) if count in cells else "" for count in tokens)]
        for name, cells in by_workload(rows).items()
    ]
    return markdown(["Tokens", *tokens], lines)


def tables(device, rows, subject):
    def ratio(row):
        if row["failed"]:
            return "failed: " + ", ".join(row["failed"])
        value = speed_up(row, subject)
        return "" if value is None else f"*{value:.2f}*" if value < 1 else f"{value:.2f}"

    def times(row):
        figures = (row["us"].get(subject), best_peer(row, subject), row["floor_us"])
        return " / ".join("–" if us is None else f"{us:.1f}" if us < 100 else f"{us:.0f}" for us in figures)

    sections = [
        f"Speed-up of {subject} over the best peer of each cell, on an {device}:",
        band_table(rows, subject),
        "By layer, with losses in italics:",
        cell_table(rows, ratio),
        "Time in µs, as briskmoe / best peer / floor:",
        cell_table(rows, times),
    ]
    return "\n\n".join(sections)


def plot(device, rows, subject, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, cells), marker in zip(by_workload(rows).items(), "osD^v<>P" * len(rows)):
        tokens = sorted(cells)
        ratios = [speed_up(cells[count], subject) or float("nan") for count in tokens]
        axes.plot(tokens, ratios, marker=marker, markersize=4, linewidth=1.3, label=name)
    tokens = sorted({row["tokens"] for row in rows})
    axes.axhline(1, color="black", linewidth=1, linestyle="--")
    axes.set_xscale("log", base=2)
    axes.set_xticks(tokens, map(str, tokens))
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.set(xlabel="Tokens", ylabel="Best peer's time ÷ briskmoe's", ylim=(0, None))
    axes.set_title(f"One MoE layer: {subject} against the best of vLLM and Humming\n{device}", fontsize=11)
    axes.axhspan(0, 1, color="black", alpha=0.04, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(ncols=4, fontsize=9, frameon=False, loc="lower center")
    figure.savefig(file, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="parts of one comparison")
    parser.add_argument("--subject", choices=[SUBJECT, "briskmoe-a16"], default=SUBJECT)
    parser.add_argument("--plot", type=Path, help="an image file to write")
    args = parser.parse_args()
    try:
        reports = [json.loads(path.read_bytes()) for path in args.results]
        runs = {(report["device"], report["skew"]) for report in reports}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"expected files from compare.py --json; got {type(error).__name__}: {error}")
    if len(runs) > 1:
        parser.error("the files come from different cards, or have different skews")
    grid = by_workload(row for report in reports for row in report["rows"])
    device, rows = reports[0]["device"], [row for cells in grid.values() for row in cells.values()]
    print(tables(device, rows, args.subject))
    if args.plot:
        if not any(speed_up(row, args.subject) for row in rows):
            parser.error(f"--plot: no cell has both {args.subject} and a peer; run compare.py with --peers")
        plot(device, rows, args.subject, args.plot)


if __name__ == "__main__":
    main()
