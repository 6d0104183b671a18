"""A warp's work on one step of its strips, with weights that go from memory straight to registers.

Tensors are [warps over rows, warps over columns, lanes], or broadcast to that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.hopper import ptx
from briskmoe.kernels.hopper.decode import scale_words, to_bf16
from briskmoe.kernels.hopper.registers import index_along, stack_up, take_apart
from briskmoe.kernels.narrow import decode_e8m0
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.specs import Product


@gluon.constexpr_function
def thread_layout(product: Product) -> gl.BlockedLayout:
    tile = product.tile
    return gl.BlockedLayout([1, 1, 1], [1, 1, 32], [tile.warps // tile.split, tile.split, 1], [2, 1, 0])


@gluon.constexpr_function
def step_count(product: Product) -> int:
    return (product.stack.columns + 127) // 128


@gluon.jit
def place(block: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """This warp's strips, which may lie past the last, its share of the columns, and the lane."""
    LAYOUT: gl.constexpr = thread_layout(P)
    ROW_WARPS: gl.constexpr = P.tile.warps // P.tile.split
    STRIPS: gl.constexpr = P.tile.rows // 16 // ROW_WARPS
    first = (block * ROW_WARPS + index_along(0, ROW_WARPS, LAYOUT)) * STRIPS
    strips = ()
    for index in gl.static_range(STRIPS):
        strips += (first + index,)
    return strips, index_along(1, P.tile.split, LAYOUT), index_along(2, 32, LAYOUT)


