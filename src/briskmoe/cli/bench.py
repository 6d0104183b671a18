"""Time MoE layers and dense GEMMs, and check each result against float32."""

import argparse
import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from rich.console import Console

from briskmoe.calls.model_checks import check_device
from briskmoe.cli import bench_aiter
from briskmoe.cli.bench_layers import DEFAULT_PRESET, Subject, add_layer_options, subjects_from
from briskmoe.cli.compiling import plain_console
from briskmoe.cli.shape_options import given_flags
from briskmoe.specs import PATHS, target_of
from briskmoe.tools.bench import report as bench_report
from briskmoe.tools.bench.job import Job
from briskmoe.tools.bench.measure import measure
from briskmoe.tools.bench.peers import PEERS, PYTORCH, SCALED_MM
from briskmoe.tools.timing import Ceilings, measure_ceilings

_STANDARD_OUTPUT = Path("-")
_NEXT_ON_A_CPU = """\
The kernels need a GPU; the CPU path is for trying the interface and checking results. Next:
  briskmoe info --config MODEL --card H200 --engine vllm   would it help your model on that GPU?
  briskmoe bench --checkpoint MODEL                        check a layer of your model here"""
_NEXT_ON_A_GPU = """\
Next:
  briskmoe bench --checkpoint FOLDER --peers   a layer of your own model, beside vLLM's or AITER's kernels
  briskmoe tune --config FOLDER --out tuned    the fastest plans for its layers on this card"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="default: the first GPU, or the CPU without one")
    add("--path", choices=PATHS, help="force a path, for comparison")
    add(
        "--peers",
        choices=PEERS,
        nargs="*",
        metavar="NAME",
        help=f"time these too: {', '.join(PEERS)} (default: the kernels of the installed libraries)",
    )
    add("--uneven", action="store_true", help="make some experts many times as popular as others")
    add("--kernel", action="store_true", help="also show the time of each kernel")
    add("--json", type=Path, nargs="?", const=_STANDARD_OUTPUT, metavar="FILE", help="default: print it")
    add("--plot", type=Path, nargs="?", const=Path("bench.png"), metavar="FILE", help="default: bench.png")
    add_layer_options(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a result is wrong."""
    _check_outputs(args)
    device = check_device(args.device, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "meta":
        raise ValueError("--device: got meta; expected cpu or a GPU")
    target = None if device.type == "cpu" else target_of(device)
    if target is None and (stray := given_flags(args, "kernel", "path")):
        raise ValueError(f"{stray}: got it on the CPU, which runs no kernels; expected a GPU")
    fp8, device_name = (target.fp8, target.card) if target else (None, "the CPU")
    peers = _chosen_peers(args.peers, on_gpu=target is not None)
    subjects = subjects_from(args, device, fp8)
    is_first_try = not args.preset and [subject.name for subject in subjects] == [DEFAULT_PRESET]
    if is_first_try and args.peers is None:
        peers = [PYTORCH]

    console, notes = plain_console(), Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    console.quiet = args.json == _STANDARD_OUTPUT
    if target is None and args.device is None:
        notes.print("No GPU was found, so this times the plain PyTorch path on the CPU.")
    for note in bench_aiter.notes_on(args):
        notes.print(note)
    if bench_aiter.uses_aiter_flags(args) and target and args.path is None:
        from briskmoe.compat.aiter._settings import forced_path

        args.path = forced_path()
    with _working(notes, f"Measuring the limits of {device_name}"):
        ceilings = measure_ceilings(device, fp8)
    rates = f"{ceilings.bytes / 1e9:,.0f} GB/s, {ceilings.flops_16bit / 1e12:.3g} TFLOP/s"
    in_fp8 = f" in bf16, {ceilings.flops_fp8 / 1e12:,.0f} in FP8" if fp8 else ""
    console.print(f"Measured limits of {device_name}: {rates}{in_fp8}")

    results = []
    for subject in subjects:
        results.append(_time(subject, peers, ceilings, args, console, notes))
        # After each layer, so that a later failure loses nothing.
        if args.json not in (None, _STANDARD_OUTPUT):
            args.json.write_text(bench_report.as_json(device_name, ceilings, results))
    console.print(f"\n{bench_report.verdict(results)}")
    if is_first_try:
        console.print("", bench_report.LEGEND, "", _NEXT_ON_A_GPU if target else _NEXT_ON_A_CPU, sep="\n")
    if args.json == _STANDARD_OUTPUT:
        print(bench_report.as_json(device_name, ceilings, results), end="")
    if args.plot:
        bench_report.plot(device_name, results, args.plot)
        notes.print(f"Wrote {args.plot}")
    return int(not all(row.is_right for series in results for row in series.rows))


def _chosen_peers(names: list[str] | None, on_gpu: bool) -> list[str]:
    if names is None:
        return [SCALED_MM]  # it serves only dense layers
    if not on_gpu and set(names) != {PYTORCH}:
        raise ValueError(f"--peers: got it on the CPU, where only {PYTORCH} runs; expected that, or a GPU")
    for name in names:
        if not PEERS[name].is_installed:
            raise ValueError(f"--peers: {name} needs {' and '.join(PEERS[name].packages)} to be installed")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # it logs to standard output
    os.environ.setdefault("FLASHINFER_LOGGING_LEVEL", "ERROR")
    installed = [name for name, peer in PEERS.items() if peer.is_installed and name != PYTORCH]
    return list(dict.fromkeys(names)) or installed


def _time(
    subject: Subject,
    peers: list[str],
    ceilings: Ceilings,
    args: argparse.Namespace,
    console: Console,
    notes: Console,
) -> bench_report.Series:
    series = bench_report.Series(subject.name, subject.shape)
    console.print(f"\n{series.title}\n{bench_report.shape_in_words(subject.shape)}")
    with _working(notes, "Packing the weights"):
        torch.manual_seed(0)
        job = Job(subject.shape, subject.make_weights(), args.path, args.uneven)
    series.peers = [name for name in peers if PEERS[name].serves(job)]
    if args.peers is not None and not series.peers:
        notes.print(f"No kernel of an installed library serves this layer; --peers {PYTORCH} serves any.")
    rows = measure(job, subject.tokens, ceilings, series.peers, args.kernel)
    for tokens in subject.tokens:
        is_first = not series.rows
        doing = (
            "Compiling kernels" if is_first and job.device.type != "cpu" else f"Timing a batch of {tokens}"
        )
        with _working(notes, doing, logged=is_first):  # later on, the rows themselves show the progress
            row = next(rows)
        if is_first:
            console.print(bench_report.header(series))
        console.print(bench_report.describe(series, row))
        series.rows.append(row)
    return series


@contextlib.contextmanager
def _working(notes: Console, doing: str, logged: bool = True) -> Iterator[None]:
    """A spinner on a terminal, and a line in a log."""
    if logged and not notes.is_terminal:
        notes.print(f"{doing}...")
    with notes.status(doing) if notes.is_terminal else contextlib.nullcontext():
        yield


def _check_outputs(args: argparse.Namespace) -> None:
    """Before any timing, which would otherwise be lost."""
    for option, file in (("--json", args.json), ("--plot", args.plot)):
        if file in (None, _STANDARD_OUTPUT):
            continue
        if (
            file.is_dir()
            or not file.parent.is_dir()
            or not os.access(file if file.exists() else file.parent, os.W_OK)
        ):
            raise ValueError(
                f"{option}: got {file}; expected a file that can be written, in a folder that exists"
            )
    if args.plot is None:
        return
    if args.plot.suffix.lower() not in bench_report.IMAGE_SUFFIXES or args.plot == args.json:
        endings = ", ".join(bench_report.IMAGE_SUFFIXES)
        raise ValueError(f"--plot: got {args.plot}; expected a file of its own that ends in one of {endings}")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib, which is not installed: pip install matplotlib")
