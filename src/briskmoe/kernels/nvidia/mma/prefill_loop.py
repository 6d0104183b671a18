"""The prefill GEMM's arithmetic: a warp decodes its fragments once, and multiplies all of a tile's tokens.

Tokens come in blocks of eight, and each block has four accumulators for each fragment.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.dequantize import to_bf16, to_block_scaled, to_fp8
from briskmoe.kernels.nvidia.mma.in_place import paired_like_weights
from briskmoe.kernels.nvidia.mma.instructions import mma, multiply_32_columns, narrow_text
from briskmoe.kernels.nvidia.mma.token_ring import load_tokens


@gluon.jit
def multiply_half(
    weights: gl.tuple,
    scales: gl.tuple,
    tokens: gl.shared_memory_descriptor,
    accumulators: gl.tuple,
    lane: gl.tensor,
    PART: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """64 columns of a step."""
    for group in gl.static_range(2 * PART, 2 * PART + 2, 2 if G.precision == "a4" else 1):
        operands, added = (), ()
        for frag in gl.static_range(len(weights)):
            operands += (_operand(weights[frag][0], scales[frag], lane, group, G),)
        for block in gl.static_range(len(accumulators)):
            words = load_tokens(tokens, group, block, G)
            if G.precision == "a4":
                words += load_tokens(tokens, group + 1, block, G)
            added += (_multiply_block(operands, words, accumulators[block], group * G.is_block_scaled, G),)
        accumulators = added
    return accumulators


@gluon.jit
def _operand(
    words: gl.tuple, scales: gl.tuple, lane: gl.tensor, GROUP: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    STACK: gl.constexpr = G.stack
    WIDTH: gl.constexpr = STACK.bits // 2
    codes = words if G.precision == "a4" else words[GROUP % 2 * WIDTH : GROUP % 2 * WIDTH + WIDTH]
    if G.is_block_scaled:
        operand = to_block_scaled(codes, scales, lane, GROUP, G.precision == "a8", STACK)
    elif G.precision == "a8":
        upper, lower = to_fp8(codes, scales, GROUP, 0, STACK), to_fp8(codes, scales, GROUP, 1, STACK)
        operand = (upper[0], lower[0], upper[1], lower[1])
    else:
        operand = (to_bf16(codes, scales, GROUP, 0, STACK), to_bf16(codes, scales, GROUP, 1, STACK))
    return operand


@gluon.jit
def _token_operand(words: gl.tuple, G: gl.constexpr) -> gl.tuple:
    if G.precision == "a4":  # each group has a word of codes, and one with its scale as e8m0 and as e4m3
        scales = ptx.pick_bytes(words[1], words[3], 0x4040 if G.stack.format.is_mx else 0x5511)
        words = (words[0], words[2], scales)
    elif G.precision == "a8":  # a lane's weights are its even columns, then its odd ones
        words = (ptx.pick_bytes(words[0], words[1], 0x6420), ptx.pick_bytes(words[0], words[1], 0x7531))
        if G.is_block_scaled:
            words += (gl.full_like(words[0], 127),)
    else:
        words = paired_like_weights(words, G)
    return words


@gluon.jit
def _multiply_block(
    operands: gl.tuple, words: gl.tuple, accumulators: gl.tuple, GROUP: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    tokens, added = _token_operand(words, G), ()
    for frag in gl.static_range(len(operands)):
        if G.precision == "a16":
            added += (multiply_32_columns(operands[frag][0], operands[frag][1], tokens, accumulators[frag]),)
        else:
            added += (mma(narrow_text(G, GROUP), operands[frag], tokens, accumulators[frag]),)
    return added
