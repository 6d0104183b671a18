"""The router's own GEMM, with float32 sums. Short batches split K, so that every SM reads some weights."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.ops.slots import await_inputs
from briskmoe.kernels.routers import MOST_SPLIT_TOKENS
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import Target, Tile

_MOST_PARTS = 16


@dataclass(frozen=True)
class _RouterGemm:
    experts: int
    columns: int
    tile: Tile
    dependent: bool


def router_logits(
    x: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor | None, invariant: bool, target: Target
) -> torch.Tensor:
    """Float32 [T, parts of K, E], to be summed over its parts. The `gate` row gives one more column."""
    tokens, (experts, columns) = x.shape[0], weight.shape
    is_short = tokens <= MOST_SPLIT_TOKENS and not invariant
    kernel, tile = _kernel(experts, columns, is_short, x.dtype == weight.dtype, target)
    parts = x.new_empty((tokens, tile.split_k, experts + (gate is not None)), dtype=torch.float32)
    grid = cdiv(tokens, tile.block_m) * cdiv(parts.shape[2], tile.block_n), tile.split_k
    launch(kernel, grid, x, weight, gate, parts, tokens)
    return parts


@functools.cache
def _kernel(
    experts: int, columns: int, is_short: bool, is_one_term: bool, target: Target
) -> tuple[Kernel, Tile]:
    tile = Tile(64, 64, 64, 4, 2 if target.is_amd else 3)
    if is_short:
        depth = 512 if is_one_term else 128  # the terms of a deeper step would spill
        tile = Tile(16, 16, depth, 4, 1, cdiv(columns, depth * cdiv(columns, depth * _MOST_PARTS)))
    gemm = _RouterGemm(experts, columns, tile, target.dependent_launch)
    return Kernel(_logits, gemm, target, tile.warps, tile.stages, aligned=("x", "weight", "gate")), tile


@triton.jit
def _bf16_terms(values: tl.tensor) -> tl.tuple:
    """bf16 tensors that add up to `values`, since matrix units would round float32 to fewer bits."""
    terms = (values.to(tl.bfloat16),)
    for _ in tl.static_range(0 if values.dtype == tl.bfloat16 else values.dtype.primitive_bitwidth // 16):
        values = values.to(tl.float32) - terms[len(terms) - 1].to(tl.float32)
        terms += (values.to(tl.bfloat16),)
    return terms


@triton.jit(repr=named("router_gemm"))
def _logits(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, parts: tl.tensor, tokens: tl.tensor, G: tl.constexpr
) -> None:
    BLOCK_M: tl.constexpr = G.tile.block_m
    BLOCK_N: tl.constexpr = G.tile.block_n
    BLOCK_K: tl.constexpr = G.tile.block_k
    N: tl.constexpr = G.experts + (0 if gate is None else 1)
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    STEPS: tl.constexpr = (G.columns + BLOCK_K * G.tile.split_k - 1) // (BLOCK_K * G.tile.split_k)
    token = (tl.program_id(0) // BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    expert = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    rows = weight + tl.minimum(expert, G.experts - 1) * G.columns
    await_inputs(G.dependent)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(STEPS):
        column = (tl.program_id(1) * STEPS + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = column < G.columns
        a = tl.load(x + token * G.columns + column[None, :], (token < tokens) & inside[None, :], 0.0)
        b = tl.load(rows + column[:, None], inside[:, None], 0.0)
        if gate is not None:
            b = tl.where(expert < G.experts, b, tl.load(gate + column[:, None], inside[:, None], 0.0))
        if a.dtype == b.dtype:
            total = tl.dot(a, b, total)
        else:
            a_terms, b_terms = _bf16_terms(a), _bf16_terms(b)
            for index in tl.static_range(len(a_terms) * len(b_terms)):
                total = tl.dot(a_terms[index // len(b_terms)], b_terms[index % len(b_terms)], total)
    address = parts + (token * G.tile.split_k + tl.program_id(1)) * N + expert
    tl.store(address, total, (token < tokens) & (expert < N))
