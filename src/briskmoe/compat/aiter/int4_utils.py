"""The two steps that turn shuffled INT4 values into the words of the FP8 × INT4 scheme."""

import torch

from briskmoe.checks.arguments import check_tensor
from briskmoe.compat.aiter import _layouts as layouts
from briskmoe.compat.aiter._arguments import check_multiples
from briskmoe.formats.elements import pack_nibbles, unpack_nibbles

__all__ = ["convert_int8_to_uint32_int4", "rearrange_4bit_elements"]


def convert_int8_to_uint32_int4(tensor: torch.Tensor) -> torch.Tensor:
    """Packs each eight values into a word, the first in the lowest nibble."""
    check_multiples("tensor", check_tensor("tensor", tensor, (torch.int8,)), 8)
    return pack_nibbles(layouts.as_bytes(tensor) & 0xF).view(torch.uint32)


def rearrange_4bit_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Moves the even nibbles of each word to its low half and the odd ones to its high half."""
    words = layouts.as_bytes(check_tensor("tensor", tensor, (torch.uint32, torch.int32)))
    return layouts.order_nibbles(unpack_nibbles(words), layouts.WORD_ORDER).view(torch.uint32)
