"""AITER's preshuffled layouts, each beside its inverse. Everything here works on bytes."""

import weakref
from collections.abc import Iterable

import torch

from briskmoe.formats.elements import pack_nibbles, unpack_nibbles

TILE_ROWS = 16
TILE_BYTES = 16
INT4_WORD_TILE = 32  # values in a tile row of the uint32 INT4 layout
SCALE_TILE_ROWS = 32
SCALE_TILE_COLUMNS = 8
SCALE_ROW_PADDING = 256

# Which of eight consecutive INT4 values each nibble holds, lowest nibble first.
WORD_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
BYTE_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)

# What `shuffle_weight` has made. Views, `.data` and `Parameter` lose a tensor's mark, but keep its memory.
shuffled_memory: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous uint8 form. The view comes first where it can, as sub-byte types cannot be copied."""
    if tensor.element_size() == 1:
        return tensor.view(torch.uint8).contiguous()
    return tensor.contiguous().view(torch.uint8)


def _reorder(data: torch.Tensor, axes: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    moved = data.reshape(axes).permute(order)
    return moved.clone(memory_format=torch.contiguous_format).view(data.shape)


def tile(data: torch.Tensor, width: int = TILE_BYTES) -> torch.Tensor:
    """Stores each `[N, K]` matrix as consecutive tiles of 16 rows by `width` bytes."""
    return _reorder(data, (-1, TILE_ROWS, data.shape[-1] // width, width), (0, 2, 1, 3))


def untile(data: torch.Tensor, width: int = TILE_BYTES) -> torch.Tensor:
    return _reorder(data, (-1, data.shape[-1] // width, TILE_ROWS, width), (0, 2, 1, 3))


def interleave_gate(data: torch.Tensor) -> torch.Tensor:
    """Alternates 16 gate rows with 16 up rows in `[E, N, K]`."""
    return _reorder(data, (len(data), 2, -1, TILE_ROWS * data.shape[-1]), (0, 2, 1, 3))


def separate_gate(data: torch.Tensor) -> torch.Tensor:
    return _reorder(data, (len(data), -1, 2, TILE_ROWS * data.shape[-1]), (0, 2, 1, 3))


def tile_scales(data: torch.Tensor) -> torch.Tensor:
    """Stores 2-D e8m0 scales, already padded, as tiles of 32 rows by 8 columns."""
    return _reorder(data, (-1, 2, 16, data.shape[-1] // SCALE_TILE_COLUMNS, 2, 4), (0, 3, 5, 2, 4, 1))


def untile_scales(data: torch.Tensor) -> torch.Tensor:
    return _reorder(data, (-1, data.shape[-1] // SCALE_TILE_COLUMNS, 4, 16, 2, 2), (0, 5, 3, 1, 4, 2))


def _pick(values: torch.Tensor, order: Iterable[int]) -> torch.Tensor:
    eights = values.unflatten(-1, (-1, 8))
    return torch.stack([eights[..., place] for place in order], -1).flatten(-2)


def order_nibbles(values: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """Packs the low four bits of each byte, every eight of them in `order`."""
    return pack_nibbles(_pick(values & 0xF, order))


def restore_nibbles(packed: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return _pick(unpack_nibbles(packed), map(order.index, range(8)))
