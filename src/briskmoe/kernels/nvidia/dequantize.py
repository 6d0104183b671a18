"""A lane's codes as tensor-core operands: all that NVIDIA's kernels know of a format.

`words` and `scales` are what one lane holds of one fragment, in the order of `layouts/fragments.py`.

A code's bits are moved to the lowest of a bf16, which gives its value times a tiny power of two. The group's
scale, or a factor on the activations, makes that up. In a narrow tile this bounds activations to magnitudes
below 2^64, and terms below 2^-60 lose precision. MXFP4 becomes FP8 through a table that includes the group's
exponent, which is exact while a row's exponents span at most 11; packing checks that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.layouts import fragments
from briskmoe.kernels.nvidia import ptx
from briskmoe.specs import StackSpec

_LARGEST_EXPONENT = gl.constexpr(fragments.LARGEST_EXPONENT)
_LOWEST_FOLDED = gl.constexpr(fragments.LARGEST_EXPONENT - fragments.FP8_SPAN)
_INTEGER_SHORTFALL = gl.constexpr(fragments.INTEGER_SHORTFALL)
# Borrowed scales have any size, so their weights stay this much too small. Scales of 2^42 give NaN.
_BORROWED_SHORTFALL = gl.constexpr(40)
scale_words = gluon.constexpr_function(fragments.scale_words)


@gluon.constexpr_function
def result_factor(stack: StackSpec, precision: str) -> float:
    """Undoes the power of two by which `to_bf16` or `to_fp8` gives weights too large."""
    encoding = 0.5 if stack.element == "e4m3fnuz" else 1.0
    if stack.is_borrowed and stack.group:
        return encoding * 2.0**_BORROWED_SHORTFALL.value
    if stack.format.has_global_scale:
        return 2.0**-8 if precision == "a4" else 2.0**8  # at a4, it is the tokens' scales that are too large
    if stack.element == "e2m1":
        return 2.0**-6 if precision == "a8" else 0.5
    if stack.format.is_integer and precision == "a16":
        return 2.0**_INTEGER_SHORTFALL.value
    return encoding * (2.0**-7 if stack.format.is_mx and precision == "a16" else 1.0)


@gluon.constexpr_function
def _shortfall(stack: StackSpec) -> int:
    """A code's bits become the lowest of a bf16, which is then too small by this power of two."""
    if stack.format.is_integer:
        return _INTEGER_SHORTFALL.value
    return {"bf16": 0, "fp16": 0, "e2m1": 126}.get(stack.element, 120)


@gluon.constexpr_function
def activation_boost(stack: StackSpec) -> int:
    """The power of two by which activations must grow, so that products with `widen` stay normal numbers."""
    return 0 if stack.must_scale_weights else _shortfall(stack) // 2


@gluon.constexpr_function
def boosted_factor(stack: StackSpec) -> float:
    """Brings those products, times their `late_scale`, to the size of products with `to_bf16`."""
    if stack.must_scale_weights:
        return 1.0
    is_made_up = stack.format.is_mx or stack.format.is_integer  # by the scales, or by `result_factor`
    return 2.0 ** ((0 if is_made_up else _shortfall(stack)) - activation_boost(stack))


@gluon.jit
def late_scale(scale: gl.tensor) -> gl.tensor:
    """A group scale as float32, for sums instead of weights."""
    if scale.dtype == gl.uint8:
        scale = (scale.to(gl.int32) << 23).to(gl.float32, bitcast=True)
    return scale.to(gl.float32)


@gluon.constexpr_function
def _scale_index(stack: StackSpec, group: int, half: int) -> int:
    """Among the lane's scales of one step."""
    groups = 128 // min(stack.group or 128, 128)
    return half * groups + group * groups // 4


@gluon.constexpr_function
def _scale_half(stack: StackSpec, group: int, half: int) -> int:
    """Which of the two values of `_scale_pair` is the group's."""
    if stack.format.has_global_scale:
        return group % 2
    has_two = stack.scale_dtype in ("bfloat16", "float16") and not stack.zero_points
    return _scale_index(stack, group, half) % 2 * has_two


