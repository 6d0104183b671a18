"""Each maker's INT4 layout, as ours: [N, K/2] bytes, the even column low, and [N, groups] zero points."""

import torch

from briskmoe.formats.elements import pack_nibbles
from briskmoe.formats.words import unpack_words

# These store [K, N], and their scales and zero points as [groups, N].
TRANSPOSED = ("awq", "autogptq", "gptqmodel", "gptq_v2")


def code_dtypes(packing: str) -> tuple[torch.dtype, ...]:
    """compressed-tensors leaves one value in each int8 where the activations are FP8."""
    return {"signed": (torch.int8,), "compressed-tensors": (torch.int32, torch.int8)}.get(
        packing, (torch.int32,)
    )


def plain_codes(stored: torch.Tensor, packing: str) -> torch.Tensor:
    if packing == "signed":  # two's complement; flipping the top bit adds 8
        return stored.view(torch.uint8) ^ 0x88
    if packing == "awq":
        return pack_nibbles(unpack_words(stored, 1, awq=True).T)
    return _bytes(stored.T if packing in TRANSPOSED else stored)


def plain_zero_points(words: torch.Tensor, packing: str) -> torch.Tensor:
    """`words` is [groups, N/8]. GPTQ's first version stores one less, and its makers differ on a zero."""
    if packing == "gptqmodel":  # it subtracts from whole words, so a zero borrows from its neighbour
        words = words + 0x11111111
    nibbles = unpack_words(words, 1, awq=packing == "awq").T
    return (nibbles + 1) & 15 if packing == "autogptq" else nibbles


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
