"""A warp group that stores the consumers' results as INT8, in the format of `common/int8_sum.py`.

They leave a tile in shared memory as bf16, and go on to the next. Encoding it from their registers would
keep the tensor cores waiting.

A lane takes half of a group. Its words are tensors of [token, group, half].
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from briskmoe.kernels.common.int8_sum import FRACTION_BITS
from briskmoe.kernels.hopper import ptx, work
from briskmoe.kernels.hopper.registers import index_along, take_apart
from briskmoe.kernels.hopper.ring import piece_count, piece_size, piece_start
from briskmoe.kernels.runtime.gluon_names import barrier, reinterpret

_TWICE = gl.constexpr(0x10001)  # puts a number into both halves of a word
_SIGNS = gl.constexpr(-0x7FFF8000)
_MOST_EXPONENT = gl.constexpr(200)  # above it a group keeps bf16, so that the sum's factors cannot overflow


class Staging(NamedTuple):
    """Each buffer has one entry for each consumer."""

    results: gl.tuple  # as `Ring.tokens`
    notices: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.constexpr_function
def _swizzled(bits: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(128 // bits, 1, 8, [1, 0])


@gluon.constexpr_function
def _lanes(tokens: int, words: int) -> gl.DistributedLinearLayout:
    """With an axis for a lane's `words`, if any. Eight lanes span two tokens, which avoids bank conflicts."""
    registers = [[0, 0, 0, bit] for bit in (1, 2, 4) if bit < words] + [[16, 0, 0, 0]] * (tokens > 16)
    lanes = [[0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 0], [0, 2, 0, 0], [2, 0, 0, 0]]
    rank = 4 if words else 3
    bases = ([base[:rank] for base in each] for each in (registers, lanes, [[4, 0, 0, 0], [8, 0, 0, 0]]))
    return gl.DistributedLinearLayout(*bases, [], [tokens, 4, 2, words][:rank])


@gluon.constexpr_function
def _rows_layout(tokens: int) -> gl.DistributedLinearLayout:
    """The same lanes, as [tokens, 64 words]."""
    split = _lanes(tokens, 8)
    bases = (split.reg_bases, split.lane_bases, split.warp_bases)
    merged = ([[token, 16 * group + 8 * half + word] for token, group, half, word in each] for each in bases)
    return gl.DistributedLinearLayout(*merged, [], [tokens, 64])


@gluon.jit
def allocate_staging(G: gl.constexpr) -> Staging:
    results = ()
    for piece in gl.static_range(piece_count(G.tile.block_m)):
        results += (
            gl.allocate_shared_memory(
                gl.bfloat16, [2, piece_size(G.tile.block_m, piece), 128], _swizzled(16)
            ),
        )
    staging = Staging(
        results,
        work.allocate_notices(2),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
    )
    for side in gl.static_range(2):
        mbarrier.init(staging.filled.index(side), 1)
        mbarrier.init(staging.emptied.index(side), 1)
    return staging


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return ptx.apply("max.u16x2 $0, $1, $2;", a, b, b)


