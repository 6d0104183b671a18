"""How the pipelined GEMM's programs share its work. A piece of work is one block of rows of one sorted tile.

Each program starts with the piece of its own number, and draws the rest from a counter. Fixed shares would
end unevenly, and drift apart until the tiles of one expert no longer met its weights in L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.hopper.registers import plain
from briskmoe.kernels.operands import Order
from briskmoe.specs import Gemm

_THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_FIELDS = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0])))


@gluon.constexpr_function
def row_blocks(gemm: Gemm) -> int:
    return ((gemm.slab or gemm.stack.rows) + 255) // 256


@gluon.jit
def start_draw(order: Order, draws: gl.tensor) -> gl.tensor:
    """Only `end_draw` waits for the counter. The last of all `draws` leaves it at 0, for the next GEMM."""
    text: gl.constexpr = """{ .reg .pred p; setp.eq.b32 p, $3, 0; mov.b32 $0, 0;
        @p atom.relaxed.gpu.global.inc.u32 $0, [$1], $2; }"""
    operands = [order.tile_count + 2, draws - 1, gl.arange(0, 128, _THREADS)]
    return gl.inline_asm_elementwise(text, "=&r,l,r,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def end_draw(ticket: gl.tensor) -> gl.tensor:
    return gl.num_programs(0) + gl.sum(ticket, 0)


@gluon.jit
def look_up(order: Order, work: gl.tensor, total: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The expert, first position, number of tokens and block of rows. Past the last, there are no tokens."""
    tile, block = work // row_blocks(G), work % row_blocks(G)
    expert, start, count = [gl.load(order.tiles + 4 * tile + field, work < total, 0) for field in (0, 1, 2)]
    return expert, start, count, block


@gluon.jit
def allocate_notices(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Through which a warp group tells the next what `look_up` gave."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 4], plain(1))


@gluon.jit
def post(notice: gl.shared_memory_descriptor, tile: gl.tuple) -> None:
    field = gl.arange(0, 4, _FIELDS)
    notice.store(
        gl.where(field < 2, gl.where(field == 0, tile[0], tile[1]), gl.where(field == 2, tile[2], tile[3]))
    )


@gluon.jit
def read(notice: gl.shared_memory_descriptor) -> gl.tuple:
    fields = notice.load(_FIELDS)
    expert, start, count, block = [
        gl.sum(gl.where(gl.arange(0, 4, _FIELDS) == at, fields, 0), 0) for at in (0, 1, 2, 3)
    ]
    return expert, start, count, block
