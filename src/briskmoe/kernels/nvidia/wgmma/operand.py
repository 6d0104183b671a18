"""From a stage of the pipeline to the A operand of `wgmma`, for one of a warp's two fragments.

A lane's own values are tensors of [warp, g, q], as `layouts/fragments.py` names them. A part of a step meets
128 bytes of each token.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia.dequantize import scale_words, to_bf16, to_fp8
from briskmoe.kernels.nvidia.registers import plain, stack_up, take_apart
from briskmoe.kernels.nvidia.wgmma.pipeline import Pipeline, step_units
from briskmoe.kernels.runtime.gluon_names import reinterpret

_LANES = gl.constexpr(gl.BlockedLayout([1, 1, 1], [1, 8, 4], [4, 1, 1], [2, 1, 0]))


@gluon.constexpr_function
def _words_layout(count: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 1, count], [1, 8, 4, 1], [4, 1, 1, 1], [3, 2, 1, 0])


@gluon.jit
def load_frag(
    pipeline: Pipeline,
    stage: gl.tensor,
    FRAG: gl.constexpr,
    PART: gl.constexpr,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """The lane's codes for one part of a step, and its scales, in one of the warp's two fragments."""
    UNITS: gl.constexpr = step_units(G)
    WORDS: gl.constexpr = (128 if G.precision == "a8" else 64) * G.stack.bits // 64
    codes = reinterpret(pipeline.codes.index(stage), gl.int32, [2, 4, 16 * UNITS, 4, 4], plain(4)).index(
        CONSUMER
    )
    words, scales = (), ()
    for unit in gl.static_range(UNITS):  # the compiler drops the other part's loads
        words += take_apart(codes.slice(8 * (FRAG * UNITS + unit), 8, 1).load(_words_layout(4)), _LANES)
    if G.stack.is_borrowed:
        halves, words = words, ()
        for index in gl.static_range(2 * UNITS):
            words += (halves[index], halves[2 * UNITS + index])
    if G.stack.group:
        scales = take_apart(_load_scales(pipeline, stage, FRAG, CONSUMER, G), _LANES)
    return words[PART * WORDS : PART * WORDS + WORDS], scales


@gluon.jit
def _load_scales(
    pipeline: Pipeline, stage: gl.tensor, FRAG: gl.constexpr, CONSUMER: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    """[warp, g, q or 1, words]."""
    GROUPS: gl.constexpr = 128 // G.stack.group if G.stack.is_borrowed else 1
    WORDS: gl.constexpr = 2 if G.stack.is_borrowed else scale_words(G.stack)
    scales = pipeline.group_scales.index(stage)
    held = reinterpret(scales, scales.dtype, [2, 4, 16, GROUPS, WORDS], plain(4)).index(CONSUMER)
    return held.slice(8 * FRAG, 8, 1).load(_words_layout(WORDS))


@gluon.jit
def decode_frag(loaded: gl.tuple, PART: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """The lane's 16 registers of the operand."""
    STACK: gl.constexpr = G.stack
    GROUPS: gl.constexpr = 4 if G.precision == "a8" else 2
    WIDTH: gl.constexpr = STACK.bits // 2
    words, scales = loaded
    registers = ()
    for half in gl.static_range(2):
        for group in gl.static_range(GROUPS):
            codes = words[group * WIDTH : group * WIDTH + WIDTH]
            if G.precision == "a8":
                registers += to_fp8(codes, scales, group, half, STACK)
            else:
                registers += to_bf16(codes, scales, PART * GROUPS + group, half, STACK)
    return registers


@gluon.jit
def as_matrix(registers: gl.tuple, G: gl.constexpr) -> gl.tensor:
    """[64, 128] in FP8, or [64, 64] in bf16."""
    GROUPS: gl.constexpr = 4 if G.precision == "a8" else 2
    copies = stack_up(registers)
    copies = gl.join(copies, copies)
    if G.precision == "a8":
        elements = gl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r,r,r", [gl.join(copies, copies)], gl.float8e4nv, is_pure=True, pack=4
        )
    else:
        elements = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [copies], gl.bfloat16, True, 2)
    # (warp, g, q, half, register, element) to rows (warp, half, g) and columns
    elements = gl.permute(gl.reshape(elements, [4, 8, 4, 2, 8, GROUPS]), (0, 3, 1, 4, 2, 5))
    return gl.reshape(elements, [64, 32 * GROUPS])


@gluon.jit
def block_scales(
    pipeline: Pipeline, stage: gl.tensor, FRAG: gl.constexpr, CONSUMER: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    """This step's scale of each row of a fragment's accumulators."""
    scales = _load_scales(pipeline, stage, FRAG, CONSUMER, G).to(gl.float32, bitcast=True)
    return gl.reshape(gl.permute(scales, (0, 3, 1, 2)), [64])
