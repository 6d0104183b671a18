"""Where a checkpoint's files lie: in a folder, or at one commit of a Hugging Face Hub repository."""

import json
import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from briskmoe.checkpoints.staging import recover
from briskmoe.plans.files import read_bytes

Source = str | os.PathLike[str]
Settings = dict[str, Any]

CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MAX_JSON_BYTES = 256 << 20  # the index of a large model takes tens of megabytes


class Files(ABC):
    name: str

    @abstractmethod
    def path(self, file: str) -> Path | None:
        """None if there is no such file."""

    def unindexed_weights(self) -> list[str]:
        """The safetensors files that can be found without being named."""
        return []

    def read_json(self, file: str) -> Settings | None:
        """The object in `file`, or None if there is no such file."""
        path = self.path(file)
        if path is None:
            return None
        data = read_bytes(path, _MAX_JSON_BYTES)
        try:
            content = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
        return content


class Folder(Files):
    def __init__(self, folder: Path) -> None:
        self.name = os.fspath(folder)
        self._folder = folder

    def path(self, file: str) -> Path | None:
        path = self._folder / file
        return path if path.exists() and not path.is_dir() else None  # --config may name a pipe

    def unindexed_weights(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("[!.]*.safetensors"))


class HubCommit(Files):
    """Each file is asked for once, and all at the commit that `revision` named when the first one was."""

    def __init__(self, hub_id: str, revision: str | None) -> None:
        self.name = hub_id
        self._revision = revision
        self._paths: dict[str, Path | None] = {}
        if config := self.path(CONFIG):
            self._revision = config.parent.name  # the cache keeps a file at snapshots/COMMIT/FILE

    def path(self, file: str) -> Path | None:
        if file not in self._paths:
            self._paths[file] = self._download(file)
        return self._paths[file]

    def _download(self, file: str) -> Path | None:
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise ValueError(
                f"source: {self.name!r} is not a folder, and a Hub id needs huggingface-hub (the hub extra)"
            ) from None
        try:
            return Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.RevisionNotFoundError:
            raise ValueError(
                f"revision: got {self._revision!r}; expected a branch, tag or commit of {self.name!r}"
            ) from None
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if file == CONFIG:
                raise ValueError(
                    f"source: {self.name!r} is not a folder, and the Hub did not serve it: {error}"
                ) from None
            # Offline, a file that the repository lacks looks like one that was never cached.
            is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and (file.endswith(".json") or not is_uncached):
                return None
            raise ValueError(f"source: cannot fetch {file} of {self.name!r}: {error}") from None


def open_source(source: Source, revision: str | None = None) -> Files:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source: got {type(source).__name__}; expected a folder or a Hub id")
    if not isinstance(revision, str | None):
        raise TypeError(f"revision: got {type(revision).__name__}; expected a branch, tag or commit")
    folder = Path(os.path.expanduser(source))
    if os.fspath(source) and folder.is_dir():
        if revision is not None:
            raise ValueError(
                f"revision: got {revision!r} with the folder {folder}; expected it with a Hub id"
            )
        recover(folder)
        return Folder(folder)
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not folder.exists():
        return HubCommit(source, revision)
    raise ValueError(
        f"source: {os.fspath(source)!r} is not a folder; "
        "expected the folder that holds config.json, or a Hub id such as 'owner/name'"
    )
