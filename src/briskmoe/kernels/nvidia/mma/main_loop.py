"""A warp's work on one step of its fragments, with weights that go from memory straight to registers.

Tensors are [warps over rows, warps over columns, lanes], or broadcast to that. A step is given as a pair,
(start, constant distance from it), so that the loads of a round share their address registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.dequantize import (
    activation_boost,
    boosted_factor,
    late_scale,
    result_factor,
    to_bf16,
    widen,
)
from briskmoe.kernels.nvidia.mma.in_place import first_column, paired_like_weights, run_columns
from briskmoe.kernels.nvidia.mma.instructions import multiply_32_columns
from briskmoe.kernels.nvidia.mma.weights import WHOLE_STEP, load_weights, row_of
from briskmoe.kernels.nvidia.registers import index_along, plain, stack_up, take_apart
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.ops.addressing import offset_of_term
from briskmoe.kernels.runtime.gluon_names import barrier
from briskmoe.specs import Gemm


@gluon.constexpr_function
def thread_layout(gemm: Gemm) -> gl.BlockedLayout:
    tile = gemm.tile
    return gl.BlockedLayout([1, 1, 1], [1, 1, 32], [tile.warps // tile.split_k, tile.split_k, 1], [2, 1, 0])


@gluon.constexpr_function
def is_narrow(gemm: Gemm) -> bool:
    """With two tokens or one, each of a step's four groups has two of the MMA's eight columns to itself."""
    return gemm.tile.block_m <= 2


@gluon.constexpr_function
def _scales_accumulators(gemm: Gemm) -> bool:
    """Whether a step adds terms of one scale to each accumulator, so that weights need no scaling."""
    return (is_narrow(gemm) or gemm.stack.format.has_blocks) and not gemm.stack.must_scale_weights


@gluon.constexpr_function
def accumulator_factor(gemm: Gemm) -> float:
    """What `multiply_step`'s accumulators must be multiplied by, beside their row's scale."""
    return result_factor(gemm.stack, "a16") * (boosted_factor(gemm.stack) if is_narrow(gemm) else 1.0)


@gluon.jit
def place(block: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """This warp's fragments, which may lie past the last, its share of the columns, and the lane."""
    LAYOUT: gl.constexpr = thread_layout(G)
    ROW_WARPS: gl.constexpr = G.tile.warps // G.tile.split_k
    FRAGS: gl.constexpr = G.tile.block_n // 16 // ROW_WARPS
    first = (block * ROW_WARPS + index_along(0, ROW_WARPS, LAYOUT)) * FRAGS
    frags = ()
    for index in gl.static_range(FRAGS):
        frags += (first + index,)
    return frags, index_along(1, G.tile.split_k, LAYOUT), index_along(2, 32, LAYOUT)


@gluon.jit
def scalar(value: gl.tensor) -> gl.tensor:
    """Of a value that all lanes share."""
    return gl.max(gl.max(gl.max(value, 2), 1), 0)


