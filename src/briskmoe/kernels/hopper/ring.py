"""The shared memory through which a producer feeds two consumers, and the producer.

A tile is 256 weight rows and some tokens of one expert. Its columns pass through the ring a step at a time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from briskmoe.kernels.compiler import load_gathered, load_tile
from briskmoe.kernels.hopper.decode import scale_words
from briskmoe.kernels.hopper.registers import plain
from briskmoe.kernels.operands import Activations, Order, PackedStack
from briskmoe.kernels.specs import Product


class Ring(NamedTuple):
    """Each buffer has one entry for each stage. The row and token scales come with a tile's last step."""

    codes: gl.shared_memory_descriptor
    group_scales: gl.shared_memory_descriptor
    row_scales: gl.shared_memory_descriptor
    tokens: gl.tuple  # a buffer for each power of two in the tile's number of tokens
    token_scales: gl.tuple
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.constexpr_function
def piece_count(tokens: int) -> int:
    return tokens.bit_count()


@gluon.constexpr_function
def piece_size(tokens: int, index: int) -> int:
    """Tensors have powers of two for sizes, so other numbers of tokens come in pieces, largest first."""
    return [1 << bit for bit in range(9, -1, -1) if tokens >> bit & 1][index]


@gluon.constexpr_function
def piece_start(tokens: int, index: int) -> int:
    return tokens & -2 * piece_size(tokens, index)


@gluon.constexpr_function
def ring_steps(product: Product) -> int:
    return (product.stack.columns + product.tile.depth - 1) // product.tile.depth


@gluon.constexpr_function
def row_blocks(product: Product) -> int:
    return (product.stack.rows + 255) // 256


