"""How each maker packs integer weights and zero points, and the way from there to the plain layout."""

from dataclasses import dataclass
from typing import Literal

import torch

from briskmoe.formats.elements import pack_nibbles
from briskmoe.formats.words import unpack_words


class MatrixFault(Exception):
    """Completes a sentence whose subject is the matrix."""


@dataclass(frozen=True)
class Packing:
    """An int32 holds 8 or 4 values, the first in its lowest bits. Zero points always run along N."""

    transposed: bool = False  # weights are [K, N], and scales and zero points [groups, N]
    along_rows: bool = False  # a word holds neighbours along N, not K
    evens_first: bool = False  # AWQ's order within a word
    signed: bool = False  # two's complement, not an offset of half the range
    nibbles_in_int8: bool = False  # elsewhere an int8 holds one value
    # GPTQ's first version stores zero points less 1. From whole words, a zero borrows from its neighbour.
    subtracts_from: Literal["values", "words", None] = None

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return (torch.int8,) if self.nibbles_in_int8 else (torch.int32, torch.int8, torch.uint8)


PLAIN = Packing()
AWQ = Packing(transposed=True, along_rows=True, evens_first=True)
AUTOGPTQ = Packing(transposed=True, subtracts_from="values")
GPTQMODEL = Packing(transposed=True, subtracts_from="words")
GPTQ_V2 = Packing(transposed=True)
W4AFP8 = Packing(signed=True, nibbles_in_int8=True)


def plain_codes(stored: torch.Tensor, bits: int, packing: Packing) -> torch.Tensor:
    """[N, K/2] uint8 for 4 bits, and [N, K] int8 for 8."""
    stored = stored.T if packing.transposed else stored
    if stored.dtype != torch.int32 and not packing.nibbles_in_int8:
        return stored if bits == 8 and stored.dtype == torch.int8 else _plain(_unsigned(stored, bits), bits)
    if packing.along_rows or packing.evens_first:
        return _plain(_unpacked(stored, 0 if packing.along_rows else 1, bits, packing), bits)
    codes = stored.flatten().contiguous().view(torch.uint8).view(len(stored), -1)
    if bits == 4:
        return codes ^ 0x88 if packing.signed else codes
    return (codes if packing.signed else codes ^ 0x80).view(torch.int8)


def zero_points(stored: torch.Tensor, bits: int, packing: Packing) -> torch.Tensor:
    """The result is uint8, in which half the range stands for zero."""
    if stored.dim() > 2 or not stored.numel():
        raise MatrixFault(f"has zero points of shape {list(stored.shape)}; expected one for each scale")
    if stored.dtype != torch.int32 or not stored.dim():
        return _unsigned(stored, bits)
    stored = stored.reshape(len(stored), -1)
    if packing.subtracts_from == "words":
        stored = stored + (0x11111111 if bits == 4 else 0x01010101)
    values = _unpacked(stored, 0, bits, packing)
    return (values + 1) & (1 << bits) - 1 if packing.subtracts_from == "values" else values


def _unpacked(words: torch.Tensor, axis: int, bits: int, packing: Packing) -> torch.Tensor:
    if bits == 4:
        values = unpack_words(words, axis, packing.evens_first)
    else:
        lines = words.movedim(axis, 1)
        values = lines.flatten().contiguous().view(torch.uint8).view(len(lines), -1).movedim(1, axis)
    return values ^ 1 << bits - 1 if packing.signed else values


def _unsigned(values: torch.Tensor, bits: int) -> torch.Tensor:
    shifted = values.short() + (1 << bits - 1) * values.is_signed()
    if values.is_floating_point() or shifted.min() < 0 or shifted.max() >= 1 << bits:
        raise MatrixFault(f"has {values.dtype} values that are not INT{bits}")
    return shifted.to(torch.uint8)


def _plain(unsigned: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 4 and unsigned.shape[1] % 2:
        raise MatrixFault(f"has {unsigned.shape[1]} columns; expected an even number")
    return pack_nibbles(unsigned) if bits == 4 else (unsigned ^ 0x80).view(torch.int8)
