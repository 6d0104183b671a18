"""Sums slots' results that are stored as INT8.

They take the first half of a 16-bit row. Each 32 columns are a group, with the exponent of its largest value:
bit i of that replaces the lowest bit of the group's word i. An exponent of 0 marks a group that outliers keep
in bf16. Its low bytes are then in the first half of the row, and its high bytes in the second.
"""

import triton
import triton.language as tl

FRACTION_BITS = tl.constexpr(6)  # a code counts steps of 2^(exponent - this)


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
        loaded += (tl.load(addresses[choice], masks[choice], 1),)  # zeros, in a group that is not bf16
    zeros = tl.zeros(word.shape, tl.float32)
    sums, least = (zeros, zeros, zeros, zeros), tl.full([S.width // 32, 1], 255, tl.int32)  # for each byte
    for choice in tl.static_range(len(rows)):
        exponent = tl.sum((loaded[choice] & 1) << bit, 1, keep_dims=True)
        least = tl.minimum(least, exponent)
        step = (tl.maximum(exponent - FRACTION_BITS, 0) << 23).to(tl.float32, bitcast=True)
        step *= weights[choice]
        added = ()
        for byte in tl.static_range(4):
            # As the mantissa of a large number, since converting an integer is slow.
            half = loaded[choice] >> byte // 2 * 16
            if byte % 2:
                code = (half & 0xFF00 ^ 0x47008000).to(tl.float32, bitcast=True) - (2.0**15 + 128)
            else:
                code = (half & (255 if byte else 254) ^ 0x4B000080).to(tl.float32, bitcast=True) - (
                    2.0**23 + 128
                )
            added += (sums[byte] + code * step,)
        sums = added
    if tl.min(tl.min(least, 1), 0) == 0:
        for choice in tl.static_range(len(rows)):
            # Loaded again, or every program would keep registers for this.
            low = tl.load(addresses[choice], masks[choice], 1, cache_modifier=".cg")
            is_wide = tl.sum(low & 1, 1, keep_dims=True) == 0
            high = tl.load(addresses[choice] + S.columns // 4, is_wide, 0)
            low, added = tl.where(is_wide, low, 0), ()
            for byte in tl.static_range(4):
                value = (high >> 8 * byte << 24 | (low >> 8 * byte & 255) << 16).to(tl.float32, bitcast=True)
                added += (sums[byte] + value * weights[choice],)
            sums = added
    return tl.reshape(tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3])), [S.width])
