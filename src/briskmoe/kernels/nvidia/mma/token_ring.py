"""Two steps of a tile's tokens in shared memory: one is copied while the other is multiplied.

A step is [4 groups of 32 columns, tokens, words], so a warp's load for eight tokens is contiguous.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import power_of_two
from briskmoe.kernels.nvidia.mma import limits
from briskmoe.kernels.nvidia.mma.in_place import first_column, run_columns
from briskmoe.kernels.nvidia.mma.main_loop import thread_layout
from briskmoe.kernels.nvidia.registers import index_along, plain, take_apart
from briskmoe.kernels.nvidia.work_tile import WorkTile, source_rows
from briskmoe.kernels.operands import Order
from briskmoe.kernels.runtime.gluon_names import load_gathered, reinterpret
from briskmoe.specs import Gemm

STAGES = gl.constexpr(limits.TOKEN_STAGES)
_power_of_two = gluon.constexpr_function(power_of_two)  # Gluon's tensors and buffers have no other sizes


@gluon.constexpr_function
def _group_words(gemm: Gemm) -> int:
    return 16 if gemm.precision == "a16" else 8


@gluon.constexpr_function
def _copy_layout(gemm: Gemm, tokens: int) -> gl.BlockedLayout:
    """A warp reads 64 bytes of eight tokens at a time, so that a lane holds the addresses of few rows."""
    if run_columns(gemm.stack) > 8:  # two groups share each sector
        warps = min(gemm.tile.warps, tokens // 4)
        return gl.BlockedLayout([1, 1, 4], [2, 4, 4], [gemm.tile.warps // warps, warps, 1], [2, 0, 1])
    lanes, warps = 4 if gemm.precision == "a16" else 2, min(gemm.tile.warps, tokens // 8)
    return gl.BlockedLayout(
        [1, 1, 4], [4 // lanes, 8, lanes], [gemm.tile.warps // warps, warps, 1], [2, 1, 0]
    )


@gluon.jit
def allocate(G: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        gl.int32, [STAGES, 4, _power_of_two(G.tile.block_m), _group_words(G)], plain(3)
    )


@gluon.jit
def rows_to_copy(order: Order, tile: WorkTile, WIDTH: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    TOKENS: gl.constexpr = _power_of_two(WIDTH)
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, _copy_layout(G, TOKENS)))
    return source_rows(order, tile, gl.arange(0, TOKENS, LAYOUT), 0, G)[None, :][:, :, None]


@gluon.jit
def copy_step(
    ring: gl.shared_memory_descriptor, source: gl.tensor, rows: gl.tensor, step: gl.tensor, G: gl.constexpr
) -> None:
    """Absent tokens and columns become zeros."""
    WORDS: gl.constexpr = _group_words(G)
    GROUPS: gl.constexpr = G.stack.columns // 32
    LAYOUT: gl.constexpr = _copy_layout(G, rows.shape[1])
    group, word = index_along(0, 4, LAYOUT), index_along(2, WORDS, LAYOUT)
    start = source.to(gl.pointer_type(gl.int32)) + (rows.to(gl.int64) * GROUPS + 4 * step) * WORDS
    if run_columns(G.stack) > 8:  # the ring gets them in the order of the weights' columns
        column = group // 2 * first_column(G.stack, 2) + group % 2 * 8 + word // 4 * run_columns(G.stack)
        offset, group = column // 8 * 4 + word % 4, column // 32
    else:
        offset = group * WORDS + word
    exists = (rows >= 0) & (4 * step + group < GROUPS) if GROUPS % 4 else rows >= 0
    load_gathered(ring.index(step % STAGES).slice(0, rows.shape[1], 1), start + offset, exists)


@gluon.jit
def load_tokens(
    tokens: gl.shared_memory_descriptor, GROUP: gl.constexpr, BLOCK: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """The lane's eight columns of one group, in the tile's `BLOCK`-th eight tokens."""
    WORDS: gl.constexpr = _group_words(G) // 4
    BLOCKS: gl.constexpr = tokens.shape[1] // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, WORDS], [1, 1, 32, 1], [G.tile.warps, 1, 1, 1], [3, 2, 1, 0]
    )
    blocks = reinterpret(tokens, gl.int32, [4 * BLOCKS, 1, 1, 32, WORDS], plain(4))
    return take_apart(blocks.index(GROUP * BLOCKS + BLOCK).load(LAYOUT), thread_layout(G))
