"""Triton's compiler, cache and launcher, called below `kernel[grid]`."""

import contextlib
import functools
import hashlib
import pkgutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from filelock import FileLock
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.cache import CacheManager, get_cache_key, get_cache_manager

from briskmoe.kernels.runtime import source_digest
from briskmoe.kernels.runtime.marks import honouring_marks

Start = Callable[[tuple[int, int], int, tuple[Any, ...]], None]  # grid, stream, arguments
Audit = Callable[[str], list[str]]  # the faults in a SASS listing

_SOURCE_DIGEST = source_digest()  # now, since an upgrade may replace the files under a running process
_CHECKSUM = "briskmoe.sha256"  # of a cache entry's files, written once they have passed the audit


@dataclass(frozen=True)
class Variant:
    """All that one binary is compiled from. It can be pickled, and needs no GPU."""

    function: str  # module:name
    arch: str
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], object]
    aligned: tuple[tuple[int, ...], ...]
    options: dict[str, Any]
    audit: Audit | None

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]

    @functools.cached_property
    def key(self) -> str:
        """Alike in every process and on every card of an architecture."""
        fields = self.function, self.arch, self.signature, self.constants, self.options
        return f"{self.name}-{_sha256(repr(fields))[:24]}"

    def is_cached(self) -> bool:
        """Whether Triton's cache holds it, undamaged and audited."""
        entry = self._cache_entry()
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # missing or damaged
            files = entry.get_group(f"{self.name}.json")
            return _checksum(files) == Path(entry.get_file(_CHECKSUM)).read_text()
        return False

    def compile(self) -> CompiledKernel:
        if not self.is_cached():
            with cache_lock(self.key):
                if not self.is_cached():
                    return self._fill_cache()
        return self._through_triton()

    def _fill_cache(self) -> CompiledKernel:
        self._cache_entry().put_group(f"{self.name}.json", {})  # Triton would trust a damaged entry
        compiled = self._through_triton()
        if self.audit and (faults := self.audit(dump_cubin(compiled, "-sass"))):
            raise RuntimeError(
                f"ptxas compiled {compiled.name} wrongly: {faults[0]}. "
                "Set TRITON_PTXAS_PATH to the ptxas of CUDA 13.3 or later, and report the layer's shape"
            )
        self._cache_entry().put(_checksum(compiled.metadata_group), _CHECKSUM)
        return compiled

    def _through_triton(self) -> CompiledKernel:
        with honouring_marks():
            return triton.compile(self._source(), self._target(), self.options)

    def from_files(self, files: dict[str, str]) -> CompiledKernel:
        """`files` are the paths of its binary and its metadata, by name."""
        return CompiledKernel(self._source(), files, self.key)

    def _source(self) -> ASTSource:
        function = pkgutil.resolve_name(self.function)
        attributes = {path: [["tt.divisibility", 16]] for path in self.aligned}
        kind = GluonASTSource if function.is_gluon() else ASTSource
        source = kind(function, self.signature, self.constants, attributes)
        # Triton's own hash depends on which kernels the process met before, so its cache would often miss.
        source.hash = functools.partial(_sha256, self.key + _SOURCE_DIGEST)
        return source

    def _target(self) -> GPUTarget:
        if self.arch.startswith("gfx"):
            return GPUTarget("hip", self.arch, 64)
        return GPUTarget("cuda", int(self.arch[3:]), 32)

    def _cache_entry(self) -> CacheManager:
        backend = make_backend(self._target())
        options = backend.parse_options(dict(self.options))
        key = get_cache_key(self._source(), backend, options, get_cache_invalidating_env_vars())
        return get_cache_manager(_sha256(key))


def cache_lock(name: str) -> FileLock:
    """Processes that share a cache, as the ranks of a server do, wait for one of them to fill it."""
    return FileLock(Path(triton.knobs.cache.dir, "briskmoe-locks", name))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checksum(files: dict[str, str]) -> str:
    return hashlib.sha256(b"".join(Path(files[name]).read_bytes() for name in sorted(files))).hexdigest()


def dump_cubin(compiled: CompiledKernel, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.kernel)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} cannot read {compiled.name}: {done.stderr.strip()}")
    return done.stdout


def build_launcher(compiled: CompiledKernel) -> None:
    """Triton 3.6 runs a C compiler for each list of argument types. This caches the result for `bind`."""
    from triton.backends.nvidia import driver

    if compiled.metadata.target.backend == "cuda" and hasattr(driver, "make_launcher"):
        driver.CudaLauncher(compiled.src, compiled.metadata)


def bind(compiled: CompiledKernel, constant: object) -> Start:
    """Load `compiled` on the current GPU."""
    run, metadata = compiled.run, compiled.packed_metadata

    def start(grid: tuple[int, int], stream: int, arguments: tuple[Any, ...]) -> None:
        # Holds `compiled` itself: from Triton 3.8 on, dropping it unloads the module.
        run(grid[0], grid[1], 1, stream, compiled.function, metadata, None, None, None, *arguments, constant)

    return start


def stream_getter() -> Callable[[], int]:
    """A function that gives the current stream of the GPU that is current now."""
    return functools.partial(triton.runtime.driver.active.get_current_stream, torch.cuda.current_device())
