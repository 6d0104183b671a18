"""Compiling, caching, loading, launching, recording and replaying kernels."""

import functools
import hashlib
import os
from pathlib import Path

# All that `kernels` may import.
_KERNEL_SOURCES = "activation.py", "checks/**/*.py", "formats/**/*.py", "specs/**/*.py", "kernels/**/*.py"


@functools.cache
def source_digest() -> str:
    """Names this version of the kernels, for whatever stores them compiled."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for file in sorted(file for pattern in _KERNEL_SOURCES for file in package.glob(pattern)):
        digest.update(f"{file.relative_to(package).as_posix()}\0{file.read_text(encoding='utf-8')}".encode())
    return digest.hexdigest()[:24]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
