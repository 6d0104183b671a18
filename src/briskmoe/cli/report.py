"""Check, time and tune this GPU, beside AITER if it is installed, and write a report that can be sent on."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from briskmoe.cli.compiling import export_command, require_compiler
from briskmoe.cli.shape_options import whole_number
from briskmoe.specs import target_of
from briskmoe.tools.bench.card_report import CardReport
from briskmoe.tools.bench.peers import PEERS
from briskmoe.tools.tuning.presets import HEADLINE, PRESETS
from briskmoe.tools.tuning.shape_list import MAX_TOKENS

_AITER = "AITER"
_TOKENS = (1, 8, 32, 512, 8192)  # every path
_STEP_SECONDS = 1800  # beside the time for tuning; a kernel that hangs ends its step, not the report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("report"), metavar="FOLDER", help="a new one (default: report)")
    add(
        "--preset", choices=HEADLINE, nargs="+", metavar="NAME", help=f"default: all of {', '.join(HEADLINE)}"
    )
    add(
        "--tokens",
        type=whole_number(MAX_TOKENS),
        nargs="+",
        default=_TOKENS,
        metavar="N",
        help=f"default: {_TOKENS}",
    )
    add(
        "--time-limit",
        type=whole_number(10**6),
        default=180,
        metavar="SECONDS",
        help="for tuning each layer (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 if one of briskmoe's results is wrong or one of its steps fails."""
    if not torch.cuda.is_available():
        raise ValueError("a report needs a GPU, and PyTorch sees none")
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        raise ValueError(f"--out: got {args.out}, which is not an empty folder; expected a new one")
    require_compiler()
    target, out = target_of(torch.device("cuda", 0)), args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    report = CardReport(f"{target.card} ({target.arch})")
    steps = _Steps(report, out, _STEP_SECONDS + args.time_limit)
    report.versions = steps.run("info", ["briskmoe", "info"])
    has_aiter = target.is_amd and PEERS["aiter"].is_installed
    for preset in dict.fromkeys(args.preset or HEADLINE):
        shape, tokens = PRESETS[preset][-1], [str(count) for count in args.tokens]
        layer = ["--preset", preset, "--precision", shape.precision, "--tokens", *tokens]
        steps.bench(preset, "rules", layer)
        limit = ["--time-limit", str(args.time_limit)]
        steps.run(f"{preset}-tune", ["briskmoe", "tune", *layer, *limit, "--out", str(out / "tuned")])
        if (out / "tuned" / f"{preset}.csv").exists():
            steps.bench(preset, "tuned", layer, {"BRISKMOE_TABLES": str(out / "tuned")})
        if has_aiter and shape.format in PEERS["aiter"].formats:
            steps.bench(preset, _AITER, [*layer, "--peers", "aiter"])
    print(f"{report.verdict}\nRead {out / 'report.md'}, then send it with the tables in {out / 'tuned'}.")
    print(f"To use the tables: {export_command('BRISKMOE_TABLES', out / 'tuned')}")
    return int(not report.holds)


class _Steps:
    """Each runs in a process of its own, since a fault on the GPU ends the process."""

    def __init__(self, report: CardReport, folder: Path, seconds: int) -> None:
        self.report, self.folder, self.seconds = report, folder, seconds
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("BRISKMOE_")
        }

    def run(
        self, name: str, command: list[str], variables: Mapping[str, str] = {}, is_ours: bool = True
    ) -> str:
        print(f"{name}: python -m {shlex.join(command)}", flush=True)
        log = self.folder / f"{name}.log"
        with log.open("wb") as file:
            options: dict[str, Any] = dict(stdout=file, stderr=file, env={**self.environment, **variables})
            try:
                status = subprocess.run(
                    [sys.executable, "-m", *command], timeout=self.seconds, **options
                ).returncode
                failure = f"exit status {status}" if status else ""
            except subprocess.TimeoutExpired:
                failure = f"stopped after {self.seconds} s"
        output = log.read_text(encoding="utf-8", errors="replace")
        if failure:
            self.report.add_failure(name, failure, output, is_ours)
        self._save()
        return output

    def bench(self, preset: str, column: str, layer: list[str], variables: Mapping[str, str] = {}) -> None:
        file, is_ours = self.folder / f"{preset}-{column.lower()}.json", column != _AITER
        self.run(file.stem, ["briskmoe", "bench", *layer, "--json", str(file)], variables, is_ours)
        if not file.exists():
            return
        rows = json.loads(file.read_bytes())["layers"][0]["rows"]
        if not is_ours:
            rows = [row["peers"]["aiter"] | {"tokens": row["tokens"]} for row in rows]
            if failures := {row["failure"] for row in rows} - {None}:
                self.report.add_failure(file.stem, "no result", "\n".join(failures), is_ours)
        self.report.add_rows(preset, column, [row for row in rows if not row.get("failure")])
        self._save()

    def _save(self) -> None:
        (self.folder / "report.md").write_text(self.report.markdown(), encoding="utf-8")
