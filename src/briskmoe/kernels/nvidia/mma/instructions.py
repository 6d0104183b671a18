"""The forms of `mma.sync`. Each gives c + a·b for a warp, over 16 rows and 8 tokens."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.specs import Gemm

_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
_BF16 = gl.constexpr(f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {_OPERANDS};")


@gluon.constexpr_function
def narrow_text(gemm: Gemm, group: int) -> str:
    """The MMA on 32 columns of FP8, or on 64 of FP4, that starts at this group of a step.

    A block-scaled one takes the rows' scales from lanes 0 and 1 of a quad, and the tokens' from lane 0.
    """
    if not gemm.is_block_scaled:
        return f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {_OPERANDS};"
    if gemm.precision == "a8":
        shape, kind, types = "k32", "mxf8f6f4", f"1X.f32.{gemm.stack.element[:4]}.e4m3.f32.ue8m0"
    elif gemm.stack.format.is_mx:
        shape, kind, types = "k64", "mxf4", "2X.f32.e2m1.e2m1.f32.ue8m0"
    else:
        shape, kind, types, group = "k64", "mxf4nvf4", "4X.f32.e2m1.e2m1.f32.ue4m3", 0
    name = f"mma.sync.aligned.m16n8{shape}.row.col.kind::{kind}.block_scale.scale_vec::{types}"
    return f"{name} {_OPERANDS}, $14, {{{group}, 0}}, $15, {{0, 0}};"


@gluon.constexpr_function
def _constraints(scales: int) -> str:
    return "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f" + ",r" * scales


@gluon.jit
def mma(TEXT: gl.constexpr, a: gl.tuple, b: gl.tuple, c: gl.tuple) -> gl.tuple:
    """A fifth word of `a` and a third of `b` hold their scales."""
    return gl.inline_asm_elementwise(
        TEXT,
        _constraints(len(a) + len(b) - 6),
        a[:4] + b[:2] + c + a[4:] + b[2:],
        (gl.float32, gl.float32, gl.float32, gl.float32),
        is_pure=False,
        pack=1,
    )


@gluon.jit
def multiply_32_columns(upper: gl.tuple, lower: gl.tuple, x: gl.tuple, accumulators: gl.tuple) -> gl.tuple:
    """In bf16."""
    accumulators = mma(_BF16, (upper[0], lower[0], upper[1], lower[1]), x[:2], accumulators)
    return mma(_BF16, (upper[2], lower[2], upper[3], lower[3]), x[2:], accumulators)
