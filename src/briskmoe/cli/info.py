"""Say whether briskmoe would help a model, and which plans it gets; check tables and bundles."""

import argparse
import importlib.metadata
import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from briskmoe import __version__
from briskmoe.bundles.bundle import open_bundles
from briskmoe.cli import advice
from briskmoe.cli.cards import architecture_of
from briskmoe.cli.shape_options import add_kind_options, add_shape_options, given_flags, shapes_from
from briskmoe.cli.terminal import printable
from briskmoe.plans import tables
from briskmoe.plans.candidates import candidates
from briskmoe.plans.choice import choose
from briskmoe.plans.shape import Shape
from briskmoe.plans.table_file import Row
from briskmoe.plans.table_merge import merge_into
from briskmoe.specs import ARCHITECTURES, Target, target_of
from briskmoe.tools.bench.report import shape_in_words
from briskmoe.tools.synthetic import call_of, meta_layer
from briskmoe.tools.tuning.checking import faults_of
from briskmoe.tools.tuning.presets import PRESETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engine", choices=advice.ENGINES, help="say whether its plug-in would serve each layer")
    add("--arch", choices=ARCHITECTURES, help="default: that of --card, of this machine's GPU, or sm_90")
    add("--card", help="as the driver names it, such as 'NVIDIA H200'")
    add("--tables", nargs="+", type=Path, default=[], metavar="PATH", help="tuned tables to load first")
    add("--candidates", action="store_true", help="also list the plans that the rules suggest, best first")
    add_shape_options(parser)
    add_kind_options(parser)
    group = parser.add_argument_group("tables and bundles")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--check",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="find illegal and duplicate rows (default: shipped)",
    )
    add(
        "--merge", nargs="+", type=Path, metavar="PATH", help="join tables into --out, keeping the faster row"
    )
    add("--bundle", type=Path, metavar="DIR", help="check a prebuilt bundle and sum up its kernels")
    group.add_argument("--out", type=Path, metavar="FILE", help="the table that --merge writes or adds to")


def run(args: argparse.Namespace) -> int:
    if (args.merge is None) != (args.out is None):
        raise ValueError("--merge and --out: got one; expected both")
    lists = shapes_from(args)
    if lists and (args.check is not None or args.merge or args.bundle):
        raise ValueError("got layers together with --check, --merge or --bundle; expected one job at a time")
    if args.check is not None:
        return _check(args.check or [tables.SHIPPED_FOLDER])
    if args.merge:
        return _merge(args.merge, args.out)
    if args.bundle:
        return _describe_bundles(args.bundle)
    tables.load_tables(*args.tables)
    if not lists:
        if stray := given_flags(args, "engine", "format"):
            raise ValueError(f"{stray}: got it without layers; expected --config, --preset or --shapes too")
        return _describe_installation()
    target = _target(args.arch, args.card)
    print(printable(f"{target.card or 'any card'} ({target.arch})"))
    print(*advice.how_tested(target, args.engine), sep="\n")
    obstacle = args.config and args.engine and advice.obstacle_of(args.config, args.tp or 1, args.engine)
    shows_plans = args.tokens or args.candidates or not args.engine
    unserved = [line for shapes in lists.values() for line in shapes.unserved]
    for shapes in lists.values():
        for shape, buckets in shapes.buckets.items():
            try:
                plans = _explain(shape, sorted(buckets), target, args.candidates)
                verdict = advice.about_layer(shape, target, args.engine, obstacle)
                print("", shape, shape_in_words(shape), *verdict, *(plans if shows_plans else ()), sep="\n")
            except ValueError as error:
                unserved.append(f"{shape}: {error}")
    for line in unserved:
        print(printable(f"no kernel: {line}"))
    return 1 if unserved else 0


def _target(arch: str | None, card: str | None) -> Target:
    if arch is None and torch.cuda.is_available() and card in (None, torch.cuda.get_device_name()):
        return target_of(torch.device("cuda", torch.cuda.current_device()))
    if card is None:
        return ARCHITECTURES[arch or "sm_90"]
    known = architecture_of(card)
    if not (chosen := arch or known):
        raise ValueError(f"--card: got {card!r}, which is not known to have kernels; expected --arch with it")
    if known not in (None, chosen):
        raise ValueError(f"--arch: got {arch}; expected {known}, the architecture of {card!r}")
    return replace(ARCHITECTURES[chosen], card=card)


def _explain(shape: Shape, buckets: list[int], target: Target, with_candidates: bool) -> list[str]:
    lines = []
    for bucket in buckets:
        problem = meta_layer(shape, target.arch).spec, call_of(shape, bucket, target.arch), target
        plan, origin = choose(*problem)
        lines.append(f"{bucket:>7} tokens  {plan.name}  ({printable(origin)})")
        if with_candidates:
            lines += [f"{rank:>17}. {each.name}" for rank, each in enumerate(candidates(*problem), 1)]
    return lines


def _read(paths: list[Path]) -> tuple[list[Row], list[str]]:
    """The rows that this release can serve, and a line for each of the others."""
    found = [table for path in paths for table in tables.tables_in(path)]
    rows = [row for table in found for row in table.rows]
    return rows, [line for table in found for line in table.unserved]


def _check(paths: list[Path]) -> int:
    rows, unserved = _read(paths)
    faults = [*unserved, *faults_of(rows)]
    print(*map(printable, faults), f"{len(rows) + len(unserved)} rows, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


def _merge(paths: list[Path], out: Path) -> int:
    rows, unserved = _read(paths)
    held = merge_into(out, rows)
    for line in unserved:
        print(printable(f"not merged: {line}"))
    print(f"read {len(rows)} rows; {out} now has {held}")
    return 1 if unserved else 0


def _describe_bundles(folder: Path) -> int:
    for bundle in open_bundles(folder):
        kernels = bundle.kernels.values()
        print(
            f"{bundle.arch}: {len(kernels)} kernels, all sound; "
            f"{sum(entry['spill_bytes'] > 0 for entry in kernels)} spill; "
            f"at most {max(entry['registers'] for entry in kernels)} registers and "
            f"{max(entry['shared_bytes'] for entry in kernels)} bytes of shared memory"
        )
        for shape, rows in itertools.groupby(bundle.rows(), lambda row: (row.shape, row.card)):
            card = printable(shape[1]) or "any card"
            print(f"  {shape[0]} on {card}, up to {max(row.bucket for row in rows)} tokens")
    return 0


def _describe_installation() -> int:
    packages = importlib.metadata.packages_distributions().get("triton", ())  # ROCm's has another name
    tritons = [f"{name} {importlib.metadata.version(name)}" for name in packages] or ["no triton"]
    print(f"briskmoe {__version__}", f"torch {torch.__version__}", *tritons, sep="\n")
    for index in range(torch.cuda.device_count()):
        try:
            target = target_of(torch.device("cuda", index))
            units = "CUs" if target.is_amd else "SMs"
            print(f"cuda:{index}: {target.card} ({target.arch}, {target.sm_count} {units})")
        except ValueError as error:
            print(error)
    if not torch.cuda.is_available():
        print("no GPU: calls take the PyTorch path")
    counts = Counter((source, row.card or row.arch) for source, row in tables.known_rows())
    for (source, card), count in counts.items():
        print(f"{source} tables: {count} rows for {printable(card)}")
    print("presets:")
    for name, shapes in PRESETS.items():
        print(f"  {name:<17} {'; '.join(map(str, shapes))}")
    return 0
