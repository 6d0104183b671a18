"""The shared memory through which a producer feeds two consumers.

A tile is 256 weight rows and some tokens of one expert. Its columns pass through a step at a time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from briskmoe.checks.sizes import power_of_two
from briskmoe.kernels.nvidia.registers import plain
from briskmoe.kernels.nvidia.wgmma import limits, scheduler
from briskmoe.specs import Gemm

CODES_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(0, 32, rank=3))
_FILLERS = gl.constexpr(1 + 32 * limits.WARPS)  # the weights, and each of the producer's threads
_CONSUMERS, _BLOCK_N = gl.constexpr(limits.CONSUMERS), gl.constexpr(limits.BLOCK_N)
_power_of_two = gluon.constexpr_function(power_of_two)


class Pipeline(NamedTuple):
    """Each buffer has one entry for each stage, as `token_ring.py` has for the tokens.

    A tile's descriptor comes with its first step, its row and token scales with its last.
    """

    codes: gl.shared_memory_descriptor
    group_scales: gl.shared_memory_descriptor
    row_scales: gl.shared_memory_descriptor
    token_scales: gl.shared_memory_descriptor
    descriptors: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.constexpr_function
def k_steps(gemm: Gemm) -> int:
    return (gemm.stack.columns + gemm.tile.block_k - 1) // gemm.tile.block_k


@gluon.constexpr_function
def step_units(gemm: Gemm) -> int:
    """Of 512 bytes, in a fragment."""
    return gemm.tile.block_k * gemm.stack.bits // 256


@gluon.jit
def allocate(scales: gl.tensor, G: gl.constexpr) -> Pipeline:
    STAGES: gl.constexpr = G.tile.stages
    if G.stack.is_borrowed and G.stack.group:
        group_scales = gl.allocate_shared_memory(gl.float32, [STAGES, 16, 8, 256 // G.stack.group], plain(3))
    elif scales is None:  # never used
        group_scales = gl.allocate_shared_memory(gl.int32, [STAGES, 1], plain(1))
    else:
        group_scales = gl.allocate_shared_memory(gl.int32, [STAGES, 8, scales.block_shape[1]], scales.layout)
    pipeline = Pipeline(
        gl.allocate_shared_memory(
            gl.int32, [STAGES, 16, step_units(G), 128], plain(3) if G.stack.is_borrowed else CODES_LAYOUT
        ),
        group_scales,
        gl.allocate_shared_memory(gl.float32, [STAGES, _BLOCK_N], plain(1)),
        gl.allocate_shared_memory(gl.float32, [STAGES, _power_of_two(G.tile.block_m)], plain(1)),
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