@gluon.jit
def allocate(codes: gl.tensor, source: Activations, P: gl.constexpr) -> Ring:
    STAGES: gl.constexpr = P.tile.stages
    TYPE: gl.constexpr = source.data.dtype.element_ty
    tokens, token_scales = (), ()
    for piece in gl.static_range(piece_count(P.tile.tokens)):
        tokens += (
            gl.allocate_shared_memory(
                TYPE,
                [STAGES, piece_size(P.tile.tokens, piece), P.tile.depth],
                gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth, rank=2),
            ),
        )
        token_scales += (gl.allocate_shared_memory(gl.float32, [STAGES, piece_size(P.tile.tokens, piece)], plain(1)),)
    ring = Ring(
        gl.allocate_shared_memory(gl.int32, [STAGES, 16, codes.block_shape[1], 128], codes.layout),
        gl.allocate_shared_memory(gl.int32, [STAGES, 128 * max(scale_words(P.stack), 1)], plain(1)),
        gl.allocate_shared_memory(gl.float32, [STAGES, 256], plain(1)),
        tokens,
        token_scales,
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.filled.index(stage), 129)  # the tile copy, and each of the producer's threads
        mbarrier.init(ring.emptied.index(stage), 2)
    fence_async_shared()
    return ring


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, P: gl.constexpr) -> gl.tuple:
    wraps = stage == P.tile.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def tile_at(order: Order, work: gl.tensor, total: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """The expert, first position and number of tokens of a piece of work, if there is one."""
    entry = order.tiles + 4 * (work // row_blocks(P))
    return gl.load(entry, work < total, 0), gl.load(entry + 1, work < total, 0), gl.load(entry + 2, work < total, 0)


@gluon.jit
def given_row(column: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """From a place in the accumulators, where gate and up alternate, to a row as it was given."""
    column = gl.minimum(column, P.stack.rows - 1)
    return column % 2 * P.stack.outputs + column // 2 if P.stack.gated else column


@gluon.jit
def _source_rows(
    order: Order, start: gl.tensor, count: gl.tensor, LAYOUT: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """For each piece, the rows of the source that it gathers, or -1."""
    rows = ()
    for piece in gl.static_range(piece_count(P.tile.tokens)):
        member = piece_start(P.tile.tokens, piece) + gl.arange(0, piece_size(P.tile.tokens, piece), LAYOUT)
        if P.role == "up":
            rows += (gl.load(order.slot_of + start + member, member < count, -P.top_k) // P.top_k,)
        else:
            rows += (gl.where(member < count, start + member, -1),)
    return rows


@gluon.jit
def _copy_group_scales(
    into: gl.shared_memory_descriptor, stack: PackedStack, expert: gl.tensor, block: gl.tensor, step: gl.tensor,
    P: gl.constexpr,
) -> None:
    WORDS: gl.constexpr = scale_words(P.stack)
    BY_BLOCK: gl.constexpr = P.stack.format == "fp8_block"
    STRIP: gl.constexpr = WORDS if BY_BLOCK else 8 * WORDS
    word = gl.arange(0, 128 * WORDS, gl.BlockedLayout([min(WORDS, 4)], [32], [4], [0]))
    if BY_BLOCK:  # a strip's two scales, repeated for each of its rows
        word = gl.max_contiguous(gl.multiple_of(word // 16 * 2 + word % 2, 2), 2)
    word += block * (16 * STRIP)
    first = (expert * ring_steps(P) + step).to(gl.int64) * (P.stack.rows // 16 * STRIP)
    load_gathered(into, stack.group_scale + first + word, word < P.stack.rows // 16 * STRIP)


@gluon.jit
def produce(
    ring: Ring, codes: gl.tensor, source: Activations, stack: PackedStack, order: Order, P: gl.constexpr
) -> None:
    K: gl.constexpr = P.stack.columns
    GATHER: gl.constexpr = gl.BlockedLayout([1, 16 if P.precision == "a8" else 8], [4, 8], [4, 1], [1, 0])
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    total = gl.load(order.tile_count) * row_blocks(P)
    upcoming = tile_at(order, gl.program_id(0), total, P)
    stage, phase = 0, 1
    for work in range(gl.program_id(0), total, gl.num_programs(0)):
        expert, start, count = upcoming
        block = work % row_blocks(P)
        rows = _source_rows(order, start, count, gl.SliceLayout(1, GATHER), P)
        if source.scales is not None:
            scale_rows = _source_rows(order, start, count, FLAT, P)
        upcoming = tile_at(order, work + gl.num_programs(0), total, P)
        for step in range(ring_steps(P)):
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.emptied.index(stage), phase)
            mbarrier.expect(filled, codes.block_type.nbytes)
            corner = [expert * (P.stack.rows // 16) + 16 * block, step * codes.block_shape[1], 0]
            load_tile(codes, corner, filled, ring.codes.index(stage))
            column = step * P.tile.depth + gl.arange(0, P.tile.depth, gl.SliceLayout(0, GATHER))[None, :]
            for piece in gl.static_range(len(rows)):
                row = rows[piece][:, None]
                inside = (row >= 0) & (column < K) if K % P.tile.depth else row >= 0
                into = ring.tokens[piece].index(stage)
                load_gathered(into, source.data + (row * K + column), inside)
            if P.stack.group:
                _copy_group_scales(ring.group_scales.index(stage), stack, expert, block, step, P)
            if step == ring_steps(P) - 1:
                if stack.row_scale is not None:
                    row_scales = stack.row_scale + expert * P.stack.rows
                    row_scales += given_row(256 * block + gl.arange(0, 256, FLAT), P)
                    load_gathered(ring.row_scales.index(stage), row_scales)
                if source.scales is not None:
                    for piece in gl.static_range(len(rows)):
                        token_scales = source.scales + gl.maximum(scale_rows[piece], 0)
                        load_gathered(ring.token_scales[piece].index(stage), token_scales)
            async_copy.mbarrier_arrive(filled, increment_count=False)
            stage, phase = advance(stage, phase, P)
    async_copy.commit_group()
    async_copy.wait_group(0)