@gluon.jit
def zeros(COUNT: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    SPLIT: gl.constexpr = P.tile.split
    zero = gl.zeros([P.tile.warps // SPLIT, SPLIT, 32], gl.float32, thread_layout(P))
    values = ()
    for _ in gl.static_range(COUNT):
        values += (zero,)
    return values


@gluon.jit
def row_of(strip: gl.tensor, lane: gl.tensor, HALF: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """Which of the matrix's rows, as they were given, the lane holds. Strips past the last repeat it."""
    strip = gl.minimum(strip, (P.stack.rows + 31) // 32 * 2 - 1)
    if P.stack.gated:
        row = HALF * P.stack.outputs + strip // 2 * 16 + lane // 4 * 2 + strip % 2
    else:
        row = strip // 2 * 32 + lane // 4 * 4 + strip % 2 * 2 + HALF
    return row


@gluon.jit
def load_row_terms(stack: PackedStack, expert: gl.tensor, strips: gl.tuple, lane: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """The scale and the bias of each half of each strip."""
    terms = ()
    for index in gl.static_range(2 * len(strips)):
        row = expert * P.stack.rows + row_of(strips[index // 2], lane, index % 2, P)
        scale = 1.0 if stack.row_scale is None else gl.load(stack.row_scale + row)
        terms += ((scale, 0.0 if stack.bias is None else gl.load(stack.bias + row)),)
    return terms


@gluon.jit
def load_weights(
    stack: PackedStack, expert: gl.tensor, strip: gl.tensor, step: gl.tensor, lane: gl.tensor, P: gl.constexpr
) -> gl.tuple:
    """The lane's words of codes and of scales."""
    STEPS: gl.constexpr = step_count(P)
    STRIPS: gl.constexpr = P.stack.rows // 16
    words, scales = (), ()
    if P.stack.layout == "rows":
        codes = stack.codes.to(gl.pointer_type(gl.int32))
        for part in gl.static_range(2):
            column = gl.minimum(step * 128 + part * 64 + lane % 4 * 16, P.stack.columns - 16)
            top = codes + (row_of(strip, lane, 0, P).to(gl.int64) * (P.stack.columns // 4) + column // 4)
            upper, lower = ptx.load_words(top, None, 4, True), ptx.load_words(top + P.stack.columns // 4, None, 4, True)
            for index in gl.static_range(4):
                words += (upper[index], lower[index])
        if P.stack.group:
            scale = gl.load(stack.group_scale + row_of(strip, lane, 0, P) // 128 * STEPS + step)
            scale = decode_e8m0(scale) if P.stack.scale_dtype == "uint8" else scale
            scales = (scale, scale)
    else:
        strip = gl.minimum(strip, STRIPS - 1)
        UNITS: gl.constexpr = P.stack.bits // 2
        address = stack.codes + (expert * STRIPS + strip).to(gl.int64) * (STEPS * UNITS * 128)
        address += step * (UNITS * 128) + lane * 4
        for unit in gl.static_range(UNITS):
            words += ptx.load_words(address + unit * 128, None, 4, True)
        if P.stack.group:
            WORDS: gl.constexpr = scale_words(P.stack)
            item = (expert * STEPS + step).to(gl.int64) * STRIPS + strip
            item = item + 0 * lane if P.stack.format == "fp8_block" else item * 8 + lane // 4
            scales = ptx.load_words(stack.group_scale + item * WORDS, None, WORDS, True)
    return words, scales


@gluon.jit
def member_of(lane: gl.tensor, BLOCK: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """Whose activations the lane loads. Two tokens share the MMA's eight columns with a step's four groups."""
    return lane // 4 % 2 if P.tile.tokens <= 2 else 8 * BLOCK + lane // 4


@gluon.jit
def load_activations(source: gl.tensor, row: gl.tensor, step: gl.tensor, lane: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """The bf16 pairs of one row that meet the lane's weights: four of each group, or of its own group."""
    pairs = ()
    for index in gl.static_range(1 if P.tile.tokens <= 2 else 4):
        group = lane // 8 if P.tile.tokens <= 2 else index
        if P.stack.layout == "rows":
            column = step * 128 + lane % 4 * 16 + (group // 2 * 64 + group % 2 * 8)
        else:
            column = step * 128 + lane % 4 * 8 + group * 32
        address = (source + row * P.stack.columns + column).to(gl.pointer_type(gl.int32))
        pairs += ptx.load_words(address, column < P.stack.columns if P.stack.columns % 128 else None, 4, False)
    if source.dtype.element_ty == gl.float16:
        pairs = [ptx.fp16_pair_to_bf16(pair) for pair in pairs]
    return pairs


@gluon.jit
def multiply_step(weights: gl.tuple, activations: gl.tuple, lane: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """For each eight tokens four sums: halves 0 and 1, each with the lane's two tokens.

    With two tokens or one, lane q has their sums over group q.
    """
    words, scales = weights
    STACK: gl.constexpr = P.stack
    WIDTH: gl.constexpr = STACK.bits // 2
    BY_BLOCK: gl.constexpr = STACK.format == "fp8_block"  # one scale for the step, so it can come last
    sums = zeros(4 * len(activations), P)
    for group in gl.static_range(4):
        codes = words[group * WIDTH : group * WIDTH + WIDTH]
        upper = to_bf16(codes, () if BY_BLOCK else scales, group, 0, STACK)
        lower = to_bf16(codes, () if BY_BLOCK else scales, group, 1, STACK)
        updated = ()
        if P.tile.tokens <= 2:
            own = _multiply_group(upper, lower, activations[0], zeros(4, P))
            for index in gl.static_range(4):
                updated += (gl.where(lane % 4 >= group, own[index], sums[index]) if group > 0 else own[index],)
        else:
            for block in gl.static_range(len(activations)):
                x = activations[block][4 * group : 4 * group + 4]
                updated += _multiply_group(upper, lower, x, sums[4 * block : 4 * block + 4])
        sums = updated
    if BY_BLOCK:
        scaled = ()
        for index in gl.static_range(len(sums)):
            scaled += (sums[index] * scales[index // 2 % 2].to(gl.float32, bitcast=True),)
        sums = scaled
    return sums


@gluon.jit
def _multiply_group(upper: gl.tuple, lower: gl.tuple, x: gl.tuple, sums: gl.tuple) -> gl.tuple:
    sums = ptx.mma((upper[0], lower[0], upper[1], lower[1]), x[:2], sums)
    return ptx.mma((upper[2], lower[2], upper[3], lower[3]), x[2:], sums)


@gluon.jit
def sum_over_columns(sums: gl.tuple, lane: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """Add up the lanes and warps that shared a row."""
    if P.tile.tokens <= 2:
        sums = [total + ptx.from_lane(total, lane ^ 1) for total in sums]
        sums = [total + ptx.from_lane(total, lane ^ 2) for total in sums]
    if P.tile.split > 1:
        sums = take_apart(gl.sum(stack_up(sums), 1, keep_dims=True), thread_layout(P))
    return sums
