"""Sums slots' results that are stored as INT8.

They take the first half of a 16-bit row, as steps plus 128. Each 32 columns are a group, with the exponent
of its largest value: bit i of that replaces the lowest bit of the group's word i. An exponent of 0 marks a
group that outliers keep in bf16. Its even pairs of values are then in the first half of the row, and its odd
pairs in the second.
"""

import triton
import triton.language as tl

from briskmoe.kernels.common.ptx import keep_order

FRACTION_BITS = tl.constexpr(6)  # a code counts steps of 2^(exponent - this)


@triton.jit
def _plus_2_to_the_15(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """One byte of each word, placed in a float32's mantissa. Converting an integer is slower."""
    text: tl.constexpr = "prmt.b32 $0, $1, 0x47000000, $2;"
    return tl.inline_asm_elementwise(
        text, "=f,r,r", [words, 0x7404 + 16 * BYTE], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _words_of(results: tl.tensor, row: tl.tensor, first_column: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Addresses and their mask, as [group, word]. A negative row has none."""
    word = first_column // 4 + 8 * tl.arange(0, S.width // 32)[:, None] + tl.arange(0, 8)[None, :]
    address = results.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * (S.columns // 2) + word
    return address, (row >= 0) & (word < S.columns // 4)


@triton.jit
def _add_wide(sums: tl.tuple, words: tl.tuple, weight: tl.tensor, S: tl.constexpr) -> tl.tuple:
    even = tl.load(words[0], words[1], 1)
    is_wide = tl.sum(even & 1, 1, keep_dims=True) == 0
    pairs, added = (even, tl.load(words[0] + S.columns // 4, is_wide, 0)), ()
    for column in tl.static_range(4):
        value = (pairs[column // 2] >> column % 2 * 16 << 16).to(tl.float32, bitcast=True)
        added += (tl.where(is_wide, sums[column] + value * weight, sums[column]),)
    return added


@triton.jit
def sum_int8(
    results: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    held: tl.tuple,
    first_column: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """`S.width` columns of a token's sum. `held` has the values of its `positions` and `weights`."""
    rows, factors = held
    loaded = ()
    for choice in tl.static_range(len(rows)):
        address, mask = _words_of(results, rows[choice], first_column, S)
        # Absent words have an exponent that is not 0.
        loaded += (tl.load(address, mask, 1, eviction_policy="evict_first" if S.discards else ""),)
    keep_order()  # or ptxas puts off some loads, to save registers
    zeros = tl.zeros([S.width // 32, 8], tl.float32)
    sums = zeros, zeros, zeros, zeros  # for each byte of a word
    wide = tl.zeros([S.width // 32, 1], tl.int32)  # a bit for each choice, which distant choices share
    for choice in tl.static_range(len(rows)):
        exponent = tl.sum((loaded[choice] & 1) << tl.arange(0, 8)[None, :], 1, keep_dims=True)
        wide |= tl.where(exponent == 0, 1 << choice % 31, 0)
        step = (tl.maximum(exponent - FRACTION_BITS, 0) << 23).to(tl.float32, bitcast=True) * factors[choice]
        added = ()
        for byte in tl.static_range(4):
            # A word's first code is taken midway between the two that its lost bit told apart.
            code = _plus_2_to_the_15(loaded[choice] if byte else loaded[choice] & ~1, byte)
            added += (sums[byte] + (code - (2.0**15 + (128 if byte else 127.5))) * step,)
        sums = added
    wide_choices = tl.reduce(wide, None, _either)
    if wide_choices != 0:
        for slot in range(S.top_k):
            if wide_choices >> slot % 31 & 1:
                weight = tl.load(weights + slot) if S.weighted else 1.0
                sums = _add_wide(
                    sums, _words_of(results, tl.load(positions + slot), first_column, S), weight, S
                )
    return tl.reshape(tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3])), [S.width])
