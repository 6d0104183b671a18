"""Whether briskmoe is known to be faster than the kernels that it would replace.

beaten.csv has a row for each architecture and format that was timed, with the engines' kernels that were
slower. Rows of other NVIDIA cards come from the code for sm_80 and sm_89 on an H200. No timing was of the
portable kernels.
"""

import csv
import functools
from importlib import resources

from briskmoe.formats.stack import WeightStack
from briskmoe.kernels import packing


@functools.cache
def beaten() -> dict[tuple[str, str], list[str]]:
    rows = csv.DictReader((resources.files(__package__) / "beaten.csv").read_text("utf-8").splitlines())
    return {(row["arch"], row["format"]): row["kernels"].split() for row in rows}


def why_not_faster(arch: str | None, stacks: list[WeightStack], kernel: str) -> str | None:
    """`kernel` is the one that the engine would run for these weights."""
    format = stacks[0].format.name
    if kernel not in beaten().get((arch or "", format), ()):
        return f"it has not been measured faster than {kernel} for {format} on {arch or 'a CPU'}"
    if packing.layout_for(stacks, arch) == packing.ROW_MAJOR:
        return f"these {format} scales need its portable kernels, which are slower"
    return None
