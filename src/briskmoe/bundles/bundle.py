"""One architecture's compiled kernels on disk. Nothing in a bundle says where it lies, so it can be moved."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from briskmoe.kernels.runtime import source_digest
from briskmoe.kernels.runtime.binaries import Binary
from briskmoe.plans.files import locked, read_bytes, write_atomically
from briskmoe.plans.table_file import Row, format_table, read_table, readable

BUNDLE_VERSION = 1
MANIFEST, PLANS = "manifest.json", "plans.csv"
_EARLIER_PLANS = "plans.csv before the last build"  # among the checksums
_KERNEL_FILE = re.compile(r"\w+-[0-9a-f]{24}\.(cubin|hsaco|json)")
_MAX_MANIFEST_BYTES = 64 << 20


@functools.cache
def built_with() -> dict[str, object]:
    """What must be the same where a bundle is built and where it serves."""
    import triton

    return {"version": BUNDLE_VERSION, "triton": triton.__version__, "kernel_source": source_digest()}


@dataclass(frozen=True)
class Bundle:
    folder: Path
    arch: str
    kernels: dict[str, dict[str, Any]]  # by `Launch.key`
    checksums: dict[str, str]  # by file name

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Reads the manifest. Raises ValueError for a stale or damaged one."""
        try:
            manifest = json.loads(read_bytes(folder / MANIFEST, _MAX_MANIFEST_BYTES))
            stale = [
                f"{name} is {manifest[name]} there and {value} here"
                for name, value in built_with().items()
                if manifest[name] != value
            ]
            if not stale:
                return cls(folder, str(manifest["arch"]), dict(manifest["kernels"]), dict(manifest["sha256"]))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise _unusable(folder, f"damaged: {MANIFEST} cannot be read ({error!r})") from None
        raise _unusable(folder, f"stale: {'; '.join(stale)}")

    def files_of(self, key: str) -> dict[str, str]:
        """The paths of a kernel's files by name. Raises ValueError if one is damaged."""
        return {name: str(self._verified(name)) for name in _file_names(key, self.arch)}

    def rows(self) -> list[Row]:
        """The plans that the kernels were built for."""
        return read_table(self._verified(PLANS))

    def _verified(self, name: str) -> Path:
        path = self.folder / name
        if not (name == PLANS or _KERNEL_FILE.fullmatch(name)) or not path.is_file():
            raise _unusable(self.folder, f"damaged: {name} is missing")
        names = (PLANS, _EARLIER_PLANS) if name == PLANS else (name,)
        if _checksum(path.read_bytes()) not in map(self.checksums.get, names):
            raise _unusable(self.folder, f"damaged: {name} does not match its checksum")
        return path


def open_bundles(folder: Path) -> list[Bundle]:
    """The bundles in `folder`, one for each architecture, with every file checked."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: there is no such folder; expected one from `briskmoe prebuild`")
    manifests = [*folder.glob(MANIFEST), *sorted(folder.glob(f"*/{MANIFEST}"))]
    if not manifests:
        raise _unusable(folder, f"damaged or unfinished: it has no {MANIFEST}")
    bundles = [Bundle.open(manifest.parent.resolve()) for manifest in manifests]
    for bundle in bundles:
        bundle.rows()
        for key in bundle.kernels:
            bundle.files_of(key)
    return bundles


def add_to_bundle(
    folder: Path, arch: str, binaries: Mapping[str, Binary], rows: Iterable[Row], *, complete: bool = True
) -> Bundle:
    """What `folder` holds already stays, unless it is stale or damaged.

    `rows` replace its plans only if the build is `complete`, since they may need a kernel that failed.
    A sound bundle is sound after every step: new kernels arrive first, then a manifest that accepts both the
    old plans and the new ones, and then those.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / MANIFEST):
        entries, checksums, old_rows = _sound_contents(folder)
        all_rows = {row.key: row for row in ((*old_rows, *rows) if complete else (*rows, *old_rows))}.values()
        plans = readable(folder / PLANS, format_table(all_rows).encode(), len(all_rows))
        files: dict[str, bytes] = {}
        for key, binary in binaries.items():
            if key not in entries:
                code_name, metadata_name = _file_names(key, arch)
                entries[key] = {"file": code_name, **binary.resources._asdict()}
                files |= {code_name: binary.code, metadata_name: binary.metadata}
        checksums |= {name: _checksum(data) for name, data in (files | {PLANS: plans}).items()}
        manifest = {**built_with(), "arch": arch, "kernels": entries, "sha256": checksums}
        files |= {MANIFEST: json.dumps(manifest, indent=1, sort_keys=True).encode(), PLANS: plans}
        write_atomically({folder / name: data for name, data in files.items()})
        for path in folder.iterdir():  # what an older or a killed build left
            is_ours = _KERNEL_FILE.fullmatch(path.name) or re.fullmatch(r"\.[0-9a-f]{16}\.partial", path.name)
            if is_ours and path.name not in checksums:
                path.unlink(missing_ok=True)
    return Bundle(folder, arch, entries, checksums)


def _sound_contents(folder: Path) -> tuple[dict[str, Any], dict[str, str], list[Row]]:
    entries: dict[str, Any] = {}
    checksums: dict[str, str] = {}
    rows: list[Row] = []
    with contextlib.suppress(FileNotFoundError):
        (folder / MANIFEST).open().close()  # one that we may not read is not damaged, and must stay
    with contextlib.suppress(ValueError):
        bundle = Bundle.open(folder)
        for key, entry in bundle.kernels.items():
            with contextlib.suppress(ValueError):
                checksums |= {name: bundle.checksums[name] for name in bundle.files_of(key)}
                entries[key] = entry
        rows = bundle.rows()
        checksums[_EARLIER_PLANS] = _checksum((folder / PLANS).read_bytes())
    return entries, checksums, rows


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _file_names(key: str, arch: str) -> tuple[str, str]:
    return f"{key}.{'hsaco' if arch.startswith('gfx') else 'cubin'}", f"{key}.json"


def _unusable(folder: Path, why: str) -> ValueError:
    return ValueError(f"{folder}: the bundle is {why}; run `briskmoe prebuild` again")
