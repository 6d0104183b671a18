"""The router's GEMM for a few tokens, from memory straight to registers.

It takes almost no shared memory, so it starts beside the streamed GEMMs and prefetches while they end.
"""

import functools
from dataclasses import dataclass

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.mma import main_loop
from briskmoe.kernels.nvidia.mma.instructions import multiply_32_columns
from briskmoe.kernels.ops.slots import await_inputs
from briskmoe.kernels.routers import MOST_PARTS
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import Target, Tile

_WARPS = 8
_MOST_STAGES = 8  # loads of 32 bf16 columns that a warp has in flight; longer rows are cut into more parts


@dataclass(frozen=True)
class _RouterGemm:
    experts: int
    columns: int
    tile: Tile
    dependent: bool


def router_logits(
    x: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor | None, invariant: bool, target: Target
) -> torch.Tensor:
    """As `ops.router_gemm.router_logits`, but not for fp16. A long batch would get other bits."""
    tokens, (experts, columns) = x.shape[0], weight.shape
    kernel, part_count = _kernel(experts, columns, weight.element_size(), target)
    parts = x.new_empty((tokens, part_count, experts + (gate is not None)), dtype=torch.float32)
    launch(kernel, (cdiv(tokens, 8) * cdiv(parts.shape[2], 16), part_count), x, weight, gate, parts, tokens)
    return parts


@functools.cache
def _kernel(experts: int, columns: int, weight_bytes: int, target: Target) -> tuple[Kernel, int]:
    # Short rows too have two parts, so that more SMs read them.
    parts = max(cdiv(columns * weight_bytes, 64 * _WARPS * _MOST_STAGES), min(columns // 1024, 2))
    parts = min(parts, MOST_PARTS)
    tile = Tile(16, 8, 32, _WARPS, cdiv(columns, 32 * _WARPS * parts), _WARPS)
    return Kernel(
        _logits, _RouterGemm(experts, columns, tile, target.dependent_launch), target, _WARPS
    ), parts


@gluon.jit
def _load_run(address: gl.tensor, mask: gl.tensor) -> gl.tuple:
    """Eight columns."""
    WORDS: gl.constexpr = address.dtype.element_ty.primitive_bitwidth // 4
    return ptx.load_words(address.to(gl.pointer_type(gl.int32)), mask, WORDS, ptx.ONCE)


@gluon.jit
def _bf16_terms(words: gl.tuple) -> gl.tuple:
    """Runs of bf16 pairs that add up to a run of eight. Each takes the next eight bits of a float32."""
    terms = (words,)
    if len(words) == 8:
        terms = ()
        for _ in gl.static_range(3):
            terms += (
                [
                    ptx.pick_bytes(pair[0], pair[1], 0x7632)
                    for pair in (words[:2], words[2:4], words[4:6], words[6:])
                ],
            )
            words = [_without_bf16(word) for word in words]
    return terms


@gluon.jit
def _without_bf16(word: gl.tensor) -> gl.tensor:
    rest = word.to(gl.float32, bitcast=True) - (word & -0x10000).to(gl.float32, bitcast=True)
    return rest.to(gl.int32, bitcast=True)


@gluon.jit(repr=named("router_gemm_decode"))
def _logits(
    x: gl.tensor, weight: gl.tensor, gate: gl.tensor, parts: gl.tensor, tokens: gl.tensor, G: gl.constexpr
) -> None:
    """A program multiplies 16 rows with 8 tokens, over one part of the columns."""
    STAGES: gl.constexpr = G.tile.stages
    DEPTH: gl.constexpr = 32 * STAGES * G.tile.warps
    N: gl.constexpr = G.experts + (0 if gate is None else 1)
    BLOCKS: gl.constexpr = (N + 15) // 16
    frags, part, lane = main_loop.place(gl.program_id(0) % BLOCKS, G)
    first_token, first_column = gl.program_id(0) // BLOCKS * 8, gl.program_id(1) * DEPTH
    experts = [16 * frags[0] + 8 * half + lane // 4 for half in (0, 1)]
    rows = [weight + gl.minimum(expert, G.experts - 1) * G.columns for expert in experts]
    if gate is not None:
        rows = (
            gl.where(experts[0] < G.experts, rows[0], gate),
            gl.where(experts[1] < G.experts, rows[1], gate),
        )
    column = first_column + 32 * STAGES * part + 8 * (lane % 4)
    rows += (x + gl.minimum(first_token + lane // 4, tokens - 1) * G.columns,)
    for stage in gl.static_range(STAGES):
        for operand in gl.static_range(3):
            ptx.prefetch_line(rows[operand] + gl.minimum(column + 32 * stage, G.columns - 1))
    await_inputs(G.dependent)
    loaded = ()
    for stage in gl.static_range(STAGES):
        inside = column + 32 * stage < G.columns if G.columns % DEPTH else None
        loaded += ([_load_run(row + column + 32 * stage, inside) for row in rows],)
    ptx.keep_order()
    accumulators = main_loop.zeros(4, G)
    for stage in gl.static_range(STAGES):
        upper, lower = _bf16_terms(loaded[stage][0]), _bf16_terms(loaded[stage][1])
        for term in gl.static_range(len(upper)):
            accumulators = multiply_32_columns(upper[term], lower[term], loaded[stage][2], accumulators)
    accumulators = main_loop.reduce_over_columns(accumulators, part, lane, G)
    for index in gl.static_range(4):
        token, expert = first_token + 2 * (lane % 4) + index % 2, experts[index // 2]
        address = parts + (token * gl.num_programs(1) + gl.program_id(1)) * N + expert
        gl.store(address, accumulators[index], (token < tokens) & (expert < N))
