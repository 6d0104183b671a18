"""Find the fastest plan for each layer and batch size on this GPU, and write tuned tables."""

import argparse
import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from rich.console import Console

from briskmoe.cli.compiling import (
    add_jobs_option,
    export_command,
    plain_console,
    progress_bar,
    require_compiler,
)
from briskmoe.cli.shape_options import add_kind_options, add_shape_options, shapes_from, whole_number
from briskmoe.kernels.runtime.workers import WorkerError
from briskmoe.plans.shape import Shape
from briskmoe.plans.table_file import Row
from briskmoe.specs import Target, target_of
from briskmoe.tools.tuning.results import Results
from briskmoe.tools.tuning.tuner import Event, Limits, Rejected, Timed, Tuner, Untuned


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_options(parser)
    add_kind_options(parser)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        default=Path("tuned"),
        metavar="PATH",
        help="a .csv file for all rows, or a folder for one table a preset or file (default: tuned)",
    )
    add("--retune", action="store_true", help="also time what the table already holds for this card")
    add(
        "--candidates",
        type=whole_number(1000),
        default=Limits.candidates,
        metavar="N",
        help="most plans to try for each layer and bucket (default: %(default)s)",
    )
    add(
        "--time-limit",
        type=whole_number(10**7),
        metavar="SECONDS",
        help="shared evenly between layers; the rules' first choice is always timed",
    )
    add("--device", default="cuda:0", help="default: %(default)s")
    add("--verbose", action="store_true", help="print the time of every candidate")
    add_jobs_option(parser)


def run(args: argparse.Namespace) -> int:
    if not (lists := shapes_from(args)):
        raise ValueError("got no layers; expected --preset, --shapes or --config")
    device, target = _gpu(args.device)
    require_compiler()
    results = Results(args.out, lists, target)
    work = results.wanted if args.retune else results.missing()
    console = plain_console()
    unserved = [line for shapes in lists.values() for line in shapes.unserved]
    for line in unserved:
        console.print(f"not tuned: {line}")
    total = sum(map(len, work.values()))
    already = sum(map(len, results.wanted.values())) - total
    console.print(f"{target.card}: {total} rows to tune, {already} already in {args.out}")
    limits = Limits(args.jobs, args.candidates, args.time_limit or math.inf)
    try:
        with contextlib.closing(Tuner(target, device, limits).tune(work)) as events:
            untuned = _follow(events, results, total, console, verbose=args.verbose)
    except WorkerError as error:
        raise OSError(f"{device} cannot be used: {error}") from None
    for line in summary(results.rows()):
        console.print(line)
    console.print(f"To use the tables: {export_command('BRISKMOE_TABLES', args.out)}")
    return 1 if untuned or unserved else 0


def _gpu(name: str) -> tuple[str, Target]:
    if not torch.cuda.is_available():
        raise ValueError("tuning needs a GPU, and PyTorch sees none; `briskmoe prebuild` works without one")
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = names[0] if name == "cuda" else name
    if name not in names:
        raise ValueError(f"--device: got {name!r}; expected one of {', '.join(names)}")
    return name, target_of(torch.device(name))


def _follow(events: Iterable[Event], results: Results, total: int, console: Console, *, verbose: bool) -> int:
    """Stores and prints what the tuner finds. Returns the number of rows that it could not tune."""
    untuned, said = 0, set()
    with progress_bar(console, "tuning", total) as advance:
        for event in events:
            where = f"{event.shape} at {event.bucket:>5}"
            match event:
                case Row():
                    results.add(event)
                    rules = f"{event.rules_us:.1f}" if event.rules_us else "rejected"
                    console.print(f"{where}: {event.us:8.1f} us (rules {rules})  {event.plan}")
                case Timed() if verbose:
                    console.print(f"  {where}: {event.us:8.1f} us  {event.plan}")
                case Rejected() if verbose or (event.plan, event.reason) not in said:
                    said.add((event.plan, event.reason))
                    console.print(f"rejected: {where}, {event.plan}: {event.reason}")
                case Untuned():
                    untuned += 1
                    if (str(event.shape), event.reason) not in said:
                        said.add((str(event.shape), event.reason))
                        console.print(f"not tuned: {where}: {event.reason}")
            if isinstance(event, Row | Untuned):
                advance()
    return untuned


def summary(rows: Iterable[Row]) -> list[str]:
    """How much slower the rules' first choice is than the tuned plan."""
    ratios: dict[Shape, list[float]] = defaultdict(list)
    for row in rows:
        if row.us and row.rules_us:
            ratios[row.shape].append(row.rules_us / row.us)
    return [
        f"{shape}: rules take {statistics.geometric_mean(found):.3f} x the tuned time "
        f"(geometric mean of {len(found)} buckets; worst {max(found):.2f})"
        for shape, found in ratios.items()
    ]