@gluon.jit
def zeros(COUNT: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    SPLIT: gl.constexpr = G.tile.split_k
    zero = gl.zeros([G.tile.warps // SPLIT, SPLIT, 32], gl.float32, thread_layout(G))
    values = ()
    for _ in gl.static_range(COUNT):
        values += (zero,)
    return values


@gluon.jit
def round_of(first: gl.tensor, part: gl.tensor, ITEMS: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    """This warp's item for each stage, as (start, distance, exists). Absent ones repeat the last.

    All of a round is loaded, then used. Refilling one stage at a time gains nothing, because the assembler
    waits for all loads at once.
    """
    STAGES: gl.constexpr = G.tile.stages
    ROUND: gl.constexpr = STAGES * G.tile.split_k
    items = ()
    for stage in gl.static_range(STAGES):
        item = first + stage * G.tile.split_k + part
        if (ITEMS - 1) // ROUND * ROUND + (stage + 1) * G.tile.split_k > ITEMS:
            items += ((gl.minimum(item, ITEMS - 1), 0, item < ITEMS),)
        else:
            items += ((first + part, stage * G.tile.split_k, True),)
    return items


@gluon.jit
def choose(condition: gl.tensor, these: gl.tuple, those: gl.tuple) -> gl.tuple:
    chosen = ()
    for index in gl.static_range(len(these)):
        chosen += (gl.where(condition, these[index], those[index]),)
    return chosen


@gluon.jit
def _load_term(
    terms: gl.tensor, expert: gl.tensor, row: gl.tensor, NAME: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    return gl.load(terms + offset_of_term(expert, row, NAME, G))


@gluon.jit
def load_row_terms(
    stack: PackedStack, expert: gl.tensor, frags: gl.tuple, lane: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """The scale and the bias of each half of each fragment."""
    terms = ()
    for index in gl.static_range(2 * len(frags)):
        row = row_of(frags[index // 2], lane, index % 2, G)
        scale = (
            _load_term(stack.row_scale, expert, row, "row_scale", G) if stack.row_scale is not None else 1.0
        )
        terms += ((scale, _load_term(stack.bias, expert, row, "bias", G) if stack.bias is not None else 0.0),)
    return terms


@gluon.jit
def load_spread_terms(
    stack: PackedStack, expert: gl.tensor, frags: gl.tuple, lane: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """A quad's lanes have the same rows, so each holds the terms of just one fragment."""
    return load_row_terms(stack, expert, (frags[0] + lane % 4 % len(frags),), lane, G)


@gluon.jit
def gather_terms(stack: PackedStack, spread: gl.tuple, lane: gl.tensor, FRAGS: gl.constexpr) -> gl.tuple:
    """What `load_row_terms` would have given."""
    terms = ()
    for index in gl.static_range(2 * FRAGS):
        scale, bias = spread[index % 2]
        if FRAGS > 1 and stack.row_scale is not None:
            scale = ptx.from_lane(scale, lane // 4 * 4 + index // 2)
        if FRAGS > 1 and stack.bias is not None:
            bias = ptx.from_lane(bias.to(gl.float32), lane // 4 * 4 + index // 2)
        terms += ((scale, bias),)
    return terms


@gluon.jit
def load_step(
    stack: PackedStack, expert: gl.tensor, frags: gl.tuple, step: gl.tuple, lane: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """For each fragment, the lane's words of codes and its scales."""
    return load_weights(stack, expert, frags, step, lane, WHOLE_STEP, _scales_accumulators(G), G)


@gluon.jit
def token_of(lane: gl.tensor, BLOCK: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """Which of the tile's tokens the lane loads."""
    return lane // 4 % 2 if is_narrow(G) else 8 * BLOCK + lane // 4


@gluon.jit
def load_activations(
    source: gl.tensor, row: gl.tensor, step: gl.tuple, lane: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    """The 16-bit pairs of one row that meet the lane's weights: four of each group, or of its own group.

    They are zeros in a step that does not exist.
    """
    STACK: gl.constexpr = G.stack
    start = step[0] * 128 + lane % 4 * run_columns(STACK)
    if is_narrow(G):
        start += lane // 16 * first_column(STACK, 2) + lane // 8 % 2 * first_column(STACK, 1)
    pairs = ()
    for group in gl.static_range(1 if is_narrow(G) else 4):
        distance = step[1] * 128 + first_column(STACK, group)
        address = (source + (row * G.stack.columns + start) + distance).to(gl.pointer_type(gl.int32))
        exists = step[2] & (start + distance < G.stack.columns) if G.stack.columns % 128 else step[2]
        pairs += ptx.load_words(address, exists, 4, ptx.CACHED)
    return pairs


@gluon.jit
def as_operand(pairs: gl.tuple, source: gl.tensor, lane: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """Four bf16 pairs for each group. A narrow tile's lane gives zeros for all groups but its own."""
    pairs = paired_like_weights(pairs, G)
    if source.dtype.element_ty == gl.float16:
        pairs = [ptx.fp16_pair_to_bf16(pair) for pair in pairs]
    if is_narrow(G):
        own, pairs = pairs, ()
        for group in gl.static_range(4):
            factor = gl.where(lane // 8 == group, (127 + activation_boost(G.stack)) * 0x00800080, 0)
            pairs += [ptx.multiply_pairs(pair, factor) for pair in own]
    return pairs


@gluon.jit
def widen_step(weights: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """A narrow tile's codes as bf16, in the order of 16-bit weights."""
    STACK: gl.constexpr = G.stack
    WIDTH: gl.constexpr = STACK.bits // 2
    words = ()
    for group in gl.static_range(4):
        codes = weights[0][group * WIDTH : group * WIDTH + WIDTH]
        upper, lower = widen(codes, 0, STACK), widen(codes, 1, STACK)
        for index in gl.static_range(4):
            words += (upper[index], lower[index])
    ptx.compute_now(words)
    return words, weights[1]


@gluon.jit
def multiply_step(
    weights: gl.tuple, activations: gl.tuple, accumulators: gl.tuple, G: gl.constexpr
) -> gl.tuple:
    """Multiplies one fragment. For each eight tokens, it has accumulators of two halves × two tokens.

    In a narrow tile, lane q sums the columns of group q.
    """
    words, scales = weights
    STACK: gl.constexpr = G.stack
    WIDTH: gl.constexpr = len(words) // 4
    products = zeros(len(accumulators), G) if _scales_accumulators(G) else accumulators
    for group in gl.static_range(4):
        codes = words[group * WIDTH : group * WIDTH + WIDTH]
        if len(words) > 2 * STACK.bits:  # from `widen_step`
            upper, lower = codes[0::2], codes[1::2]
        elif is_narrow(G) and _scales_accumulators(G):
            upper, lower = widen(codes, 0, STACK), widen(codes, 1, STACK)
        else:
            upper = to_bf16(codes, () if _scales_accumulators(G) else scales, group, 0, STACK)
            lower = to_bf16(codes, () if _scales_accumulators(G) else scales, group, 1, STACK)
        updated = ()
        for block in gl.static_range(len(activations)):
            x = activations[block][4 * group : 4 * group + 4]
            updated += multiply_32_columns(upper, lower, x, products[4 * block : 4 * block + 4])
        products = updated
    if _scales_accumulators(G):
        added = ()
        for index in gl.static_range(len(accumulators)):
            added += (
                accumulators[index]
                + products[index] * (late_scale(scales[index // 2 % 2]) if G.stack.group else 1.0),
            )
        products = added
    return products


@gluon.jit
def reduce_over_columns(
    accumulators: gl.tuple, part: gl.tensor, lane: gl.tensor, G: gl.constexpr, has_more: gl.tensor = False
) -> gl.tuple:
    """Reduces across the lanes and warps that share a row. Without `has_more`, the other warps exit."""
    if is_narrow(G):
        accumulators = [total + ptx.from_lane(total, lane ^ 1) for total in accumulators]
        accumulators = [total + ptx.from_lane(total, lane ^ 2) for total in accumulators]
    SPLIT: gl.constexpr = G.tile.split_k
    if SPLIT > 1:
        # gl.sum over warps takes three barriers, and its bank conflicts grow with the number of warps.
        RUN: gl.constexpr = 2 if len(accumulators) % 4 else 4
        WARPS: gl.constexpr = [G.tile.warps // SPLIT, SPLIT, 1, 1]
        RUNS: gl.constexpr = gl.BlockedLayout([1, 1, 1, RUN], [1, 1, 32, 1], WARPS, [3, 2, 1, 0])
        shares = ()
        for first in gl.static_range(0, len(accumulators), RUN):
            run = stack_up(accumulators[first : first + RUN])
            shares += (gl.allocate_shared_memory(gl.float32, run.shape, plain(4), run),)
        barrier()
        ptx.exit_where(gl.where(has_more, False, part > 0))
        accumulators = ()
        for index in gl.static_range(len(shares)):
            total = shares[index].slice(0, 1, 1).load(RUNS)
            for other in gl.static_range(1, SPLIT):
                total += shares[index].slice(other, 1, 1).load(RUNS)
            accumulators += take_apart(total, thread_layout(G))
    return accumulators
