"""Chooses the subcommand, and turns bad input into one line."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import torch

from briskmoe.cli.versions import package_version

COMMANDS = {
    "bench": "time a layer and check its result",
    "tune": "find the fastest plans on this GPU and write tuned tables",
    "prebuild": "compile kernels ahead of time, with no GPU",
    "info": "show versions, the device, and which plan a layer gets",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="briskmoe", description="Fused, quantized mixture-of-experts layers."
    )
    parser.add_argument("--version", action="version", version=package_version("briskmoe"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if argv[:1] == [name]:  # the others are not imported, so one never needs another's dependencies
            module = importlib.import_module(f"briskmoe.cli.{name}")
            command.description = (module.__doc__ or summary).partition("\n")[0]
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        status: int = module.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, OSError, torch.OutOfMemoryError) as error:
        print(f"briskmoe {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"briskmoe {args.command}: interrupted", file=sys.stderr)
        return 130
