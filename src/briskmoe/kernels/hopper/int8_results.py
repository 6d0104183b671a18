"""A consumer's results as INT8, in the format of `common/int8_sum.py`.

A warp holds one group of 32 columns, four to a lane. A lane's own values are tensors of [eight tokens, q,
warp, g], for its even and for its odd token. A "pair" is a word with 16 bits for each of those two. A word of
"flags" has bit 15 - i for the even token of the i-th eight, and bit 31 - i for the odd one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.common.int8_sum import FRACTION_BITS
from briskmoe.kernels.hopper import ptx

_TWICE = gl.constexpr(0x10001)
_SIGNS = gl.constexpr(-0x7FFF8000)
_LEAST_EXPONENT = gl.constexpr(FRACTION_BITS.value + 1)  # whose step is still a normal number
_ROUNDING_EXPONENT = gl.constexpr(23 - FRACTION_BITS.value)
_OVERFLOWING_EXPONENT = gl.constexpr(254 - _ROUNDING_EXPONENT.value)


@gluon.jit
def _by_lane(values: gl.tensor) -> gl.tuple:
    """[tokens, 128] as each of the lane's two tokens' four columns."""
    values = gl.reshape(values, [values.shape[0] // 8, 4, 2, 4, 8, 2, 2])
    tokens = ()
    for_tokens = gl.split(gl.permute(values, (0, 1, 3, 4, 5, 6, 2)))
    for token in gl.static_range(2):
        even, odd = gl.split(for_tokens[token])
        evens, odds = gl.split(even), gl.split(odd)
        tokens += ((evens[0], odds[0], evens[1], odds[1]),)
    return tokens


@gluon.jit
def _index_along(AXIS: gl.constexpr, like: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = like.type.layout
    A: gl.constexpr = 1 if AXIS == 0 else 0  # the three other axes
    B: gl.constexpr = 2 if AXIS <= 1 else 1
    C: gl.constexpr = 2 if AXIS == 3 else 3
    index = gl.arange(0, like.shape[AXIS], gl.SliceLayout(A, gl.SliceLayout(B, gl.SliceLayout(C, LAYOUT))))
    return gl.expand_dims(gl.expand_dims(gl.expand_dims(index, A), B), C)


@gluon.jit
def _bits(value: gl.tensor) -> gl.tensor:
    return value.to(gl.int32, bitcast=True)


@gluon.jit
def _larger_pair(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return ptx.apply("max.u16x2 $0, $1, $2;", a, b, b)


@gluon.jit
def _largest(four: gl.tuple) -> gl.tensor:
    """The bits of the largest magnitude, or of NaN."""
    text: gl.constexpr = "{ .reg .f32 a, b; abs.f32 a, $1; abs.f32 b, $2; max.NaN.f32 $0, a, b; }"
    largest = _bits(four[0])
    for column in gl.static_range(1, 4):
        largest = ptx.apply(text, largest, _bits(four[column]), 0)
    return largest


@gluon.jit
def _as_int8(four: gl.tuple, exponent: gl.tensor, exponent_bit: gl.tensor) -> gl.tensor:
    """`exponent` is in a float32's place. Adding a large number rounds a value into its lowest bits."""
    large = exponent + (_ROUNDING_EXPONENT << 23 | 1 << 22)
    first = 2 * _bits(four[0] + (large + (1 << 23)).to(gl.float32, bitcast=True)) + exponent_bit
    others = [_bits(value + large.to(gl.float32, bitcast=True)) for value in four[1:]]
    low, high = ptx.pick_bytes(first, others[0], 0x40), ptx.pick_bytes(others[1], others[2], 0x40)
    return ptx.pick_bytes(low, high, 0x5410)


@gluon.jit
def _is_below_range(own: gl.tensor, exponents: gl.tensor, BITS: gl.constexpr) -> gl.tensor:
    """Flags the tokens whose four values are all below 2^-`BITS` of their group's range."""
    signs = ((exponents + (0x7FFF - (BITS - 1 << 7)) * _TWICE - own) & _SIGNS).to(gl.uint32)
    return gl.sum(signs >> _index_along(0, own).to(gl.uint32), 0, keep_dims=True)


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def _wide_groups(own: gl.tensor, exponents: gl.tensor) -> gl.tensor:
    """Flags the groups that keep 16 bits: five lanes would lose three bits, or one lane all seven."""
    # So that huge values, infinities and NaN keep them too.
    own = ptx.apply("min.u16x2 $0, $1, $2;", own, (_OVERFLOWING_EXPONENT - 4 << 7) * _TWICE, 0)
    small = _is_below_range(own, exponents, 3)
    wide = gl.reduce(_is_below_range(own, exponents, 7), 3, _either, keep_dims=True)
    for bit in gl.static_range(min(4, own.shape[0])):  # a nibble counts the lanes of each flag
        counts = gl.sum(small >> 3 - bit & 0x11111111, 3, keep_dims=True)
        wide |= (counts + 0x33333333) >> bit & 0x11111111 << 3 - bit
    return wide.to(gl.int32)


@gluon.jit
def store_int8(
    results: gl.tensor,
    out: gl.tensor,
    first_position: gl.tensor,
    count: gl.tensor,
    first_column: gl.tensor,
    COLUMNS: gl.constexpr,
) -> None:
    """Stores the first `count` rows of `results`, [tokens, 128]. `out` has `COLUMNS` 16-bit values a row."""
    tokens = _by_lane(results)
    own = ptx.pick_bytes(_largest(tokens[0]), _largest(tokens[1]), 0x7632)
    own = _larger_pair(own, (_LEAST_EXPONENT << 7) * _TWICE)
    # The 3 carries into the exponent where the largest value could round to 128.
    exponents = gl.reduce(own, 3, _larger_pair, keep_dims=True) + 3 * _TWICE & ~(0x7F * _TWICE)
    wide = _wide_groups(own, exponents)

    eighth, q, g = _index_along(0, own), _index_along(1, own), _index_along(3, own)
    word = first_column // 4 + 8 * _index_along(2, own) + g
    words = out.to(gl.pointer_type(gl.int32)) + (
        (first_position + 2 * q).to(gl.int64) * (COLUMNS // 2) + word
    )
    count = gl.where(word < COLUMNS // 4, count - 2 * q, 0)
    even, odd = [gl.minimum(gl.maximum(count + 7 - token, 0) >> 3, 16) for token in (0, 1)]
    exists = ptx.pick_bytes(-0x10000 >> even, -0x10000 >> odd, 0x5410)
    if gl.max(gl.max(gl.max(gl.max((wide & exists).to(gl.uint32), 3), 0), 0), 0) != 0:
        for token in gl.static_range(2):
            four, address = tokens[token], words + (8 * eighth + token) * (COLUMNS // 2)
            low, high = ptx.bf16_pair(four[0], four[1]), ptx.bf16_pair(four[2], four[3])
            wanted = wide & exists & 1 << 15 + 16 * token - eighth != 0
            gl.store(address, ptx.pick_bytes(low, high, 0x6420) & ~1, wanted)
            gl.store(address + COLUMNS // 4, ptx.pick_bytes(low, high, 0x7531), wanted)
    exponent_bits = exponents >> 7 + g
    for token in gl.static_range(2):
        exponent = exponents & -0x10000 if token else exponents << 16
        codes = _as_int8(tokens[token], exponent, exponent_bits >> 16 * token & 1)
        wanted = ~wide & exists & 1 << 15 + 16 * token - eighth != 0
        gl.store(words + (8 * eighth + token) * (COLUMNS // 2), codes, wanted)
