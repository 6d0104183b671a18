"""The grouped GEMM of cards without `wgmma`. A program multiplies one work tile.

Each warp has two fragments, whose weights go straight to registers, half a step ahead. More of them, or more
tokens, would spill.
"""

from functools import partial
from typing import ClassVar

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from briskmoe.kernels.nvidia import prefill_launches, ptx
from briskmoe.kernels.nvidia.epilogue import by_token, copy_scales, epilogue_of, scale_results
from briskmoe.kernels.nvidia.mma import limits, main_loop, token_ring
from briskmoe.kernels.nvidia.mma.prefill_loop import multiply_half
from briskmoe.kernels.nvidia.mma.weights import load_weights, step_count
from briskmoe.kernels.nvidia.registers import index_along, plain, stack_up
from briskmoe.kernels.nvidia.work_tile import WorkTile, look_up, row_blocks
from briskmoe.kernels.operands import WEIGHTS, Activations, Order, PackedStack, Routing
from briskmoe.kernels.ops.slots import await_inputs
from briskmoe.kernels.runtime.gluon_names import barrier
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import Gemm, Target

_widths = gluon.constexpr_function(limits.prefill_widths)


class PrefillGemm:
    PERMUTED: ClassVar[tuple[str, ...]] = ("a4",)
    HAS_L2_HINTS: ClassVar[bool] = False

    def __init__(self, gemm: Gemm, target: Target) -> None:
        aligned = "source.data", *WEIGHTS, "order", "out"
        registers = limits.prefill_registers(gemm.stack, gemm.precision, gemm.tile)
        self.kernel = Kernel(_prefill, gemm, target, gemm.tile.warps, 1, registers, aligned)
        self.blocks, self.is_weighted = row_blocks(gemm), gemm.weighted

    def __call__(
        self,
        source: Activations,
        stack: PackedStack,
        routing: Routing | None,
        order: Order,
        out: torch.Tensor,
        expert_tiles: int = 0,
    ) -> None:
        weights = routing.weights if routing and self.is_weighted else None
        launch(self.kernel, (order.tiles.shape[0] * self.blocks, 1), source, stack, weights, order, out)


build_prefill = partial(prefill_launches.sorted_batch, PrefillGemm)
build_batched = partial(prefill_launches.batched, PrefillGemm)


@gluon.jit(repr=named("prefill_mma"))
def _prefill(
    source: Activations, stack: PackedStack, weights: gl.tensor, order: Order, out: gl.tensor, G: gl.constexpr
) -> None:
    await_inputs(G.dependent)
    tile = look_up(order, gl.program_id(0), gl.load(order.tile_count) * row_blocks(G), G)
    if tile.tokens > 0:
        ring = token_ring.allocate(G)
        scales = (
            gl.allocate_shared_memory(gl.float32, [G.tile.block_n], plain(1)),
            gl.allocate_shared_memory(gl.float32, [ring.shape[2]], plain(1)),
        )
        copy_scales(scales[0], scales[1], source, stack, order, tile, G)
        _run_narrowest((stack, weights, order, out), source.data, ring, scales, tile, 0, G)


@gluon.jit
def _await_half(weights: gl.tuple) -> None:
    """ptxas counts all loads together, so a wait after the next half's loads would also wait for those."""
    ptx.compute_now(weights[len(weights) - 1][0][:1])


@gluon.jit
def _run_narrowest(
    operands: gl.tuple,
    source: gl.tensor,
    ring: gl.shared_memory_descriptor,
    scales: gl.tuple,
    tile: WorkTile,
    AT: gl.constexpr,
    G: gl.constexpr,
) -> None:
    """Each width is code of its own. With branches inside it, ptxas would not load ahead, or would spill."""
    WIDTH: gl.constexpr = _widths(G.tile.block_m)[AT]
    if G.tile.block_m == WIDTH or tile.tokens <= WIDTH:
        accumulators = _multiply_tile((source, operands[0], operands[2], ring), tile, WIDTH, G)
        _finish(accumulators, operands, tile, scales[0], scales[1], epilogue_of(G), G)
    else:
        _run_narrowest(operands, source, ring, scales, tile, AT + 1, G)


