"""The tile scheduler. A program starts with the tile of its own number, and takes the rest from a counter.

Fixed shares would end unevenly, and drift apart until an expert's tiles no longer found its weights in L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia.registers import plain
from briskmoe.kernels.nvidia.work_tile import WorkTile
from briskmoe.kernels.operands import Order

_THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_FIELDS = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0])))


@gluon.jit
def request_tile(order: Order, requests: gl.tensor) -> gl.tensor:
    """Only `tile_index` waits for the counter. The last of all `requests` resets it for the next GEMM."""
    text: gl.constexpr = """{ .reg .pred p; setp.eq.b32 p, $3, 0; mov.b32 $0, 0;
        @p atom.relaxed.gpu.global.inc.u32 $0, [$1], $2; }"""
    operands = [order.tile_count + 2, requests - 1, gl.arange(0, 128, _THREADS)]
    return gl.inline_asm_elementwise(text, "=&r,l,r,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def tile_index(ticket: gl.tensor) -> gl.tensor:
    return gl.num_programs(0) + gl.sum(ticket, 0)


@gluon.jit
def allocate_descriptors(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Through which the producer hands each `WorkTile` to the consumers."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 4], plain(1))


@gluon.jit
def store_descriptor(descriptor: gl.shared_memory_descriptor, tile: WorkTile) -> None:
    field = gl.arange(0, 4, _FIELDS)
    first, last = gl.where(field == 0, tile.expert, tile.start), gl.where(field == 2, tile.tokens, tile.block)
    descriptor.store(gl.where(field < 2, first, last))


@gluon.jit
def load_descriptor(descriptor: gl.shared_memory_descriptor) -> WorkTile:
    fields = descriptor.load(_FIELDS)
    expert, start, tokens, block = [
        gl.sum(gl.where(gl.arange(0, 4, _FIELDS) == at, fields, 0), 0) for at in (0, 1, 2, 3)
    ]
    return WorkTile(expert, start, tokens, block)
