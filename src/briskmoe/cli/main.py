"""Chooses the subcommand, and turns bad input into one line."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

from briskmoe import __version__
from briskmoe.cli.terminal import printable

COMMANDS = {
    "bench": "time a layer and check its result",
    "tune": "find the fastest plans on this GPU and write tuned tables",
    "prebuild": "compile kernels ahead of time, with no GPU",
    "report": "check, time and tune this GPU, and write a report",
    "info": "say whether briskmoe would help a model; show versions and plans",
}
# Only torch's GPU allocator has an exception of its own. The rest raise RuntimeError with such words.
_NO_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.I)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="briskmoe", description="Fused, quantized mixture-of-experts layers."
    )
    parser.add_argument("--version", action="version", version=f"briskmoe {__version__}")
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
    except (ValueError, TypeError, OSError, OverflowError) as error:
        return _fail(args.command, str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        detail = str(error).partition("\n")[0] or "an allocation failed"
        return _fail(args.command, f"too little memory; try fewer tokens or a smaller layer ({detail})")
    except KeyboardInterrupt:
        print(f"briskmoe {args.command}: interrupted", file=sys.stderr)
        return 130  # the shell's status for SIGINT


def _fail(command: str, message: str) -> int:
    print(f"briskmoe {command}: error: {printable(message)}", file=sys.stderr)
    return 2
