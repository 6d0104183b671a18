"""The files of a checkpoint, in a folder or on the Hugging Face Hub. Only JSON and safetensors are opened."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

Source = str | os.PathLike[str]

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PLAIN_FILE_NAME = re.compile(r"[^/\\:\0]+\.safetensors")
_LFS_POINTER = b"version https://git-lfs"
# Pages of a mapped file count as resident memory until it is unmapped.
_BYTES_BETWEEN_UNMAPS = 8 << 20


class Checkpoint:
    """Tensors by name. A file is fetched and opened when one of its tensors is first asked for."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source: got {type(source).__name__}; expected a folder or a Hub id")
        self.source = os.fspath(source)
        self._folder = _local_folder(source)
        self._open_files: dict[str, Any] = {}
        self._mapped_bytes = 0
        config = self.read_json("config.json")
        if config is None:
            raise ValueError(f"{self.source} has no config.json; expected a Hugging Face checkpoint")
        self.config = config
        self.files = self._list_tensors()  # tensor name -> file name

    def read_json(self, file: str) -> dict[str, Any] | None:
        """The object in `file`, or None if the checkpoint has no such file."""
        path = self._path(file)
        if path is None:
            return None
        data = path.read_bytes()
        try:
            content = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
        return content

    def tensor(self, name: str) -> torch.Tensor:
        """A view of the mapped file: only the pages that the caller touches are read."""
        file = self.files[name]
        try:
            return self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{self.source}: cannot read {name} from {file}: {error}") from None

    def note_copied(self, size: int) -> None:
        """Says that `size` mapped bytes have been copied out, so that their pages can be let go."""
        self._mapped_bytes += size
        if self._mapped_bytes >= _BYTES_BETWEEN_UNMAPS:
            self._open_files.clear()
            self._mapped_bytes = 0

    def _list_tensors(self) -> dict[str, str]:
        index = self.read_json(_INDEX)
        if index is not None:
            return self._check_index(index)
        if self._path(_SINGLE):
            files = [_SINGLE]
        else:
            files = (
                sorted(path.name for path in self._folder.glob("[!.]*.safetensors")) if self._folder else []
            )
        if not files:
            raise ValueError(
                f"{self.source} has no safetensors files; expected {_SINGLE} or {_INDEX} "
                "(.bin and .pt files are pickles, which are never opened)"
            )
        found: dict[str, str] = {}
        for file in files:
            for name in self._open(file).keys():  # noqa: SIM118 (not a dict)
                if found.setdefault(name, file) != file:
                    raise ValueError(
                        f"{self.source}: {name} is in both {found[name]} and {file}; expected it in one"
                    )
        return found

    def _check_index(self, index: dict[str, Any]) -> dict[str, str]:
        files = index.get("weight_map")
        if not isinstance(files, dict):
            raise ValueError(
                f"{self.source}: {_INDEX} has no weight_map; expected tensor names and their files"
            )
        for name, file in files.items():
            if not (isinstance(file, str) and _PLAIN_FILE_NAME.fullmatch(file)):
                raise ValueError(
                    f"{self.source}: {_INDEX} puts {name} in {file!r}; "
                    "expected the name of a .safetensors file in the same folder, not outside it"
                )
        return files

    def _open(self, file: str) -> Any:
        if file not in self._open_files:
            path = self._path(file)
            if path is None:
                raise ValueError(f"{self.source}: {file} is missing, though {_INDEX} names it")
            try:
                self._open_files[file] = safe_open(path, framework="pt")
            except SafetensorError as error:
                with path.open("rb") as stream:
                    if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                        raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull`") from None
                raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
        return self._open_files[file]

    def _path(self, file: str) -> Path | None:
        if self._folder is None:
            return _download(self.source, file)
        path = self._folder / file
        return path if path.is_file() else None


def _local_folder(source: Source) -> Path | None:
    """None means a Hub id."""
    folder = Path(os.path.expanduser(source))
    if os.fspath(source) and folder.is_dir():
        return folder
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not folder.exists():
        return None
    raise ValueError(
        f"source: {os.fspath(source)!r} is not a folder; "
        "expected the folder that holds config.json, or a Hub id such as 'owner/name'"
    )


def _download(hub_id: str, file: str) -> Path | None:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ValueError(
            f"source: {hub_id!r} is not a folder, and a Hub id needs huggingface-hub (the hub extra)"
        ) from None
    try:
        return Path(hf_hub_download(hub_id, file))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        # Offline, a file that the repository lacks looks like one that was never cached.
        if isinstance(error, errors.EntryNotFoundError) and file != "config.json":
            if isinstance(error, errors.LocalEntryNotFoundError) and file.endswith(".safetensors"):
                raise ValueError(f"source: cannot fetch {file} of {hub_id!r}: {error}") from None
            return None
        raise ValueError(
            f"source: {hub_id!r} is not a folder, and the Hub did not serve it: {error}"
        ) from None