@gluon.jit
def _smaller(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return ptx.apply("min.u16x2 $0, $1, $2;", a, b, b)


@gluon.jit
def _larger_magnitude(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Or NaN. Its sign means nothing."""
    return ptx.apply("max.NaN.xorsign.abs.bf16x2 $0, $1, $2;", a, b, b)


@gluon.jit
def _exponent_of(pairs: gl.tuple) -> gl.tuple:
    """The group's exponent in both halves of a word, as in a bf16, and whether the group keeps 16 bits.

    It does if five of its eight sets of four values would lose three bits, or one set all seven.
    """
    sets = ()
    for first in gl.static_range(0, 8, 4):
        low, high = (
            _larger_magnitude(pairs[first], pairs[first + 1]),
            _larger_magnitude(pairs[first + 2], pairs[first + 3]),
        )
        sets += (_larger(_larger_magnitude(low, high) & ~_SIGNS, (FRACTION_BITS << 7) * _TWICE),)
    peaks = gl.reduce(_larger(sets[0], sets[1]), 2, _larger, keep_dims=True)
    # The 1 carries into the exponent where the largest value would round to 128.
    exponent = _larger(peaks, ptx.pick_bytes(peaks, 0, 0x1032)) + _TWICE & ~(0x7F * _TWICE)
    # Such a difference has a half's sign set where the set is that many bits below the group's range.
    three, seven = exponent + (0x7FFF - (2 << 7)) * _TWICE, exponent + (0x7FFF - (6 << 7)) * _TWICE
    small = ptx.count_bits((three - sets[0]) & _SIGNS | (three - sets[1]) >> 1 & 0x4000 * _TWICE)
    small = gl.where((seven - _smaller(sets[0], sets[1])) & _SIGNS != 0, 5, small)
    is_huge = exponent.to(gl.uint32) >> 23 > _MOST_EXPONENT
    return exponent, (gl.sum(small, 2, keep_dims=True) >= 5) | is_huge


@gluon.jit
def _as_int8(first: gl.tensor, second: gl.tensor, inverse_step: gl.tensor) -> gl.tensor:
    """Four values in steps, plus 128. Adding 128 to a magnitude rounds it into a bf16's low byte."""
    text: gl.constexpr = "{ .reg .b32 m; abs.bf16x2 m, $1; fma.rn.bf16x2 $0, m, $2, $3; }"
    rounded = [ptx.apply(text, pair, inverse_step, 0x4300 * _TWICE) for pair in (first, second)]
    magnitudes, signs = ptx.pick_bytes(rounded[0], rounded[1], 0x6420), ptx.pick_bytes(first, second, 0xFDB9)
    return (magnitudes | -0x7F7F7F80) - 2 * (magnitudes & signs)


@gluon.jit
def _store_wide(first: gl.tensor, second: gl.tensor, mask: gl.tensor, pairs: gl.tuple) -> None:
    """Behind a branch, since few warps have such a group."""
    text: gl.constexpr = """{ .reg .pred p, any; .reg .b32 a, b, c, d; setp.ne.b32 p, $3, 0;
        vote.sync.any.pred any, p, -1; @!any bra.uni done;
        and.b32 a, $4, -2; and.b32 b, $6, -2; and.b32 c, $8, -2; and.b32 d, $10, -2;
        @p st.global.v4.b32 [$1], {a, b, c, d}; @p st.global.v4.b32 [$2], {$5, $7, $9, $11}; done: }"""
    operands = (first, second, mask.to(gl.int32)) + pairs
    gl.inline_asm_elementwise(text, "=r,l,l,r,r,r,r,r,r,r,r,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _encode(
    rows: gl.shared_memory_descriptor,
    out: gl.tensor,
    position: gl.tensor,
    count: gl.tensor,
    column: gl.tensor,
    G: gl.constexpr,
) -> None:
    """Stores the first `count` of `rows`, from `position` and `column` on."""
    COLUMNS: gl.constexpr = G.slab or G.stack.rows
    TOKENS: gl.constexpr = rows.shape[0]
    LANES: gl.constexpr = _lanes(TOKENS, 0)
    pairs = take_apart(gl.reshape(rows.load(_rows_layout(TOKENS)), [TOKENS, 4, 2, 8]), LANES)
    ptx.keep_order()  # or ptxas finishes one token before it loads the next, and waits twice as often
    exponent, is_wide = _exponent_of(pairs)
    token, half = index_along(0, TOKENS, LANES), index_along(2, 2, LANES)
    inverse_step = (254 + FRACTION_BITS << 7) * gl.full([], _TWICE, gl.int32) - exponent
    bits, codes = exponent >> 7 + 4 * half, ()
    for index in gl.static_range(4):
        word = _as_int8(pairs[2 * index], pairs[2 * index + 1], inverse_step)
        codes += (
            ptx.apply("lop3.b32 $0, $1, $2, 1, 0xD8;", word, bits >> index, 0),
        )  # replaces the lowest bit
    column += 32 * index_along(1, 4, LANES) + 16 * half
    address = out.to(gl.pointer_type(gl.int8)) + ((position + token).to(gl.int64) * (2 * COLUMNS) + column)
    exists = (token < count) & (column < COLUMNS)
    ptx.store_words(address, codes, exists & ~is_wide)
    _store_wide(address, address + COLUMNS, exists & is_wide, pairs)


@gluon.jit
def _encode_side(
    staging: Staging, side: gl.tensor, out: gl.tensor, tile: gl.tuple, column: gl.tensor, G: gl.constexpr
) -> None:
    TOKENS: gl.constexpr = G.tile.block_m
    CHUNK: gl.constexpr = min(TOKENS, 32)
    for piece in gl.static_range(piece_count(TOKENS)):
        chunks = reinterpret(
            staging.results[piece].index(side),
            gl.int32,
            [piece_size(TOKENS, piece) // CHUNK, CHUNK, 64],
            _swizzled(32),
        )
        start, count = tile[1] + piece_start(TOKENS, piece), tile[2] - piece_start(TOKENS, piece)
        for first in range(0, gl.minimum(count, piece_size(TOKENS, piece)), CHUNK):
            _encode(chunks.index(first // CHUNK), out, start + first, count - first, column, G)


@gluon.jit
def encode(staging: Staging, out: gl.tensor, G: gl.constexpr) -> None:
    side, phase = 0, 0
    mbarrier.wait(staging.filled.index(side), phase)
    tile = work.read(staging.notices.index(side))
    while tile[2] > 0:
        _encode_side(staging, side, out, tile, 256 * tile[3] + 128 * side, G)
        barrier()  # one thread arrives for all four warps
        mbarrier.arrive(staging.emptied.index(side))
        side, phase = side ^ 1, phase ^ side
        mbarrier.wait(staging.filled.index(side), phase)
        tile = work.read(staging.notices.index(side))
    ptx.leave()
