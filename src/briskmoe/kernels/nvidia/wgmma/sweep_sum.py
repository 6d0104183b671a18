"""The sweep's sums. Slots' results pass through the pipeline in the place of weights, some tokens at a time.

A stage's row scales then hold which row of the results each slot has, or -1, and its routing weight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.registers import plain
from briskmoe.kernels.nvidia.wgmma import limits
from briskmoe.kernels.nvidia.wgmma.main_loop import release
from briskmoe.kernels.nvidia.wgmma.pipeline import Pipeline, advance
from briskmoe.kernels.nvidia.work_tile import WorkTile
from briskmoe.kernels.ops.ptx import discard_line
from briskmoe.kernels.runtime.gluon_names import barrier, load_gathered, reinterpret
from briskmoe.specs import Gemm

_COLUMNS, _CONSUMERS = gl.constexpr(limits.BLOCK_N), gl.constexpr(limits.CONSUMERS)
_SLOTS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_PAIRS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
_COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
_summed_slots = gluon.constexpr_function(limits.summed_slots)


@gluon.constexpr_function
def _stage_slots(gemm: Gemm) -> int:
    return _summed_slots(gemm.stack)


@gluon.constexpr_function
def _stage_tokens(gemm: Gemm) -> int:
    return _summed_slots(gemm.stack) // gemm.top_k


@gluon.jit
def _rows_in(pipeline: Pipeline, stage: gl.tensor, G: gl.constexpr) -> gl.shared_memory_descriptor:
    held = reinterpret(pipeline.row_scales.index(stage), gl.int32, [_COLUMNS], plain(1))
    return held.slice(0, _stage_slots(G))


@gluon.jit
def _load_stage(
    values: gl.tensor, work: WorkTile, done: gl.tensor, LAYOUT: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    """Of each slot in the stage that follows `done` tokens, or -1."""
    index = ptx.opaque(gl.arange(0, _stage_slots(G), LAYOUT))
    exists = index < gl.minimum(work.tokens - done, _stage_tokens(G)) * G.top_k
    return gl.load(values + (work.start + done) * G.top_k + index, exists, -1)


@gluon.jit
def load_slots(
    position_of: gl.tensor, weights: gl.tensor, work: WorkTile, done: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """One stage's positions as its copies need them, and its positions and weights for the consumers."""
    copied = _load_stage(position_of, work, done, gl.SliceLayout(1, _COPIES), G)
    position = _load_stage(position_of, work, done, _SLOTS, G)
    weight = gl.full_like(position, 1, dtype=gl.float32)
    if weights is not None:
        weight = _load_stage(weights, work, done, _SLOTS, G)
    return copied, position, weight


@gluon.jit
def copy_results(
    pipeline: Pipeline,
    operands: gl.tuple,
    work: WorkTile,
    slots: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    G: gl.constexpr,
) -> gl.tuple:
    """`slots` are those of the first stage."""
    SLOTS: gl.constexpr = _stage_slots(G)
    results, first_row, position_of, weights = operands
    column = gl.arange(0, _COLUMNS, gl.SliceLayout(0, _COPIES))[None, :]
    for done in range(0, work.tokens, _stage_tokens(G)):
        copied, position, weight = slots
        address = results + (first_row + copied[:, None]) * _COLUMNS + column
        exists = copied[:, None] >= 0
        row, weight = gl.where(position >= 0, first_row + position, -1), gl.where(position >= 0, weight, 0.0)
        slots = load_slots(position_of, weights, work, done + _stage_tokens(G), G)
        mbarrier.wait(pipeline.emptied.index(stage), phase)
        into = reinterpret(pipeline.codes.index(stage), gl.bfloat16, [SLOTS, _COLUMNS], plain(2))
        load_gathered(into, address, exists)
        _rows_in(pipeline, stage, G).store(row)
        pipeline.row_scales.index(stage).slice(SLOTS, SLOTS).store(weight)
        barrier()
        mbarrier.arrive(pipeline.filled.index(stage))
        async_copy.mbarrier_arrive(pipeline.filled.index(stage), increment_count=False)
        stage, phase = advance(stage, phase, G)
    return stage, phase


@gluon.jit
def add_results(
    pipeline: Pipeline,
    results: gl.tensor,
    out: gl.tensor,
    work: WorkTile,
    stage: gl.tensor,
    phase: gl.tensor,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """The consumers take turns at the tokens. They add in the order of `ops/combine.py`."""
    SLOTS: gl.constexpr = _stage_slots(G)
    column = ~work.block * _COLUMNS + gl.arange(0, _COLUMNS, _PAIRS)
    for done in range(0, work.tokens, _stage_tokens(G)):
        mbarrier.wait(pipeline.filled.index(stage), phase)
        values = reinterpret(pipeline.codes.index(stage), gl.bfloat16, [SLOTS, _COLUMNS], plain(1))
        weights = reinterpret(pipeline.row_scales.index(stage), gl.float32, [_COLUMNS, 1], plain(1))
        totals = ()
        for token in gl.static_range(CONSUMER, _stage_tokens(G), _CONSUMERS):
            total = gl.zeros([_COLUMNS], gl.float32, _PAIRS)
            for slot in gl.static_range(token * G.top_k, (token + 1) * G.top_k):
                total += values.index(slot).load(_PAIRS).to(gl.float32) * weights.index(SLOTS + slot).load(
                    _PAIRS
                )
            totals += (total,)
        half = _rows_in(pipeline, stage, G).slice(CONSUMER * SLOTS // _CONSUMERS, SLOTS // _CONSUMERS)
        row = half.load(gl.SliceLayout(1, _LINES))[:, None]
        release(pipeline, stage, True)
        address = out + (work.start + done).to(gl.int64) * G.stack.rows + column
        for turn in gl.static_range(len(totals)):
            exists = done + CONSUMER + turn * _CONSUMERS < work.tokens
            gl.store(address + (CONSUMER + turn * _CONSUMERS) * G.stack.rows, totals[turn], exists)
        line = gl.arange(0, 4, gl.SliceLayout(0, _LINES))[None, :]
        discard_line(results + (row * _COLUMNS + _COLUMNS // 4 * line), row >= 0)
        stage, phase = advance(stage, phase, G)
    return stage, phase
