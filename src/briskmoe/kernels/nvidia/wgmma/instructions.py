"""`wgmma` as inline assembly. Gluon's own takes only widths that are powers of two.

Accumulators come in units of 16 tokens, as [warp, lane, 8]. For every eight tokens, a lane has two tokens of
row g, then of row g + 8.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia.registers import index_along, stack_up

UNIT = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 32, 1], [4, 1, 1], [2, 1, 0]))
_DESCRIPTOR = gl.constexpr(0x40000040 << 32)  # of rows of 128 bytes, swizzled, and eight in 1024 bytes
_OPERANDS = gl.constexpr("r" * 16 + "l" * 8)


@gluon.constexpr_function
def _multiply_text(count: int, precision: str) -> str:
    accumulators = ", ".join(f"${index}" for index in range(count))
    kind, options = ("k32.f32.e4m3.e4m3", "1, 1") if precision == "a8" else ("k16.f32.bf16.bf16", "1, 1, 0")
    text = "wgmma.fence.sync.aligned;\n"
    for k in range(4):
        a = ", ".join(f"${2 * count + 2 * k + at}" for at in (0, 8, 1, 9))
        text += f"wgmma.mma_async.sync.aligned.m64n{2 * count}{kind} "
        text += f"{{{accumulators}}}, {{{a}}}, ${2 * count + 16 + k}, 1, {options};\n"
    return text + "wgmma.commit_group.sync.aligned;"


@gluon.constexpr_function
def _constraints(accumulators: int, others: str) -> str:
    """Each accumulator is updated in its own register."""
    return ",".join(["=f"] * accumulators + [*map(str, range(accumulators))] + [*others])


@gluon.constexpr_function
def _floats(count: int) -> tuple[gl.dtype, ...]:
    return (gl.float32,) * count


@gluon.constexpr_function
def _wait_text(later: int) -> str:
    return f"wgmma.wait_group.sync.aligned {later};"


@gluon.jit
def as_unit(values: gl.tuple) -> gl.tensor:
    """Eight tensors of [warp, g, q]."""
    return gl.convert_layout(gl.reshape(stack_up(values), [4, 32, 8]), UNIT, assert_trivial=True)


@gluon.jit
def start_multiplying(
    weights: gl.tuple, tokens: gl.tensor, accumulators: gl.tuple, G: gl.constexpr
) -> gl.tuple:
    """Adds the products with 128 bytes of each token, from the address `tokens` in shared memory.

    `weights` has eight words of each half of a fragment. The result may only go to `await_products`.
    """
    UNITS: gl.constexpr = len(accumulators)
    descriptors = ((tokens >> 4) + 2 * index_along(2, 8, UNIT)).to(gl.uint32).to(gl.uint64) | _DESCRIPTOR
    operands = accumulators + (as_unit(weights[:8]), as_unit(weights[8:]), descriptors)
    text: gl.constexpr = _multiply_text(8 * UNITS, G.precision)
    return gl.inline_asm_elementwise(
        text, _constraints(8 * UNITS, _OPERANDS), operands, _floats(UNITS), False, 8
    )


@gluon.jit
def await_products(pending: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    """`LATER` multiplications were started after this one, and may go on."""
    UNITS: gl.constexpr = len(pending)
    return gl.inline_asm_elementwise(
        _wait_text(LATER), _constraints(8 * UNITS, ""), pending, _floats(UNITS), False, 8
    )
