"""Reading, locking and replacing the files that hold tables and bundles."""

import contextlib
import math
import os
import secrets
import zlib
from collections.abc import Mapping
from pathlib import Path

from charset_normalizer import from_bytes
from filelock import BaseFileLock, FileLock

MAX_FILE_BYTES = 8 << 20
# In order of preference. Latin-1 takes any bytes, so notes in another code page do not cost the numbers.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path}: the file is too large; expected at most {limit >> 20} MiB")
    return data


def decode(path: Path, data: bytes) -> tuple[str, str]:
    """The text of a file's bytes, and the encoding in which to write it back."""
    # No threshold: the library's measure of noise is made for prose, and rejects short rows of numbers.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
    if "\0" in str(match):
        raise ValueError(f"{path}: got a binary file, expected text (save a workbook as CSV)")
    return str(match), "utf_8_sig" if match.bom and match.encoding == "utf_8" else match.encoding


def locked(path: Path) -> BaseFileLock:
    """One writer of `path` at a time, of any user. The lock ends with its process."""
    return FileLock(path.resolve().with_name(f".{path.resolve().name}.lock"), mode=0o666)


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Replaces the files in their order, once all are on disk. Each keeps its mode and, if we may, its owner.

    A full disk changes none of them, and readers never see half a file.
    """
    partials = {
        path: path.resolve().with_name(f".{_tag(path)}{secrets.token_hex(4)}.partial") for path in files
    }
    try:
        for path, partial in partials.items():
            partial.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "xb") as file:
                if path.exists():
                    _copy_permissions(path, partial)
                file.write(files[path])
                file.flush()
                os.fsync(file.fileno())  # some file systems report a full disk only now
        for path, partial in partials.items():
            os.replace(partial, path.resolve())
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Those that killed writers of `path` left. The caller holds its lock."""
    for partial in path.resolve().parent.glob(f".{_tag(path)}????????.partial"):
        with contextlib.suppress(PermissionError):  # another user's, in a sticky folder
            partial.unlink(missing_ok=True)


def _tag(path: Path) -> str:
    """The name itself could make the partial file's too long."""
    return f"{zlib.crc32(os.fsencode(path.resolve().name)):08x}"


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(new, -1, status.st_gid)  # a member of the group may do this much
            os.chown(new, status.st_uid, -1)
    new.chmod(status.st_mode & 0o7777)
