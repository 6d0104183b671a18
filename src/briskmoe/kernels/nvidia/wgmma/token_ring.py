"""The tokens of a tile in shared memory, as `wgmma` reads them, and the copies that put them there.

Each part of each stage has a row of 128 swizzled bytes for every token. Eight lanes copy one row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.work_tile import WorkTile, source_rows
from briskmoe.kernels.operands import Order
from briskmoe.specs import Gemm

_THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_BATCH = 5  # addresses that a lane has registers for
_ROW_BYTES, _AT_ONCE = gl.constexpr(128), gl.constexpr(16)  # the four warps copy so many tokens


@gluon.constexpr_function
def _item_bytes(gemm: Gemm) -> int:
    return 1 if gemm.precision == "a8" else 2


@gluon.constexpr_function
def part_count(gemm: Gemm) -> int:
    return gemm.tile.block_k * _item_bytes(gemm) // _ROW_BYTES.value


@gluon.jit
def address_of(stage: gl.tensor, PART: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    PART_BYTES: gl.constexpr = G.tile.block_m * _ROW_BYTES
    ring = ptx.reserve_shared(G.tile.stages * part_count(G) * PART_BYTES)
    return ring + (stage * part_count(G) + PART) * PART_BYTES


@gluon.jit
def rows_to_copy(order: Order, tile: WorkTile, G: gl.constexpr) -> gl.tuple:
    token, rows = ptx.opaque(gl.arange(0, 128, _THREADS) // 8), ()
    TOKENS: gl.constexpr = G.tile.block_m
    for start in gl.static_range(0, TOKENS, _AT_ONCE):
        rows += (source_rows(order, tile, token, start, G),)
    return rows


@gluon.constexpr_function
def _copy_text(gemm: Gemm) -> str:
    """The operands are a place in the ring, an address in row 0, a zero, the two parts' sizes, and the rows.

    Each copy depends on all addresses of its batch, which gives them registers of their own. In shared ones,
    each would wait until the one before had read them. The zero keeps ptxas from hoisting any of this.
    """
    rows, pitch = gemm.tile.block_m // _AT_ONCE.value, gemm.stack.columns * _item_bytes(gemm)
    text = f".reg .pred p; .reg .b32 pitch, to, low; .reg .b64 from<{rows}>; add.s32 pitch, $3, {pitch};\n"
    for first in range(0, rows, _BATCH):
        batch = range(first, min(first + _BATCH, rows))
        text += "mov.b32 to, 0;\n"
        for at in batch:
            text += f"mad.wide.s32 from{at}, ${6 + at}, pitch, $2;"
            text += f"cvt.u32.u64 low, from{at}; xor.b32 to, to, low;\n"
        text += "mad.lo.s32 to, to, $3, $1;\n"
        for at in batch:
            text += f"setp.ge.s32 p, ${6 + at}, $3;\n"
            for part in range(part_count(gemm)):
                place = f"to + {(part * rows + at) * _AT_ONCE.value * _ROW_BYTES.value}"
                size = f"16, ${4 + part}" if gemm.stack.columns % gemm.tile.block_k else "16"
                text += f"@p cp.async.cg.shared.global [{place}], [from{at} + {128 * part}], {size};\n"
    return f"{{ {text} }}"


@gluon.constexpr_function
def _copy_constraints(rows: int) -> str:
    return "=r,r,l,r,r,r" + ",r" * rows


@gluon.jit
def copy_step(stage: gl.tensor, source: gl.tensor, rows: gl.tuple, step: gl.tensor, G: gl.constexpr) -> None:
    """Columns past the last become zeros. Absent tokens keep what they held, and give no results."""
    thread = gl.arange(0, 128, _THREADS)
    column = step * G.tile.block_k + thread % 8 * 16 // _item_bytes(G)
    sizes = [gl.where(column + first < G.stack.columns, 16, 0) for first in (0, _ROW_BYTES // _item_bytes(G))]
    into = address_of(stage, 0, G) + (thread ^ thread // 8 % 8) * 16
    operands = (into, source + column, stage >> 30, sizes[0], sizes[1]) + rows
    gl.inline_asm_elementwise(_copy_text(G), _copy_constraints(len(rows)), operands, gl.int32, False, 1)
