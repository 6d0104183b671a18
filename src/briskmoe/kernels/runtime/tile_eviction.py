"""Gives a kernel's TMA loads the L2 policy `evict_first`. Gluon cannot, so the PTX is changed on its way."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import triton

MARK = "// briskmoe evicts tiles first"  # a kernel asks with this line of assembly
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
        stages["ptx"] = lambda module, metadata: _with_policy(make_ptx(module, metadata))
    return "", ""


def _with_policy(ptx: str) -> str:
    return _TILE_LOAD.sub(_WITH_POLICY, ptx) if MARK in ptx else ptx
