"""Launches that are worked out once and then started on other tensors, which saves most of the host time."""

import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from briskmoe.checks.sizes import cdiv, round_up
from briskmoe.kernels.operands import Batch, Block, Launcher, Layer
from briskmoe.kernels.runtime.compiler import stream_getter
from briskmoe.kernels.runtime.launch import Launch, recording

_ALIGNMENT = 512  # as PyTorch's allocator gives


class Replay:
    """Stands for a call that did nothing but allocate and launch.

    `launches` were recorded on `given`: meta tensors, each with a storage of its own. Their other tensors
    are scratch, and are cut from one allocation of at least `scratch_bytes`. Arguments are picked from one
    list: the given addresses, scratch, constants, then tuples.
    """

    def __init__(
        self, launches: Sequence[Launch], given: Sequence[torch.Tensor | None], scratch_bytes: int
    ) -> None:
        leaves = [leaf for launch in launches for argument in launch.arguments for leaf in _leaves(argument)]
        tensors = [tensor for tensor in given if tensor is not None]
        storages = {_storage_of(tensor): tensor for tensor in tensors}
        scratch = {_storage_of(t): t for t in leaves if torch.is_tensor(t) and _storage_of(t) not in storages}
        sizes = (round_up(each.untyped_storage().nbytes(), _ALIGNMENT) for each in scratch.values())
        *self._offsets, end = itertools.accumulate(sizes, initial=0)
        self._scratch_items = cdiv(max(end, scratch_bytes), tensors[0].itemsize)  # quicker without a dtype
        self._present = itemgetter(*(at for at, tensor in enumerate(given) if tensor is not None))
        self._stream = stream_getter()
        self._constants = list(dict.fromkeys(leaf for leaf in leaves if not torch.is_tensor(leaf)))
        self._tuples: list[Callable[[list[Any]], Any]] = []
        addresses = [*storages, *scratch]

        def place_of(value: Any) -> int:
            if isinstance(value, tuple):
                self._tuples.append(itemgetter(*map(place_of, value)))
                return len(addresses) + len(self._constants) + len(self._tuples) - 1
            if torch.is_tensor(value):
                return addresses.index(_storage_of(value))
            return len(addresses) + self._constants.index(value)

        self._starts = [
            (launch.load(), launch.grid, itemgetter(*map(place_of, launch.arguments))) for launch in launches
        ]

    def __call__(self, given: tuple[Any, ...]) -> None:
        """`given` has the shapes and dtypes that were recorded, and is on the current GPU."""
        values: list[Any] = [*map(torch.Tensor.data_ptr, self._present(given))]
        if self._offsets:
            scratch = given[0].new_empty(self._scratch_items)
            values += map(scratch.data_ptr().__add__, self._offsets)
        values += self._constants
        for pick in self._tuples:
            values.append(pick(values))
        stream = self._stream()
        for start, grid, pick in self._starts:
            start(grid, stream, pick(values))


class _OnlyAllocating(TorchFunctionMode):
    """Notes any PyTorch work that a replay would leave out, and slices, whose offsets it would lose."""

    holds = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and function not in (torch.Tensor.new_empty, torch.Tensor.view):
            self.holds = False
        return result


def replay_of(launcher: Launcher, layer: Layer | Block, batch: Batch, scratch_bytes: int) -> Replay | None:
    """From meta tensors, `launcher` as a function of `batch + layer.tensors()`, if it only launches."""
    with recording() as launches, _OnlyAllocating() as watch:
        launcher(layer, batch)
    return Replay(launches, batch + layer.tensors(), scratch_bytes) if watch.holds else None


def _leaves(argument: Any) -> tuple[Any, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def _storage_of(tensor: torch.Tensor) -> int:
    """Meta tensors have no address, and a view may have another dtype."""
    return id(tensor.untyped_storage())
