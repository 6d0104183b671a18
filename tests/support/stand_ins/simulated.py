"""With BRISKMOE_SIMULATE=gfx942 or gfx950, tests compile for that card and launch in the simulator.

A process takes one card: Triton's AMD backend keeps the FP8 conversions of the first that it meets.
"""

import os

import torch

from briskmoe.kernels.runtime import compiler
from briskmoe.specs.target import ARCHITECTURES

ARCH = os.environ.get("BRISKMOE_SIMULATE")
FP8 = ARCH and ARCHITECTURES[ARCH].fp8


def _leaves(arguments):
    for value in arguments:
        if isinstance(value, tuple):
            yield from _leaves(value)
        elif value is not None:
            yield value


def _bind(compiled, constant):
    import simulator

    assert compiled.metadata.shared <= ARCHITECTURES[ARCH].shared_bytes, "the card would not load it"
    return lambda grid, stream, arguments: simulator.execute(compiled, grid, list(_leaves(arguments)))


def install():
    compiler.bind, compiler.stream_getter = _bind, lambda: lambda: 0
    torch.cuda.current_device = lambda: 0
