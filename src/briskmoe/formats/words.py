"""INT4 values, between the words in which checkpoints and engines hold them and one value in each byte."""

import torch

from briskmoe.formats.elements import pack_nibbles, unpack_nibbles


def unpack_words(words: torch.Tensor, axis: int, awq: bool) -> torch.Tensor:
    """Words of any integer dtype, each with consecutive values along `axis`, the first in its low nibble.

    AWQ puts the four even values of a word before the odd ones.
    """
    values = unpack_nibbles(words.movedim(axis, -1).contiguous().flatten().view(torch.uint8))
    if awq:
        values = values.view(-1, 2, 4).mT
    return values.reshape(*words.movedim(axis, -1).shape[:-1], -1).movedim(-1, axis)


def pack_words(values: torch.Tensor, axis: int, awq: bool, dtype: torch.dtype) -> torch.Tensor:
    values = values.movedim(axis, -1)
    in_order = values.reshape(-1, 4, 2).mT if awq else values
    return pack_nibbles(in_order.flatten()).view(dtype).view(*values.shape[:-1], -1).movedim(-1, axis)
