"""From a grouped GEMM's accumulators to memory. The packed order of rows gives each lane adjacent outputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia.dequantize import result_factor
from briskmoe.kernels.nvidia.registers import stack_up
from briskmoe.kernels.nvidia.work_tile import WorkTile, source_rows
from briskmoe.kernels.operands import Activations, Order, PackedStack
from briskmoe.kernels.ops.activation import activate
from briskmoe.kernels.ops.addressing import offset_of_term
from briskmoe.kernels.runtime.gluon_names import load_gathered
from briskmoe.specs import Gemm


@gluon.constexpr_function
def _result_layout(tokens: int, columns: int, warps: int) -> gl.DistributedLinearLayout:
    run = columns // (8 * warps)  # adjacent columns in one lane
    registers = [[0, bit] for bit in (1, 2) if bit < run]
    registers += [[bit, 0] for bit in (1, 8, 16, 32, 64) if bit < tokens]
    lanes = [[2, 0], [4, 0], [0, run], [0, 2 * run], [0, 4 * run]]
    of_warps = [[0, 8 * run * bit] for bit in (1, 2, 4) if bit < warps]
    return gl.DistributedLinearLayout(registers, lanes, of_warps, [], [tokens, columns])


@gluon.jit
def _as_results(values: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    """[tokens, columns], where each warp has a strip of two fragments. Nothing moves."""
    return gl.convert_layout(
        values, _result_layout(values.shape[0], values.shape[1], WARPS), assert_trivial=True
    )


@gluon.jit
def by_token(first: gl.tuple, second: gl.tuple) -> gl.tensor:
    """Two fragments' accumulators, in units of [warp, lane, 8], as [tokens, columns of the result]."""
    WARPS: gl.constexpr = first[0].shape[0]
    TOKENS: gl.constexpr = 16 * len(first)
    # From (warp, g, q, eight tokens, half, token, fragment, unit).
    registers = gl.reshape(stack_up(first + second), [WARPS, 8, 4, 2, 2, 2, 2, len(first)])
    results = gl.permute(registers, (7, 3, 2, 5, 0, 1, 6, 4))
    return _as_results(gl.reshape(results, [TOKENS, 32 * WARPS]), WARPS)


@gluon.jit
def _given_row(column: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """From a place in the accumulators, where gate and up alternate, to a row as it was given."""
    column = gl.minimum(column, G.stack.rows - 1)
    return column % 2 * G.stack.outputs + column // 2 if G.stack.gated else column


@gluon.jit
def copy_scales(
    row_scales: gl.shared_memory_descriptor,
    token_scales: gl.shared_memory_descriptor,
    source: Activations,
    stack: PackedStack,
    order: Order,
    tile: WorkTile,
    G: gl.constexpr,
) -> None:
    """For `scale_results`, by `cp.async`."""
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [G.tile.warps], [0])
    if stack.row_scale is not None:
        row = _given_row(G.tile.block_n * tile.block + gl.arange(0, G.tile.block_n, FLAT), G)
        load_gathered(row_scales, stack.row_scale + offset_of_term(tile.expert, row, "row_scale", G))
    if source.scales is not None:
        token = source_rows(order, tile, gl.arange(0, token_scales.shape[0], FLAT), 0, G)
        load_gathered(token_scales, source.scales + token, token >= 0)


@gluon.jit
def scale_results(
    results: gl.tensor,
    units: gl.tensor,
    row_scales: gl.shared_memory_descriptor,
    token_scales: gl.shared_memory_descriptor,
    stack: PackedStack,
    G: gl.constexpr,
) -> gl.tensor:
    """`units` holds what each accumulator is relative to, which is 1 unless there are row scales."""
    LAYOUT: gl.constexpr = results.type.layout
    if stack.row_scale is not None:
        results *= (
            units
            * (row_scales.load(gl.SliceLayout(0, LAYOUT)) * result_factor(G.stack, G.precision))[None, :]
        )
    elif result_factor(G.stack, G.precision) != 1.0:
        results *= result_factor(G.stack, G.precision)
    if G.precision != "a16":
        results *= token_scales.load(gl.SliceLayout(1, LAYOUT))[:, None]
    return results


