"""The grouped GEMM: one persistent program on each SM, with a producer and two consumers.

An expert's slots are shared evenly among its tiles in units of 32, and each tile runs the narrowest of up to
four widths that holds them. A tile adds along K in one order whatever its width, so it is batch invariant.

Where most experts have a single tile, weights are loaded with `evict_first`, so that a token's row stays in
L2 for its other experts. The up GEMM prefetches the first experts while it waits for the sort.
"""

from functools import partial
from typing import ClassVar

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from briskmoe.kernels.nvidia import prefill_launches, ptx
from briskmoe.kernels.nvidia.epilogue import epilogue_of
from briskmoe.kernels.nvidia.wgmma import audit
from briskmoe.kernels.nvidia.wgmma.consumer import consume
from briskmoe.kernels.nvidia.wgmma.pipeline import CODES_LAYOUT, allocate, step_units
from briskmoe.kernels.nvidia.wgmma.producer import produce
from briskmoe.kernels.nvidia.work_tile import row_blocks
from briskmoe.kernels.operands import WEIGHTS, Activations, Order, PackedStack, Routing
from briskmoe.kernels.ops.slots import await_inputs
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import Gemm, Target

_REGISTERS_PER_LANE = gl.constexpr(504)  # of the three warp groups together
_PREFETCHED_BYTES = gl.constexpr(8192)  # of each fragment; 17 MB in all


class GroupedGemm:
    PERMUTED: ClassVar[tuple[str, ...]] = "a16", "a8"
    HAS_L2_HINTS: ClassVar[bool] = True

    def __init__(self, gemm: Gemm, target: Target) -> None:
        aligned = "source.data", *WEIGHTS, "order", "out"
        self.kernel = Kernel(_pipelined, gemm, target, aligned=aligned, audit=audit.faults)
        self.gemm, self.blocks = gemm, row_blocks(gemm)

    def __call__(
        self,
        source: Activations,
        stack: PackedStack,
        routing: Routing | None,
        order: Order,
        out: torch.Tensor,
        expert_tiles: int = 0,
    ) -> None:
        """`expert_tiles` is how many tiles each expert probably has, or 0 if that is not known."""
        gemm, codes, scales = self.gemm, None, None
        if not gemm.stack.is_borrowed:
            codes = _codes_of(stack.codes, step_units(gemm))
            scales = None if stack.group_scale is None else _scales_of(stack.group_scale)
        # Not the whole routing, or each type of ids and of map would compile these large kernels again.
        weights = routing.weights if routing and gemm.weighted else None
        programs = min(order.tiles.shape[0] * self.blocks, self.kernel.target.sm_count)
        launch(self.kernel, (programs, 1), codes, scales, source, stack, weights, order, out, expert_tiles)


build_pipelined = partial(prefill_launches.sorted_batch, GroupedGemm)
build_batched = partial(prefill_launches.batched, GroupedGemm)


def _codes_of(codes: torch.Tensor, box_units: int) -> TensorDescriptor:
    experts, fragments, units, words = codes.shape
    spanned = (experts - 1) * codes.stride(0) // (units * words) + fragments  # a slab is a view
    shape, strides = [spanned, units, words], [units * words, words, 1]
    return TensorDescriptor(codes, shape, strides, [16, box_units, words], CODES_LAYOUT.value)


def _scales_of(group_scale: torch.Tensor) -> TensorDescriptor:
    """With a row for each strip of two fragments in each step."""
    experts, steps, fragments, words = group_scale.shape
    last_step = (experts - 1) * group_scale.stride(0) + (steps - 1) * group_scale.stride(1)
    shape, layout = [(last_step // words + fragments) // 2, 2 * words], gl.NVMMASharedLayout(0, 32, rank=2)
    return TensorDescriptor(group_scale, shape, [2 * words, 1], [8, 2 * words], layout)


@gluon.jit
def _prefetch_first_work(stack: PackedStack, expert_tiles: gl.tensor, G: gl.constexpr) -> None:
    """Memory is idle during the sort, so each program fetches the weights that it will probably start on."""
    FRAGS: gl.constexpr = G.stack.rows // 16
    WORDS: gl.constexpr = (G.stack.columns + 127) // 128 * 64 * G.stack.bits  # of a fragment
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    expert = gl.program_id(0) // (row_blocks(G) * expert_tiles)
    frag = gl.program_id(0) % row_blocks(G) * 16 + thread
    address = stack.codes + (expert * FRAGS + frag).to(gl.int64) * WORDS
    exists = (thread < 16) & (frag < FRAGS) & (expert < G.stack.experts)
    ptx.prefetch_bytes(address, min(4 * WORDS, _PREFETCHED_BYTES), exists)


@gluon.jit(repr=named("prefill_wgmma"))
def _pipelined(
    codes: gl.tensor,
    scales: gl.tensor,
    source: Activations,
    stack: PackedStack,
    weights: gl.tensor,
    order: Order,
    out: gl.tensor,
    expert_tiles: gl.tensor,
    G: gl.constexpr,
) -> None:
    CONSUMER_REGISTERS: gl.constexpr = 232 if G.tile.block_m > 128 else 224
    pipeline = allocate(scales, G)
    if G.evicts_weights:
        ptx.evict_tiles_first()
    if G.role == "up" and not G.stack.is_borrowed and expert_tiles > 0:
        _prefetch_first_work(stack, expert_tiles, G)
    await_inputs(G.dependent)
    gl.warp_specialize(
        [
            (consume, (pipeline, stack, weights, order, out, gl.constexpr(0), epilogue_of(G), G)),
            (consume, (pipeline, stack, weights, order, out, gl.constexpr(1), epilogue_of(G), G)),
            (produce, (pipeline, codes, scales, source, stack, order, G)),
        ],
        [4, 4],
        [CONSUMER_REGISTERS, _REGISTERS_PER_LANE - 2 * CONSUMER_REGISTERS],
    )
