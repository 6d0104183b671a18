"""Replaces the checkpoint in a folder with another, whole or not at all.

The new files are written into a hidden folder. Then the old ones step aside, config.json first, and the new
ones move in, config.json last. So a folder that has a config.json holds one whole model, and one that a
killed process left without it can be given its old files back.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

_WORK = ".briskmoe-save"
_CONFIG = "config.json"
_SIDE_FILES = ("hf_quant_config.json", "quant_cfg.json", "quant_config.json", "quantize_config.json")


@contextlib.contextmanager
def staged(folder: Path, variant: str | None = None) -> Iterator[Path]:
    """Gives an empty folder, whose files replace the checkpoint in `folder` if the block ends well."""
    folder.mkdir(parents=True, exist_ok=True)
    work = folder / _WORK
    with _locked(work):
        try:
            _roll_back(folder, work)
            (work / "new").mkdir()
            yield work / "new"
            _swap(folder, work, variant)
        finally:
            _clean_up(folder, work)


def recover(folder: Path) -> None:
    """Gives a folder its checkpoint back, if a save was killed while it moved the files."""
    work = folder / _WORK
    if not (folder / _CONFIG).exists() and work.is_dir():
        with _locked(work):
            _clean_up(folder, work)


def _locked(work: Path) -> FileLock:
    return FileLock(work / "lock")  # it makes the folder, and ends with its process


def _swap(folder: Path, work: Path, variant: str | None) -> None:
    new = [path.name for path in (work / "new").iterdir()]
    for name in new:
        _flush(work / "new" / name)
        if (folder / name).is_file():
            shutil.copymode(folder / name, work / "new" / name)
    old = {name for name in (*new, *_outdated(folder, variant)) if os.path.lexists(folder / name)}
    (work / "names.json").write_text(json.dumps(new))
    _flush(work / "names.json")
    (work / "leaving").mkdir()
    _move(reversed(_config_last(old)), folder, work / "leaving")
    os.replace(work / "leaving", work / "left")
    _move(_config_last(new), work / "new", folder)


def _roll_back(folder: Path, work: Path) -> None:
    """Leaves `work` with only its lock. It may itself be killed and run again."""
    if not (folder / _CONFIG).exists():
        if (work / "left").exists():
            for name in reversed(_config_last(json.loads((work / "names.json").read_text()))):
                (folder / Path(name).name).unlink(missing_ok=True)
            os.replace(work / "left", work / "leaving")
        if (work / "leaving").exists():
            _move(_config_last(os.listdir(work / "leaving")), work / "leaving", folder)
    for name in ("left", "leaving", "new"):
        if (work / name).exists():
            shutil.rmtree(work / name)


def _clean_up(folder: Path, work: Path) -> None:
    _roll_back(folder, work)
    (work / "names.json").unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # another save may be waiting, and have made its lock
        (work / "lock").unlink()
        work.rmdir()


def _outdated(folder: Path, variant: str | None) -> set[str]:
    """Files that a reader would take for part of the new checkpoint."""
    infix = f".{variant}" if variant else ""
    index = f"model.safetensors.index{infix}.json"
    weights = re.compile(rf"model{re.escape(infix)}(-\d+-of-\d+)?\.safetensors")
    listed: set[str] = set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # absent or damaged
        listed = set(json.loads((folder / index).read_bytes())["weight_map"].values())
    names = (path.name for path in folder.glob("*.safetensors"))
    shards = {name for name in names if name in listed or weights.fullmatch(name)}
    return {index, *shards, *(() if variant else _SIDE_FILES)}


def _config_last(names: Iterable[str]) -> list[str]:
    """Weights also come after the index that lists them, so that a reader misses any that are absent."""
    return sorted(names, key=lambda name: (name == _CONFIG, name.endswith(".safetensors"), name))


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        os.replace(source / name, target / name)


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())
