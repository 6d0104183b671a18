"""The shared memory through which a producer feeds two consumers, and the producer.

A tile is 256 weight rows and some tokens of one expert. Its columns pass through the ring a step at a time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from briskmoe.kernels.hopper import ptx, work
from briskmoe.kernels.hopper.registers import plain
from briskmoe.kernels.operands import Activations, Order, PackedStack
from briskmoe.kernels.runtime.gluon_names import barrier, load_gathered, load_tile
from briskmoe.specs import Gemm

_MOST_SHORT_STEPS = gl.constexpr(8)


class Ring(NamedTuple):
    """Each buffer has one entry for each stage.

    A tile's notice comes with its first step, its row and token scales with its last.
    """

    codes: gl.shared_memory_descriptor
    group_scales: gl.shared_memory_descriptor
    row_scales: gl.shared_memory_descriptor
    tokens: gl.tuple  # a buffer for each power of two in the tile's number of tokens
    token_scales: gl.tuple
    notices: gl.shared_memory_descriptor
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
def ring_steps(gemm: Gemm) -> int:
    return (gemm.stack.columns + gemm.tile.block_k - 1) // gemm.tile.block_k


@gluon.jit
def allocate(codes: gl.tensor, scales: gl.tensor, source: Activations, G: gl.constexpr) -> Ring:
    STAGES: gl.constexpr = G.tile.stages
    TYPE: gl.constexpr = source.data.dtype.element_ty  # type: ignore[attr-defined]
    tokens, token_scales = (), ()
    for piece in gl.static_range(piece_count(G.tile.block_m)):
        tokens += (
            gl.allocate_shared_memory(
                TYPE,
                [STAGES, piece_size(G.tile.block_m, piece), G.tile.block_k],
                gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth, rank=2),
            ),
        )
        token_scales += (
            gl.allocate_shared_memory(gl.float32, [STAGES, piece_size(G.tile.block_m, piece)], plain(1)),
        )
    if scales is None:  # blocks, or nothing that is used
        group_scales = gl.allocate_shared_memory(gl.int32, [STAGES, 256 if G.stack.group else 128], plain(1))
    else:
        group_scales = gl.allocate_shared_memory(gl.int32, [STAGES, 16, scales.block_shape[1]], scales.layout)
    ring = Ring(
        gl.allocate_shared_memory(gl.int32, [STAGES, 16, codes.block_shape[1], 128], codes.layout),
        group_scales,
        gl.allocate_shared_memory(gl.float32, [STAGES, 256], plain(1)),
        tokens,
        token_scales,
        work.allocate_notices(STAGES),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.filled.index(stage), 129)  # the tile copies, and each of the producer's threads
        mbarrier.init(ring.emptied.index(stage), 2)
    fence_async_shared()
    return ring


@gluon.jit
def members_of(
    buffers: gl.tuple, stage: gl.tensor, START: gl.constexpr, SIZE: gl.constexpr
) -> gl.shared_memory_descriptor:
    FIRST: gl.constexpr = buffers[0].shape[1]
    return buffers[START // FIRST].index(stage).slice(START % FIRST, SIZE)


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, G: gl.constexpr) -> gl.tuple:
    wraps = stage == G.tile.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def previous(stage: gl.tensor, G: gl.constexpr) -> gl.tensor:
    return gl.where(stage == 0, G.tile.stages, stage) - 1


@gluon.jit
def await_filled(ring: Ring, stage: gl.tensor, phase: gl.tensor, is_due: gl.tensor = True) -> None:
    mbarrier.wait(ring.filled.index(stage), phase, pred=is_due)
    # cp.async wrote the tokens through the generic proxy, and wgmma reads them through the async proxy.
    fence_async_shared()


@gluon.jit
def given_row(column: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """From a place in the accumulators, where gate and up alternate, to a row as it was given."""
    column = gl.minimum(column, G.stack.rows - 1)
    return column % 2 * G.stack.outputs + column // 2 if G.stack.gated else column


@gluon.jit
def _source_rows(
    order: Order,
    tile: gl.tuple,
    START: gl.constexpr,
    SIZE: gl.constexpr,
    LAYOUT: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    """The source rows of some of a tile's tokens, or -1."""
    start, count = tile[1], tile[2]
    member = gl.arange(0, SIZE, LAYOUT)
    if G.role == "up" and order.slot_of is not None:
        row = (
            gl.load(order.slot_of + (start + member) + START, member < count - START, 0).to(gl.uint32)
            // G.top_k
        )
    else:
        row = start + member + START
    return gl.where(member < count - START, row.to(gl.int32), -1)


