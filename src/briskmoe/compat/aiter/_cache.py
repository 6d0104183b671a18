"""Packed copies of the caller's weights: made on first use, renewed after a write, freed with the originals.

An entry belongs to the memory of its tensors rather than to their Python objects, because servers pass a
new view of the same weights on every call.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from briskmoe.calls.dispatch import capturing
from briskmoe.compat.aiter._layouts import as_bytes
from briskmoe.experts import Experts
from briskmoe.linear import LinearWeight

Packed = TypeVar("Packed", Experts, LinearWeight)

_CHECKSUM_WORDS = 512
_SLOW_CHECKSUM_BYTES = 16 << 20


@dataclass
class _Entry:
    packed: Any
    watchers: list[weakref.ref[torch.UntypedStorage]]  # each drops the entry when its storage is freed
    versions: list[tuple[int, int]] | None  # None once invalidated
    checksums: list[torch.Tensor]


_entries: dict[Hashable, _Entry] = {}
_packing = threading.Lock()


def packed_copy(
    kind: type[Packed],
    sources: Sequence[torch.Tensor],
    layout: Hashable,
    convert: Callable[[], dict[str, Any]],
) -> Packed:
    """The copy of `sources` as read under `layout`. `convert` gives the arguments of `from_quantized`."""
    key = (
        layout,
        *[(id(t.untyped_storage()), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in sources],
    )
    versions = [(0 if t.is_inference() else t._version, t.data_ptr()) for t in sources]
    unwatched = [t for t in sources if _needs_checksum(t)]
    # A capture can neither wait for a checksum nor pack.
    checksums = None if unwatched and capturing(sources[0]) else [_checksum(t) for t in unwatched]
    entry = _entries.get(key)
    if entry is None or not _is_current(entry, versions, checksums):
        if checksums is None or capturing(sources[0]):
            raise RuntimeError(
                "these weights are new or have changed, and cannot be repacked while a CUDA graph is being "
                "captured; make the same call once before the capture"
            )
        with _packing:
            entry = _entries.get(key)
            if entry is None:
                _warn_if_slow(unwatched)
                packed = kind.from_quantized(**convert())
                watchers = [
                    weakref.ref(t.untyped_storage(), lambda _: _entries.pop(key, None)) for t in sources
                ]
                entry = _entries[key] = _Entry(packed, watchers, versions, checksums)
            elif not _is_current(entry, versions, checksums):
                _reload(entry.packed, convert())
                entry.versions, entry.checksums = versions, checksums
    return entry.packed


def invalidate_cache() -> None:
    """Makes the next call on any weights repack them, in place.

    Needed on a GPU after writes that PyTorch does not count: through `.data`, or by a kernel of your own.
    """
    for entry in list(_entries.values()):
        entry.versions = None


def _reload(packed: Experts | LinearWeight, arguments: dict[str, Any]) -> None:
    """Keeps the addresses, which captured graphs hold."""
    try:
        packed.load_state_dict({name: value for name, value in arguments.items() if name != "format"})
    except RuntimeError as error:
        heading, _, reason = str(error).partition("\n\t")
        if "state_dict" not in heading:
            raise
        raise ValueError(reason) from None  # what the first call would have raised for these values


def _is_current(entry: _Entry, versions: list[tuple[int, int]], checksums: list[torch.Tensor] | None) -> bool:
    if entry.versions != versions:
        return False
    if checksums is None:
        return True
    return len(checksums) == len(entry.checksums) and all(map(torch.equal, checksums, entry.checksums))


def _needs_checksum(tensor: torch.Tensor) -> bool:
    """Inference tensors have no version counter. CPU tensors can be read without waiting for a device."""
    return tensor.is_cpu or (tensor.is_inference() and not tensor.is_meta)


def _warn_if_slow(unwatched: list[torch.Tensor]) -> None:
    if sum(tensor.nbytes for tensor in unwatched if tensor.is_cuda) >= _SLOW_CHECKSUM_BYTES:
        warnings.warn(
            "these weights are inference tensors, so every eager call reads all of them to notice updates; "
            "make them, and any .view(dtype) of them, outside torch.inference_mode(), or use to_experts",
            stacklevel=1,
        )


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Sums along both axes of the words, so that values which only change places show as well."""
    data = as_bytes(tensor.detach()).flatten()
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _CHECKSUM_WORDS)
    words = data[:whole].view(torch.int64).view(whole // (8 * _CHECKSUM_WORDS), _CHECKSUM_WORDS)
    return torch.cat([words.sum(0), words.sum(1), data[whole:]])