@gluon.jit
def _multiply_tile(operands: gl.tuple, tile: WorkTile, WIDTH: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    STEPS: gl.constexpr = step_count(G)
    # FP8 accumulators are kept in units of the latest block's scale, which saves a second accumulator.
    RESCALES: gl.constexpr = G.stack.format.has_blocks and G.precision == "a8"
    source, stack, order, ring = operands
    warp, lane = index_along(0, G.tile.warps, main_loop.thread_layout(G)), main_loop.place(0, G)[2]
    frag, accumulators = 2 * (tile.block * G.tile.warps + warp), ()
    first = load_weights(stack, tile.expert, (frag, frag + 1), (gl.to_tensor(0), 0), lane, 0, False, G)
    rows = token_ring.rows_to_copy(order, tile, WIDTH, G)
    token_ring.copy_step(ring, source, rows, gl.to_tensor(0), G)
    async_copy.commit_group()
    for _ in gl.static_range(WIDTH // 8):
        accumulators += ((main_loop.zeros(4, G), main_loop.zeros(4, G)),)
    units = [[gl.zeros_like(word) for word in each[1]] for each in first] if RESCALES else ()
    for step in range(STEPS):
        _await_half(first)
        second = load_weights(stack, tile.expert, (frag, frag + 1), (step, 0), lane, 1, False, G)
        async_copy.wait_group(0)
        barrier()
        if STEPS > 1 and step + 1 < STEPS:
            token_ring.copy_step(ring, source, rows, step + 1, G)
            async_copy.commit_group()
        tokens, scales = ring.index(step % token_ring.STAGES), [each[1] for each in first]
        if RESCALES:
            accumulators, units = _times_rows(accumulators, units, scales), scales
        accumulators = multiply_half(first, scales, tokens, accumulators, lane, 0, G)
        _await_half(second)
        if STEPS > 1 and step + 1 < STEPS:
            first = load_weights(stack, tile.expert, (frag, frag + 1), (step + 1, 0), lane, 0, False, G)
        accumulators = multiply_half(second, scales, tokens, accumulators, lane, 1, G)
    return _times_rows(accumulators, units, ()) if RESCALES else accumulators


@gluon.jit
def _times_rows(accumulators: gl.tuple, factors: gl.tuple, divisors: gl.tuple) -> gl.tuple:
    """There is a factor, and perhaps a divisor, for each half of each fragment."""
    ratios = ()
    for at in gl.static_range(2 * len(factors)):
        ratio = factors[at // 2][at % 2].to(gl.float32, bitcast=True)
        ratios += (
            ratio / divisors[at // 2][at % 2].to(gl.float32, bitcast=True) if len(divisors) else ratio,
        )
    return [_block_times_rows(block, ratios) for block in accumulators]


@gluon.jit
def _block_times_rows(block: gl.tuple, factors: gl.tuple) -> gl.tuple:
    scaled = ()
    for frag in gl.static_range(len(block)):
        four, upper, lower = block[frag], factors[2 * frag], factors[2 * frag + 1]
        scaled += ((four[0] * upper, four[1] * upper, four[2] * lower, four[3] * lower),)
    return scaled


@gluon.jit
def _finish(
    accumulators: gl.tuple,
    operands: gl.tuple,
    tile: WorkTile,
    row_scales: gl.shared_memory_descriptor,
    token_scales: gl.shared_memory_descriptor,
    EPILOGUE: gl.constexpr,
    G: gl.constexpr,
) -> None:
    for start in gl.static_range(0, 8 * len(accumulators), 16):
        block, following = accumulators[start // 8], accumulators[start // 8 + 1]
        results = by_token(_unit(block[0] + following[0]), _unit(block[1] + following[1]))
        results = scale_results(results, 1.0, row_scales, token_scales.slice(start, 16), operands[0], G)
        EPILOGUE(results, operands, tile, start, G.tile.block_n * tile.block, G)


@gluon.jit
def _unit(accumulators: gl.tuple) -> gl.tuple:
    return (gl.reshape(stack_up(accumulators), [accumulators[0].shape[0], 32, 8]),)
