"""The weighted sum of each token's slots, in the order of its choices."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.operands import Order, Routing
from briskmoe.kernels.ops.ptx import discard_line
from briskmoe.kernels.ops.slots import await_inputs, local_expert, release_early
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import LayerSpec, Target

_WIDTH = 1024


@dataclass(frozen=True)
class _Sum:
    columns: int
    pitch: int  # of the output
    experts: int
    top_k: int
    weighted: bool
    dependent: bool
    discards: bool
    width: int = _WIDTH


def combine(
    results: torch.Tensor,
    routing: Routing,
    order: Order | None,
    out: torch.Tensor,
    layer: LayerSpec,
    target: Target,
    scales: torch.Tensor | None = None,
    discards: bool = False,
    shared: torch.Tensor | None = None,
    gate: torch.Tensor | None = None,
) -> None:
    """Fill as many columns of `out` as `results` has. With `order`, the results are in sorted order.

    `scales` has a factor for each row of `results`, which the down GEMM did not apply.
    `discards` drops them from an NVIDIA L2, so that it need not write them back.
    Each token's row of `shared` is added too, times its `gate`.
    """
    tokens, columns = out.shape[0], results.shape[1]
    kernel, parts = _kernel(layer, columns, routing.slots // tokens, discards, target)
    launch(
        kernel, (tokens * parts, 1), results, scales, routing, order and order.position_of, shared, gate, out
    )


@functools.cache
def _kernel(layer: LayerSpec, columns: int, top_k: int, discards: bool, target: Target) -> tuple[Kernel, int]:
    """With the number of programs for each token."""
    sizes = columns, layer.down.rows, layer.up.experts, top_k
    constant = _Sum(*sizes, not layer.weight_on_input, target.dependent_launch, discards)
    aligned = "results", "position_of", "shared", "out"
    return Kernel(_combine, constant, target, aligned=aligned), cdiv(columns, _WIDTH)


@triton.jit
def _slots_of(
    token: tl.tensor, routing: Routing, position_of: tl.tensor, scales: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Each slot's row of the results or -1, and its factor.

    These are read before the wait: the down GEMM is the only kernel that can still be running, and it writes
    none of them.
    """
    TOP_K: tl.constexpr = S.top_k
    rows, factors = (), ()
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        if position_of is None:
            row = tl.where(local_expert(routing, slot, TOP_K, S.experts) >= 0, slot, -1)
        else:
            row = tl.load(position_of + slot)
        factor = tl.where(row >= 0, tl.load(routing.weights + slot) if S.weighted else 1.0, 0.0)
        rows += (row,)
        factors += (factor if scales is None else factor * tl.load(scales + row, row >= 0, 0.0),)
    return rows, factors


@triton.jit
def _sum(
    results: tl.tensor, rows: tl.tuple, factors: tl.tuple, first_column: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = S.width
    total, column = tl.zeros([WIDTH], tl.float32), first_column + tl.arange(0, WIDTH)
    policy: tl.constexpr = "evict_first" if S.discards else ""
    for choice in tl.static_range(len(rows)):
        address = results + rows[choice].to(tl.int64) * S.columns + column
        values = tl.load(address, (rows[choice] >= 0) & (column < S.columns), 0.0, eviction_policy=policy)
        total += values.to(tl.float32) * factors[choice]
    return total


@triton.jit
def _discard(results: tl.tensor, rows: tl.tuple, first_column: tl.tensor, S: tl.constexpr) -> None:
    """The whole lines that this program has summed."""
    SIZE: tl.constexpr = 2  # of a bf16
    byte = first_column * SIZE + 128 * tl.arange(0, S.width * SIZE // 128)
    tl.debug_barrier()
    for choice in tl.static_range(len(rows)):
        row = (results + rows[choice].to(tl.int64) * S.columns).to(tl.pointer_type(tl.int8))
        discard_line(row + byte, (rows[choice] >= 0) & (byte + 128 <= S.columns * SIZE))


@triton.jit(repr=named("combine"))
def _combine(
    results: tl.tensor,
    scales: tl.tensor,
    routing: Routing,
    position_of: tl.tensor,
    shared: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
) -> None:
    release_early(S.dependent)
    PARTS: tl.constexpr = (S.columns + S.width - 1) // S.width
    token, first_column = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * S.width
    rows, factors = _slots_of(token, routing, position_of, scales, S)
    factor = 1.0 if gate is None else tl.load(gate + token)
    await_inputs(S.dependent)
    total = _sum(results, rows, factors, first_column, S)
    if shared is not None:
        total += _sum(shared, (token,), (factor,), first_column, S)
    column = first_column + tl.arange(0, total.shape[0])
    tl.store(out + token.to(tl.int64) * S.pitch + column, total, column < S.columns)
    if S.discards:
        _discard(results, rows, first_column, S)