@gluon.jit
def _copy_block_scales(
    into: gl.shared_memory_descriptor, stack: PackedStack, first: gl.tensor, block: gl.tensor, G: gl.constexpr
) -> None:
    """A fragment's two scales, repeated for each of its rows. `first` is the step's first fragment."""
    word = gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
    word = gl.max_contiguous(gl.multiple_of(word // 16 * 2 + word % 2, 2), 2) + block * 32
    load_gathered(into, stack.group_scale + first.to(gl.int64) * 2 + word, word < G.stack.rows // 8)


@gluon.jit
def _announce(ring: Ring, tile: gl.tuple, stage: gl.tensor, phase: gl.tensor) -> None:
    mbarrier.wait(ring.emptied.index(stage), phase)
    work.post(ring.notices.index(stage), tile)
    barrier()  # one thread's arrival releases it


@gluon.jit
def _produce_tile(
    operands: gl.tuple, tile: gl.tuple, stage: gl.tensor, phase: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    K: gl.constexpr = G.stack.columns
    GATHER: gl.constexpr = gl.BlockedLayout([1, 16 if G.precision == "a8" else 8], [4, 8], [4, 1], [1, 0])
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    ring, codes, scales, source, stack, order = operands
    TOKENS: gl.constexpr = G.tile.block_m
    CHUNK: gl.constexpr = min(TOKENS, 32 if TOKENS <= 64 else 64)
    expert, block, rows, scale_rows = tile[0], tile[3], (), ()
    for start in gl.static_range(0, TOKENS, CHUNK):
        rows += (_source_rows(order, tile, start, min(CHUNK, TOKENS - start), gl.SliceLayout(1, GATHER), G),)
    if source.scales is not None:
        for piece in gl.static_range(piece_count(TOKENS)):
            scale_rows += (
                _source_rows(order, tile, piece_start(TOKENS, piece), piece_size(TOKENS, piece), FLAT, G),
            )
    column = gl.arange(0, G.tile.block_k, gl.SliceLayout(0, GATHER))[None, :]
    _announce(ring, tile, stage, phase)
    for step in range(ring_steps(G)):
        filled = ring.filled.index(stage)
        mbarrier.wait(ring.emptied.index(stage), phase)
        mbarrier.expect(filled, codes.block_type.nbytes + (0 if scales is None else scales.block_type.nbytes))
        corner = [expert * (G.stack.rows // 16) + 16 * block, step * codes.block_shape[1], 0]
        load_tile(codes, corner, filled, ring.codes.index(stage))
        first_frag = (expert * ring_steps(G) + step) * (G.stack.rows // 16)
        if scales is not None:
            load_tile(scales, [first_frag + 16 * block, 0], filled, ring.group_scales.index(stage))
        first_row = source.data + (step * G.tile.block_k + column)
        zero = ptx.opaque(0)  # or each row would hold an address and a mask in registers
        for chunk in gl.static_range(len(rows)):
            row = rows[chunk][:, None]
            inside = row >= zero
            if K % G.tile.block_k:
                inside &= step * G.tile.block_k + column < K
            # Chunks past the last member keep what they held; their results are never stored.
            if chunk == 0 or tile[2] > chunk * CHUNK:
                load_gathered(
                    members_of(ring.tokens, stage, chunk * CHUNK, row.shape[0]),
                    first_row + (row | zero).to(gl.int64) * K,
                    inside,
                )
        if G.stack.format.has_blocks:
            _copy_block_scales(ring.group_scales.index(stage), stack, first_frag, block, G)
        if step == ring_steps(G) - 1:
            if stack.row_scale is not None:
                row_scales = stack.row_scale + expert * G.stack.rows
                load_gathered(
                    ring.row_scales.index(stage),
                    row_scales + given_row(256 * block + gl.arange(0, 256, FLAT), G),
                )
            if source.scales is not None:
                for piece in gl.static_range(len(scale_rows)):
                    scale_row = ptx.opaque(scale_rows[piece])
                    load_gathered(
                        ring.token_scales[piece].index(stage), source.scales + scale_row, scale_row >= 0
                    )
        async_copy.mbarrier_arrive(filled, increment_count=False)
        stage, phase = advance(stage, phase, G)
    return stage, phase


@gluon.jit
def produce(
    ring: Ring,
    codes: gl.tensor,
    scales: gl.tensor,
    source: Activations,
    stack: PackedStack,
    order: Order,
    G: gl.constexpr,
) -> None:
    operands = (ring, codes, scales, source, stack, order)
    # A short tile would end before its successor was known. A long one draws late, which evens out the ends.
    EARLY: gl.constexpr = ring_steps(G) <= _MOST_SHORT_STEPS
    total = gl.load(order.tile_count) * work.row_blocks(G)
    draws = total + gl.num_programs(0) if EARLY else total
    tile, stage, phase = work.look_up(order, gl.program_id(0), total, G), 0, 1
    ticket = work.start_draw(order, draws) if EARLY else 0
    while tile[2] > 0:
        if EARLY:
            following = work.look_up(order, work.end_draw(ticket), total, G)
            ticket = work.start_draw(order, draws)
        stage, phase = _produce_tile(operands, tile, stage, phase, G)
        if not EARLY:
            following = work.look_up(order, work.end_draw(work.start_draw(order, draws)), total, G)
        tile = following
    _announce(ring, tile, stage, phase)
    mbarrier.arrive(ring.filled.index(stage))
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
    ptx.leave()