@gluon.jit
def _with_bias(
    results: gl.tensor, stack: PackedStack, expert: gl.tensor, first_row: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    if stack.bias is not None:
        row = _given_row(
            first_row + gl.arange(0, results.shape[1], gl.SliceLayout(0, results.type.layout)), G
        )
        results += gl.load(stack.bias + offset_of_term(expert, row, "bias", G)).to(gl.float32)[None, :]
    return results


@gluon.jit
def _in_mma_order(column: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """Where `quantize.prepare` would put a column at a16."""
    lane = column // RUN & 3
    if RUN == 32:
        place = column & -128 | (column & 24) << 2 | (column & 3) << 3 | lane << 1 | column >> 2 & 1
    else:
        place = column & -4 * RUN + 1 | (column & RUN - 2) << 2 | lane << 1
        place = gl.max_contiguous(gl.multiple_of(place, 2), 2)
    return place


@gluon.jit
def _store(
    results: gl.tensor,
    out: gl.tensor,
    tile: WorkTile,
    FIRST_TOKEN: gl.constexpr,
    first_row: gl.tensor,
    G: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = results.shape[1]
    token = FIRST_TOKEN + gl.arange(0, results.shape[0], gl.SliceLayout(1, results.type.layout))[:, None]
    column = first_row // (32 * G.tile.warps) * COLUMNS
    column += gl.arange(0, COLUMNS, gl.SliceLayout(0, results.type.layout))
    # Only two bits of the token index depend on the lane. The rest folds into immediate offsets.
    own, constant = token & 6, token & ~6
    inside = (constant < tile.tokens - own) & (column < G.stack.outputs)[None, :]
    if G.output_run:
        column = _in_mma_order(column, G.output_run)
    PITCH: gl.constexpr = G.slab if G.slab else G.stack.outputs
    address = out + ((tile.start + own).to(gl.int64) * PITCH + column[None, :]) + constant * PITCH
    gl.store(address, results.to(out.dtype.element_ty), inside)


@gluon.jit
def store_activated(
    results: gl.tensor,
    operands: gl.tuple,
    tile: WorkTile,
    FIRST_TOKEN: gl.constexpr,
    first_row: gl.tensor,
    G: gl.constexpr,
) -> None:
    """The up GEMM's epilogue. An intermediate that stays in 16 bits goes straight to the down GEMM."""
    stack, weights, order, out = operands
    TOKENS: gl.constexpr = results.shape[0]
    if G.weighted:
        token = FIRST_TOKEN + gl.arange(0, TOKENS, gl.SliceLayout(1, results.type.layout))
        results *= gl.load(
            weights + gl.load(order.slot_of + tile.start + gl.minimum(token, tile.tokens - 1))
        )[:, None]
    results = _with_bias(results, stack, tile.expert, first_row, G)
    if G.stack.gated:
        gate, up = gl.split(gl.reshape(results, [TOKENS, results.shape[1] // 2, 2]))
        results = _as_results(activate(gate, up, G), G.tile.warps)
    else:
        results = activate(results, None, G)
    _store(results, out, tile, FIRST_TOKEN, first_row, G)


@gluon.jit
def store_results(
    results: gl.tensor,
    operands: gl.tuple,
    tile: WorkTile,
    FIRST_TOKEN: gl.constexpr,
    first_row: gl.tensor,
    G: gl.constexpr,
) -> None:
    """The down GEMM's epilogue."""
    stack, _, _, out = operands
    _store(_with_bias(results, stack, tile.expert, first_row, G), out, tile, FIRST_TOKEN, first_row, G)


@gluon.constexpr_function
def epilogue_of(gemm: Gemm) -> object:
    """A function of scaled results, (stack, routing weights, order, out), the tile and their place in it."""
    return store_activated if gemm.role == "up" else store_results
