"""AITER's preshuffled layouts, and the views that undo them, as `strided.spec_of` takes those."""

import weakref

import torch

from briskmoe.formats.elements import pack_nibbles

TILE_ROWS = 16
TILE_BYTES = 16
INT4_WORD_TILE = 32  # values in a tile row of the uint32 INT4 layout
SCALE_TILE_ROWS = 32
SCALE_TILE_COLUMNS = 8
SCALE_ROW_PADDING = 256

# For `order_nibbles`. A word holds values 0, 2, 4, 6, 1, 3, 5, 7; four bytes hold 0, 4, 1, 5, 2, 6, 3, 7.
WORD_ORDER, BYTE_ORDER = 2, 4

# What `shuffle_weight` has made. Views, `.data` and `Parameter` lose a tensor's mark, but keep its memory.
shuffled_memory: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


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


def untiled(tiles: torch.Tensor, width: int, halves: int = 1, interleaved: bool = False) -> torch.Tensor:
    """`[E, N, K]` as [E, half, tile, row, tile, item]."""
    view = tiles.view(len(tiles), -1, tiles.shape[2] // width, TILE_ROWS, width).transpose(2, 3)
    return view.unflatten(1, (-1, 2)).transpose(1, 2) if interleaved else view.unflatten(1, (halves, -1))


def interleave_gate(data: torch.Tensor) -> torch.Tensor:
    """Alternates 16 gate rows with 16 up rows in `[E, N, K]`."""
    return _reorder(data, (len(data), 2, -1, TILE_ROWS * data.shape[-1]), (0, 2, 1, 3))


def tile_scales(data: torch.Tensor) -> torch.Tensor:
    """Stores 2-D e8m0 scales, already padded, as tiles of 32 rows by 8 columns."""
    return _reorder(data, (-1, 2, 16, data.shape[-1] // SCALE_TILE_COLUMNS, 2, 4), (0, 3, 5, 2, 4, 1))


def untiled_scales(tiles: torch.Tensor, halves: int, interleaved: bool) -> torch.Tensor:
    """`[E, N, groups]` as [E, half, tile, 2, 16, tile, 2, 4]. Interleaved halves take the first 2's place."""
    view = tiles.view(len(tiles), -1, tiles.shape[2] // SCALE_TILE_COLUMNS, 4, 16, 2, 2)
    view = view.permute(0, 1, 6, 4, 2, 5, 3)
    return view.transpose(1, 2).unsqueeze(3) if interleaved else view.unflatten(1, (halves, -1))


def order_nibbles(values: torch.Tensor, rows: int) -> torch.Tensor:
    """Packs the low four bits of each byte. Every eight are transposed into a matrix of that many rows."""
    return pack_nibbles((values & 0xF).unflatten(-1, (-1, 8 // rows, rows)).mT.flatten(-3))
