"""Sums slots' results that are stored as INT8.

They take the first half of a 16-bit row, as steps plus 128. Each 32 columns are a group, with the exponent
of its largest value: bit i of that replaces the lowest bit of the group's word i. An exponent of 0 marks a
group that outliers keep in bf16. Its even pairs of values are then in the first half of the row, and its odd
pairs in the second.
"""

import triton
import triton.language as tl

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
def sum_int8(
    results: tl.tensor, rows: tl.tuple, weights: tl.tuple, first_column: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """`S.width` columns of the weighted sum of `rows`, of which negative ones are left out."""
    bit = tl.arange(0, 8)[None, :]
    word = first_column // 4 + 8 * tl.arange(0, S.width // 32)[:, None] + bit
    words = results.to(tl.pointer_type(tl.int32)) + word
    addresses, masks, loaded = (), (), ()
    for choice in tl.static_range(len(rows)):
        addresses += (words + rows[choice].to(tl.int64) * (S.columns // 2),)
        masks += ((rows[choice] >= 0) & (word < S.columns // 4),)
        loaded += (tl.load(addresses[choice], masks[choice], 1),)
    zeros = tl.zeros(word.shape, tl.float32)
    sums = zeros, zeros, zeros, zeros  # for each byte of a word
    wide = tl.zeros([S.width // 32, 1], tl.int32)  # a bit for each choice, which distant choices share
    for choice in tl.static_range(len(rows)):
        exponent = tl.sum((loaded[choice] & 1) << bit, 1, keep_dims=True)
        wide |= tl.where(exponent == 0, 1 << choice % 31, 0)
        step = (tl.maximum(exponent - FRACTION_BITS, 0) << 23).to(tl.float32, bitcast=True)
        step = tl.where(rows[choice] >= 0, step * weights[choice], 0.0)
        added = ()
        for byte in tl.static_range(4):
            # A first code is taken midway between the two that its lost bit told apart.
            code = _plus_2_to_the_15(loaded[choice] if byte else loaded[choice] & ~1, byte) - (
                2.0**15 + (128 if byte else 127.5)
            )
            added += (sums[byte] + code * step,)
        sums = added
    wide = tl.reduce(wide, None, _either)
    for choice in tl.static_range(len(rows)):
        if wide >> choice % 31 & 1:
            # Loaded again, or every program would keep registers for this.
            low = tl.load(addresses[choice], masks[choice], 1, cache_modifier=".cg")
            is_wide = tl.sum(low & 1, 1, keep_dims=True) == 0
            high = tl.load(addresses[choice] + S.columns // 4, is_wide, 0)
            low, with_wide = tl.where(is_wide, low, 0), ()
            for byte in tl.static_range(4):
                value = ((low, high)[byte // 2] >> byte % 2 * 16 << 16).to(tl.float32, bitcast=True)
                with_wide += (sums[byte] + value * weights[choice],)
            sums = with_wide
    return tl.reshape(tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3])), [S.width])
