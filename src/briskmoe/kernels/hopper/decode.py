"""A lane's codes as tensor-core operands: all that Hopper's kernels know of a format.

`words` and `scales` are what one lane holds of one strip, in the order of `packing.fragments`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.hopper import ptx
from briskmoe.kernels.packing.fragments import FP8_SPAN, LARGEST_EXPONENT, STEP
from briskmoe.kernels.specs import StackSpec

_LOWEST_FOLDED = gl.constexpr(LARGEST_EXPONENT - FP8_SPAN)


@gluon.constexpr_function
def scale_words(stack: StackSpec) -> int:
    """How many words of scales a lane has for one step of one strip."""
    if not stack.group:
        return 0
    if stack.format == "fp8_block":
        return 2
    size = {"uint8": 1, "float32": 4}.get(stack.scale_dtype, 2)
    return 2 * size * (STEP // min(stack.group, STEP)) // 4


@gluon.constexpr_function
def result_factor(stack: StackSpec, precision: str) -> float:
    """Undoes the power of two by which decoded weights are too large."""
    encoding = 0.5 if stack.element == "e4m3fnuz" else 1.0
    if stack.format == "mxfp4":
        return 2.0**-6 if precision == "a8" else 0.5
    return encoding * (2.0**-7 if stack.format == "mxfp8" else 1.0)


@gluon.jit
def _multiplier(scales: gl.tuple, GROUP: gl.constexpr, HALF: gl.constexpr, STACK: gl.constexpr) -> gl.tensor:
    """The bf16 pair that scales one group. FP8 codes arrive 2^120 too small, and e2m1 codes 2^126."""
    if len(scales) == 0:
        pair = gl.to_tensor(0x7B807B80)
    elif STACK.format == "fp8_block":
        pair = ptx.pair_of(scales[HALF].to(gl.float32, bitcast=True) * 2.0**120)
    elif STACK.scale_dtype == "uint8":
        pair = ptx.pick_bytes(scales[HALF], 0, 0x4040 + 0x101 * GROUP) * 128
    else:
        GROUPS: gl.constexpr = 128 // min(STACK.group, 128)
        ITEM: gl.constexpr = HALF * GROUPS + GROUP * GROUPS // 4
        if STACK.scale_dtype == "float32":
            pair = ptx.pair_of(scales[ITEM].to(gl.float32, bitcast=True))
        else:
            pair = ptx.pick_bytes(scales[ITEM // 2], 0, 0x3232 if ITEM % 2 else 0x1010)
            if STACK.scale_dtype == "float16":
                pair = ptx.fp16_pair_to_bf16(pair)
    return pair


@gluon.jit
def to_bf16(
    words: gl.tuple, scales: gl.tuple, GROUP: gl.constexpr, HALF: gl.constexpr, STACK: gl.constexpr
) -> gl.tuple:
    """Four pairs: the lane's eight weights in one half of the 32 columns whose codes are `words`."""
    pairs = ()
    for j in gl.static_range(4):
        if STACK.bits == 16:
            pair = words[2 * j + HALF]
            if STACK.element == "fp16":
                pair = ptx.fp16_pair_to_bf16(pair)
        elif STACK.bits == 8:
            if STACK.layout == "rows":
                pair = ptx.pick_bytes(words[j // 2 * 2 + HALF], 0, 0x9180 + 0x2222 * (j % 2))
            else:
                pair = ptx.pick_bytes(words[HALF], words[2 + HALF], 0xC480 + 0x1111 * j)
            pair = pair * 16 & -0x780F7810  # 0x87F087F0: the sign, and the rest as a bf16's lowest bits
        elif STACK.element == "e2m1":
            # One multiplication puts a copy of each nibble at the sign, and another at the exponent.
            nibbles = (words[HALF] >> j // 2 * 8) & 0x000F000F << j % 2 * 4
            pair = nibbles * (0x1040 >> j % 2 * 4) & -0x7E3F7E40  # 0x81C081C0
        else:
            # 0x4300 is 128, whose lowest bit is worth 1; 0x4308 is 136.
            pair = ptx.apply("lop3.b32 $0, $1, $2, $3, 0xEA;", words[HALF] >> 4 * j, 0x000F000F, 0x43004300)
            pair = ptx.apply("sub.rn.bf16x2 $0, $1, $2;", pair, 0x43084308, 0)
        if STACK.bits == 8 or len(scales) > 0:
            pair = ptx.multiply_pairs(pair, _multiplier(scales, GROUP, HALF, STACK))
        pairs += (pair,)
    return pairs


@gluon.jit
def to_fp8(words: gl.tuple, scales: gl.tuple, GROUP: gl.constexpr, HALF: gl.constexpr, STACK: gl.constexpr) -> gl.tuple:
    """The same eight weights as two words of e4m3, for stacks that fold. Block scales are left out."""
    if STACK.bits == 8:
        quads = (words[HALF], words[2 + HALF])
    else:
        word = words[HALF]
        index = word & 0x77777777
        first_tops, second_tops = ptx.pick_bytes(word * 16, word, 0xD9C8), ptx.pick_bytes(word * 16, word, 0xFBEA)
        first = _look_up(index, first_tops, scales, GROUP, HALF, STACK)
        quads = (first, _look_up(index >> 16, second_tops, scales, GROUP, HALF, STACK))
    return quads


@gluon.jit
def _look_up(
    index: gl.tensor, tops: gl.tensor, scales: gl.tuple, GROUP: gl.constexpr, HALF: gl.constexpr, STACK: gl.constexpr
) -> gl.tensor:
    """Four nibbles as e4m3, from their low bits and from a byte mask of their top bits."""
    if STACK.element == "e2m1":
        # The eight magnitudes, with the group's exponent added to all but zero.
        exponent = gl.maximum(ptx.pick_bytes(scales[HALF], 0, 0x4440 + GROUP), _LOWEST_FOLDED) - _LOWEST_FOLDED
        quad = ptx.pick_bytes(exponent * 0x08080800 + 0x14100800, exponent * 0x08080808 + 0x24201C18, index)
        quad = ptx.apply("lop3.b32 $0, $1, $2, 0x80808080, 0xF8;", quad, tops, tops)
    else:
        positive = ptx.pick_bytes(0x44403800, 0x4E4C4A48, index)
        negative = ptx.pick_bytes(-0x35333130, -0x473F3B38, index)  # 0xCACCCED0, 0xB8C0C4C8: -8 to -1
        quad = positive & tops | negative & ~tops
    return quad
