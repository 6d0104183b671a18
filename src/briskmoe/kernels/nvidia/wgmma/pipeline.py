"""The shared memory through which a producer feeds two consumers.

A tile is 256 weight rows and some tokens of one expert. Its columns pass through a step at a time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from briskmoe.kernels.nvidia.registers import plain
from briskmoe.kernels.nvidia.wgmma import limits, scheduler
from briskmoe.kernels.operands import Activations
from briskmoe.specs import Gemm

CODES_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(0, 32, rank=3))
_FILLERS = gl.constexpr(1 + 32 * limits.WARPS)  # the weights, and each of the producer's threads
_CONSUMERS, _BLOCK_N = gl.constexpr(limits.CONSUMERS), gl.constexpr(limits.BLOCK_N)


class Pipeline(NamedTuple):
    """Each buffer has one entry for each stage.

    A tile's descriptor comes with its first step, its row and token scales with its last.
    """

    codes: gl.shared_memory_descriptor
    group_scales: gl.shared_memory_descriptor
    row_scales: gl.shared_memory_descriptor
    tokens: gl.tuple  # a buffer for each power of two in the tile's number of tokens
    token_scales: gl.tuple
    descriptors: gl.shared_memory_descriptor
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
def k_steps(gemm: Gemm) -> int:
    return (gemm.stack.columns + gemm.tile.block_k - 1) // gemm.tile.block_k


@gluon.constexpr_function
def step_units(gemm: Gemm) -> int:
    """Of 512 bytes, in a fragment."""
    return gemm.tile.block_k * gemm.stack.bits // 256


@gluon.jit
def allocate(scales: gl.tensor, source: Activations, G: gl.constexpr) -> Pipeline:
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
    if G.stack.is_borrowed and G.stack.group:
        group_scales = gl.allocate_shared_memory(gl.float32, [STAGES, 16, 8, 256 // G.stack.group], plain(3))
    elif scales is None:  # blocks, or nothing that is used
        group_scales = gl.allocate_shared_memory(gl.int32, [STAGES, 256 if G.stack.group else 128], plain(1))
    else:
        group_scales = gl.allocate_shared_memory(gl.int32, [STAGES, 16, scales.block_shape[1]], scales.layout)
    pipeline = Pipeline(
        gl.allocate_shared_memory(
            gl.int32, [STAGES, 16, step_units(G), 128], plain(3) if G.stack.is_borrowed else CODES_LAYOUT
        ),
        group_scales,
        gl.allocate_shared_memory(gl.float32, [STAGES, _BLOCK_N], plain(1)),
        tokens,
        token_scales,
        scheduler.allocate_descriptors(STAGES),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(pipeline.filled.index(stage), _FILLERS)
        mbarrier.init(pipeline.emptied.index(stage), _CONSUMERS)
    fence_async_shared()
    return pipeline


@gluon.jit
def rows_of(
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
def await_filled(pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, is_due: gl.tensor = True) -> None:
    mbarrier.wait(pipeline.filled.index(stage), phase, pred=is_due)
    # cp.async wrote the tokens through the generic proxy, and wgmma reads them through the async proxy.
    fence_async_shared()