@gluon.jit
def _scale_pair(scales: gl.tuple, GROUP: gl.constexpr, HALF: gl.constexpr, STACK: gl.constexpr) -> gl.tensor:
    """Two bf16. One scales the group and makes up its shortfall; the other may be another group's."""
    INDEX: gl.constexpr = _scale_index(STACK, GROUP, HALF)
    if STACK.is_borrowed:
        pair = ptx.pair_of(late_scale(scales[HALF]) * 2.0 ** (_shortfall(STACK) - _BORROWED_SHORTFALL))
    elif STACK.format.has_blocks:
        pair = ptx.pair_of(scales[HALF].to(gl.float32, bitcast=True) * 2.0**120)
    elif STACK.scale_dtype == "uint8":
        pair = ptx.byte_of(scales[HALF], GROUP, 128)
    elif STACK.format.has_global_scale:
        # Two e4m3 scales at once. Lanes 0 and 1 of a quad hold a group's first 16 columns.
        selectors = 0xA280 + 0x4444 * (GROUP // 2) + 0x1111 * (ptx.lane_in_quad(scales[0]) >> 1)
        pair = ptx.pick_bytes(scales[2 * HALF], scales[2 * HALF + 1], selectors) * 16 & -0x780F7810
        pair = ptx.multiply_pairs(ptx.multiply_pairs(pair, 0x7B807B80), 0x7A807A80)  # by 2^120, then 2^118
    elif STACK.scale_dtype == "float32":
        pair = ptx.pair_of(scales[INDEX].to(gl.float32, bitcast=True))
    else:
        pair = scales[INDEX if STACK.zero_points else INDEX // 2]
        if STACK.scale_dtype == "float16":
            pair = ptx.fp16_pair_to_bf16(pair)
    return pair


@gluon.jit
def _code_pair(words: gl.tuple, PAIR: gl.constexpr, HALF: gl.constexpr, STACK: gl.constexpr) -> gl.tensor:
    """Two unsigned codes as the bits of two bf16. Up to 255, bits n stand for n × 2^-133."""
    if STACK.bits == 8:
        pair = ptx.pick_bytes(words[PAIR // 2 * 2 + HALF], 0, 0x4140 + 0x0202 * (PAIR % 2))
    else:  # a nibble in the lowest byte needs no shift
        pair = (words[HALF] >> PAIR // 2 * 8) & 0x000F000F << PAIR % 2 * 4
    return pair


@gluon.constexpr_function
def _slope(stack: StackSpec, pair: int) -> int:
    """Two bf16 that take a `_code_pair` to its codes, less their shortfall."""
    return (127 + 133 - (stack.bits == 4) * (pair % 2 * 4) - fragments.INTEGER_SHORTFALL) * 0x00800080


@gluon.jit
def _scale_integers(
    codes: gl.tensor, PAIR: gl.constexpr, scales: gl.tensor, WHICH: gl.constexpr, STACK: gl.constexpr
) -> gl.tensor:
    """(code − half its range) × one of two scales, rounded once."""
    slopes = ptx.multiply_pairs(scales, _slope(STACK, PAIR))
    # The last term is 0x80008000, the two signs.
    offsets = ptx.multiply_pairs(scales, (126 + STACK.bits - _INTEGER_SHORTFALL) * 0x00800080 - 0x7FFF8000)
    slope, offset = ptx.repeat_half(slopes, WHICH), ptx.repeat_half(offsets, WHICH)
    return ptx.apply("fma.rn.bf16x2 $0, $1, $2, $3;", codes, slope, offset)


@gluon.jit
def widen(words: gl.tuple, HALF: gl.constexpr, STACK: gl.constexpr) -> gl.tuple:
    """Four bf16 pairs, not yet scaled: the lane's eight codes in one half of the 32 columns of `words`."""
    pairs = ()
    for j in gl.static_range(4):
        if STACK.bits == 16:
            pair = words[2 * j + HALF]
            if STACK.element == "fp16":
                pair = ptx.fp16_pair_to_bf16(pair)
        elif STACK.format.is_integer:
            pair = _scale_integers(_code_pair(words, j, HALF, STACK), j, 0x3F803F80, 0, STACK)
        elif STACK.bits == 8:
            if STACK.layout != "fragments":
                pair = ptx.pick_bytes(words[j // 2 * 2 + HALF], 0, 0x9180 + 0x2222 * (j % 2))
            else:
                pair = ptx.pick_bytes(words[HALF], words[2 + HALF], 0xC480 + 0x1111 * j)
            pair = pair * 16 & -0x780F7810  # 0x87F087F0: the sign, and the rest as a bf16's lowest bits
        else:
            # The signs and magnitudes of two nibbles are moved apart at once.
            signs = words[HALF] * 256 if j < 2 else words[HALF]
            magnitudes = words[HALF] * 4 if j < 2 else words[HALF] >> 6
            both = ptx.apply("lop3.b32 $0, $1, $2, 0x88008800, 0xE4;", signs, magnitudes, 0)
            pair = (both if j % 2 else both * 16) & -0x7E3F7E40  # 0x81C081C0
        pairs += (pair,)
    return pairs


@gluon.jit
def to_bf16(
    words: gl.tuple, scales: gl.tuple, GROUP: gl.constexpr, HALF: gl.constexpr, STACK: gl.constexpr
) -> gl.tuple:
    """The same pairs, times their group's scale."""
    WHICH: gl.constexpr = _scale_half(STACK, GROUP, HALF)
    if len(scales) == 0:
        pairs = widen(words, HALF, STACK)
        if STACK.bits == 8 and not STACK.format.is_integer:
            pairs = [ptx.multiply_pairs(pair, 0x7B807B80) for pair in pairs]  # 2^120
    elif STACK.format.is_integer and not STACK.zero_points:
        pairs = ()
        for j in gl.static_range(4):
            codes = _code_pair(words, j, HALF, STACK)
            pairs += (_scale_integers(codes, j, _scale_pair(scales, GROUP, HALF, STACK), WHICH, STACK),)
    else:
        if STACK.zero_points:
            offset = ptx.repeat_half(scales[_scale_index(STACK, GROUP, HALF)], 1)
            pairs = _subtract_zero_point(words, HALF, offset, STACK)
        else:
            pairs = widen(words, HALF, STACK)
        scale = ptx.repeat_half(_scale_pair(scales, GROUP, HALF, STACK), WHICH)
        pairs = [ptx.multiply_pairs(pair, scale) for pair in pairs]
    return pairs


@gluon.jit
def _subtract_zero_point(
    words: gl.tuple, HALF: gl.constexpr, offset: gl.tensor, STACK: gl.constexpr
) -> gl.tuple:
    pairs = ()
    for j in gl.static_range(4):
        codes = _code_pair(words, j, HALF, STACK)
        pairs += (ptx.apply("fma.rn.bf16x2 $0, $1, $2, $3;", codes, _slope(STACK, j), offset),)
    return pairs


@gluon.jit
def to_fp8(
    words: gl.tuple, scales: gl.tuple, GROUP: gl.constexpr, HALF: gl.constexpr, STACK: gl.constexpr
) -> gl.tuple:
    """The same eight weights as two words of e4m3, for stacks that fold. Block scales are left out."""
    if STACK.bits == 8:
        quads = (words[HALF], words[2 + HALF])
        if STACK.format.is_mx:
            exponent = ptx.byte_of(scales[HALF], GROUP) - _LARGEST_EXPONENT
            quads = [_add_to_exponents(quad, exponent) for quad in quads]
    else:
        word = words[HALF]
        index = word & 0x77777777
        first_tops, second_tops = (
            ptx.pick_bytes(word * 16, word, 0xD9C8),
            ptx.pick_bytes(word * 16, word, 0xFBEA),
        )
        first = _look_up(index, first_tops, scales, GROUP, HALF, STACK)
        quads = (first, _look_up(ptx.upper_half(index), second_tops, scales, GROUP, HALF, STACK))
    return quads


@gluon.jit
def to_block_scaled(
    words: gl.tuple,
    scales: gl.tuple,
    lane: gl.tensor,
    GROUP: gl.constexpr,
    IS_A8: gl.constexpr,
    STACK: gl.constexpr,
) -> gl.tuple:
    """Both halves as the four words of a block-scaled MMA, and its word of scales. At a4, of two groups."""
    if STACK.format.has_global_scale:
        scale = gl.where(lane % 2 == 0, scales[GROUP // 2], scales[2 + GROUP // 2]) & 0x7F7F7F7F
        signed = ()  # the MMA's scales have no sign, so the codes take it
        for at in gl.static_range(4):
            selectors = 0x8888 + 0x1111 * (at // 2 * 2 + lane % 4 // 2)
            signs = ptx.pick_bytes(scales[at % 2 * 2 + GROUP // 2], 0, selectors)
            signed += (words[at] ^ signs & -0x77777778,)  # 0x88888888
        words = signed
    else:
        # The row's largest exponent becomes that of 1 / result_factor. Bytes below 128 count for nothing.
        own = gl.where(lane % 2 == 0, scales[0], scales[1])
        OFFSET: gl.constexpr = 1 + (0 if STACK.bits == 8 else 6 if IS_A8 else 1)
        scale = (own & 0x7F7F7F7F) + OFFSET * 0x01010101 & ptx.pick_bytes(own, 0, 0xBA98)
    if STACK.bits == 4 and IS_A8:
        upper, lower = _in_bytes(words[0]), _in_bytes(words[1])
        words = (upper[0], lower[0], upper[1], lower[1])
    return words + (scale,)


@gluon.jit
def _in_bytes(word: gl.tensor) -> gl.tuple:
    """Eight e2m1, each in bits 2 to 5 of a byte."""
    even, odd = word * 4 & 0x3C3C3C3C, word >> 2 & 0x3C3C3C3C
    return ptx.pick_bytes(even, odd, 0x5140), ptx.pick_bytes(even, odd, 0x7362)


@gluon.jit
def _add_to_exponents(quad: gl.tensor, exponent: gl.tensor) -> gl.tensor:
    """Four e4m3 times 2^`exponent`, from -15 to 0. Results below 2^-6 come out up to 2^-7 too small."""
    # The mask is 0x80808080: a byte that underflows loses that bit.
    lowered = (quad | -0x7F7F7F80) + exponent * 0x08080808
    return lowered & (quad | 0x7F7F7F7F) & ptx.pick_bytes(lowered, 0, 0xBA98)


@gluon.jit
def _look_up(
    index: gl.tensor,
    tops: gl.tensor,
    scales: gl.tuple,
    GROUP: gl.constexpr,
    HALF: gl.constexpr,
    STACK: gl.constexpr,
) -> gl.tensor:
    """Four nibbles as e4m3, from their low bits and from a byte mask of their top bits."""
    if STACK.element == "e2m1":
        # The eight magnitudes, with the group's exponent added to all but zero. Lower groups hold only zeros.
        exponent = ptx.byte_of(scales[HALF], GROUP) - _LOWEST_FOLDED
        quad = ptx.pick_bytes(exponent * 0x08080800 + 0x14100800, exponent * 0x08080808 + 0x24201C18, index)
        quad = ptx.apply("lop3.b32 $0, $1, $2, 0x80808080, 0xF8;", quad, tops, tops)
    else:
        positive = ptx.pick_bytes(0x44403800, 0x4E4C4A48, index)
        negative = ptx.pick_bytes(-0x35333130, -0x473F3B38, index)  # 0xCACCCED0, 0xB8C0C4C8: -8 to -1
        quad = positive & tops | negative & ~tops
    return quad
