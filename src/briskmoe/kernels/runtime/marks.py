"""What Gluon cannot say. A kernel leaves a mark in its assembly, and the PTX is changed on its way."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import triton

from briskmoe.checks.sizes import round_up

EVICTS_TILES = "// briskmoe evicts tiles first"  # gives all its TMA loads the L2 policy `evict_first`
RESERVED = "briskmoe_reserved_"  # and a number of bytes; becomes their offset, after Triton's shared memory
_RESERVED_ALIGNMENT = 1024
_RESERVATION = re.compile(rf"{RESERVED}(\d+)")
_TILE_LOAD = re.compile(r"(@%\w+\s+)?(cp\.async\.bulk\.tensor\.\w+\.shared\S+)\s+([^;]+);")
_WITH_POLICY = r"""{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;
    \1\2.L2::cache_hint \3, policy; }"""
_lock = threading.Lock()  # Triton has one hook for the whole process


@contextlib.contextmanager
def honouring_marks() -> Iterator[None]:
    """Around `triton.compile`."""
    with _lock, triton.knobs.runtime.scope():
        triton.knobs.runtime.add_stages_inspection_hook = _change_stages
        yield


def _change_stages(backend: object = None, stages: Any = (), *_: object) -> tuple[str, str]:
    """Triton also calls this with no arguments, for what to add to its cache keys."""
    if "ptx" in stages:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda module, metadata: _honour(make_ptx(module, metadata), metadata)
    return "", ""


def _honour(ptx: str, metadata: dict[str, Any]) -> str:
    if sizes := _RESERVATION.findall(ptx):
        offset = round_up(metadata["shared"], _RESERVED_ALIGNMENT)
        metadata["shared"] = offset + max(map(int, sizes))
        ptx = _RESERVATION.sub(str(offset), ptx)
    return _TILE_LOAD.sub(_WITH_POLICY, ptx) if EVICTS_TILES in ptx else ptx
