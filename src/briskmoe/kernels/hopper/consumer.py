"""A warp group that multiplies 128 of a tile's rows. Each warp has two strips: it decodes one
while the tensor cores have the other.

A lane's own values are tensors of [warp, g, q], as `packing.fragments` names them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from briskmoe.kernels.compiler import barrier, reinterpret
from briskmoe.kernels.hopper import limits, ptx
from briskmoe.kernels.hopper.decode import scale_words, to_bf16, to_fp8
from briskmoe.kernels.hopper.epilogue import by_token, scale_results, store_results
from briskmoe.kernels.hopper.registers import plain, stack_up, take_apart
from briskmoe.kernels.hopper.ring import (
    Ring,
    advance,
    members_of,
    piece_count,
    piece_size,
    piece_start,
    ring_steps,
    row_blocks,
    tile_at,
    tiles_from,
)
from briskmoe.kernels.operands import Order, PackedStack, Routing
from briskmoe.kernels.specs import Product

_tile_widths = gluon.constexpr_function(limits.tile_widths)
_LANES = gl.constexpr(gl.BlockedLayout([1, 1, 1], [1, 8, 4], [4, 1, 1], [2, 1, 0]))


@gluon.constexpr_function
def _words_layout(count: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 1, count], [1, 8, 4, 1], [4, 1, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _mma_layout(tokens: int, product: Product) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 32 if product.precision == "a8" else 16])


@gluon.constexpr_function
def _width(product: Product, index: int) -> int:
    return _tile_widths(product.tile.tokens)[index]


@gluon.jit
def _load_strip(
    ring: Ring, stage: gl.tensor, STRIP: gl.constexpr, PART: gl.constexpr, SIDE: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """The lane's codes for one part of a step, and its scales, in one of the warp's two strips."""
    UNITS: gl.constexpr = P.tile.depth * P.stack.bits // 256
    PART_UNITS: gl.constexpr = (128 if P.precision == "a8" else 64) * P.stack.bits // 256
    codes = reinterpret(ring.codes.index(stage), gl.int32, [2, 4, 16 * UNITS, 4, 4], plain(4)).index(SIDE)
    words, scales = (), ()
    for unit in gl.static_range(PART * PART_UNITS, (PART + 1) * PART_UNITS):
        words += take_apart(codes.slice(8 * (STRIP * UNITS + unit), 8, 1).load(_words_layout(4)), _LANES)
    if P.stack.group:
        WORDS: gl.constexpr = scale_words(P.stack)
        held = reinterpret(ring.group_scales.index(stage), gl.int32, [2, 4, 16, 1, WORDS], plain(4)).index(
            SIDE
        )
        scales = take_apart(held.slice(8 * STRIP, 8, 1).load(_words_layout(WORDS)), _LANES)
    return words, scales


@gluon.jit
def _decode_strip(
    ring: Ring, stage: gl.tensor, STRIP: gl.constexpr, PART: gl.constexpr, SIDE: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """The lane's 16 registers of the A operand that meets 128 bytes of each token."""
    STACK: gl.constexpr = P.stack
    GROUPS: gl.constexpr = 4 if P.precision == "a8" else 2
    WIDTH: gl.constexpr = STACK.bits // 2
    words, scales = _load_strip(ring, stage, STRIP, PART, SIDE, P)
    registers = ()
    for half in gl.static_range(2):
        for group in gl.static_range(GROUPS):
            codes = words[group * WIDTH : group * WIDTH + WIDTH]
            if P.precision == "a8":
                registers += to_fp8(codes, scales, group, half, STACK)
            else:
                registers += to_bf16(codes, scales, PART * GROUPS + group, half, STACK)
    return registers


@gluon.jit
def _as_matrix(registers: gl.tuple, P: gl.constexpr) -> gl.tensor:
    """[64, 128] in FP8, or [64, 64] in bf16."""
    GROUPS: gl.constexpr = 4 if P.precision == "a8" else 2
    copies = stack_up(registers)
    copies = gl.join(copies, copies)
    if P.precision == "a8":
        elements = gl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r,r,r", [gl.join(copies, copies)], gl.float8e4nv, is_pure=True, pack=4
        )
    else:
        elements = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [copies], gl.bfloat16, True, 2)
    # (warp, g, q, half, register, element) to rows (warp, half, g) and columns
    elements = gl.permute(gl.reshape(elements, [4, 8, 4, 2, 8, GROUPS]), (0, 3, 1, 4, 2, 5))
    return gl.reshape(elements, [64, 32 * GROUPS])


@gluon.jit
def _block_scales(ring: Ring, stage: gl.tensor, STRIP: gl.constexpr, SIDE: gl.constexpr) -> gl.tensor:
    """This step's scale of each row of a strip's sums."""
    held = reinterpret(ring.group_scales.index(stage), gl.float32, [2, 4, 16, 1, 2], plain(4)).index(SIDE)
    return gl.reshape(gl.permute(held.slice(8 * STRIP, 8, 1).load(_words_layout(2)), (0, 3, 1, 2)), [64])


@gluon.jit
def _times_rows(sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return (
        sums * gl.convert_layout(factors, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
    )


@gluon.jit
def _piece_of(
    buffers: gl.tuple, stage: gl.tensor, WIDTH: gl.constexpr, PIECE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return members_of(buffers, stage, piece_start(WIDTH, PIECE), piece_size(WIDTH, PIECE))


@gluon.jit
def _start_products(
    weights: gl.tensor, ring: Ring, stage: gl.tensor, sums: gl.tuple, WIDTH: gl.constexpr, PART: gl.constexpr
) -> gl.tuple:
    COLUMNS: gl.constexpr = weights.shape[1]
    pending = ()
    for piece in gl.static_range(len(sums)):
        a = gl.convert_layout(weights, gl.DotOperandLayout(0, sums[piece].type.layout, COLUMNS // 32), True)
        b = _piece_of(ring.tokens, stage, WIDTH, piece).slice(PART * COLUMNS, COLUMNS, 1).permute((1, 0))
        pending += (warpgroup_mma(a, b, sums[piece], is_async=True),)
    return pending


@gluon.jit
def _await_sums(pending: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    """`LATER` products were started after these, and may go on."""
    if len(pending) == 1:
        sums = (warpgroup_mma_wait(LATER, deps=pending),)
    else:
        sums = warpgroup_mma_wait(LATER, deps=pending)
    return sums


@gluon.jit
def _release(ring: Ring, stage: gl.tensor) -> None:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.emptied.index(stage))


@gluon.jit
def _in_units_of_step(
    strip: gl.tuple, ring: Ring, stage: gl.tensor, STRIP: gl.constexpr, SIDE: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """FP8 sums are kept in units of the latest block's scale, which saves a second accumulator."""
    sums, unit = strip
    if P.stack.format == "fp8_block" and P.precision == "a8":
        scale = gl.convert_layout(_block_scales(ring, stage, STRIP, SIDE), unit.type.layout, True)
        strip = ([_times_rows(piece_sums, unit / scale) for piece_sums in sums], scale)
    return strip


@gluon.jit
def _multiply_step(
    state: gl.tuple,
    ring: Ring,
    IS_LAST: gl.constexpr,
    WIDTH: gl.constexpr,
    SIDE: gl.constexpr,
    P: gl.constexpr,
) -> gl.tuple:
    """The first strip comes decoded. A product that outlasted the step would serialize them all."""
    PARTS: gl.constexpr = P.tile.depth // (128 if P.precision == "a8" else 64)
    PIECES: gl.constexpr = piece_count(WIDTH)
    first, second, decoded, stage, phase = state
    following, following_phase = advance(stage, phase, P)
    second_pending = ()
    for part in gl.static_range(PARTS):
        first_pending = _start_products(_as_matrix(decoded, P), ring, stage, first[0], WIDTH, part)
        ptx.keep_order()
        if part == 0:
            second = _in_units_of_step(second, ring, stage, 1, SIDE, P)
        else:
            second = (_await_sums(second_pending, PIECES), second[1])
        weights = _as_matrix(_decode_strip(ring, stage, 1, part, SIDE, P), P)
        second_pending = _start_products(weights, ring, stage, second[0], WIDTH, part)
        first = (_await_sums(first_pending, PIECES), first[1])
        if part + 1 < PARTS:
            decoded = _decode_strip(ring, stage, 0, part + 1, SIDE, P)
        elif not IS_LAST:
            mbarrier.wait(ring.filled.index(following), following_phase)
            first = _in_units_of_step(first, ring, following, 0, SIDE, P)
            decoded = _decode_strip(ring, following, 0, 0, SIDE, P)
            ptx.keep_order()
    second = (_await_sums(second_pending, 0), second[1])
    if not IS_LAST:
        _release(ring, stage)
    return first, second, decoded, following, following_phase


@gluon.jit
def _run_tile(
    operands: gl.tuple,
    tile: gl.tuple,
    block: gl.tensor,
    stage: gl.tensor,
    phase: gl.tensor,
    WIDTH: gl.constexpr,
    SIDE: gl.constexpr,
    P: gl.constexpr,
) -> gl.tuple:
    ring, stack, routing, order, out = operands
    # Changes nothing, but each width then derives its own descriptors: ptxas 12 mixes up shared ones.
    stage = ptx.apply("min.s32 $0, $1, $2;", stage, WIDTH, 0)
    zeros = ()
    for piece in gl.static_range(piece_count(WIDTH)):
        zeros += (
            gl.zeros([64, piece_size(WIDTH, piece)], gl.float32, _mma_layout(piece_size(WIDTH, piece), P)),
        )
    empty = (zeros, gl.full([64], 1.0, gl.float32, gl.SliceLayout(1, zeros[0].type.layout)))
    mbarrier.wait(ring.filled.index(stage), phase)
    decoded = _decode_strip(ring, stage, 0, 0, SIDE, P)
    state = (_in_units_of_step(empty, ring, stage, 0, SIDE, P), empty, decoded, stage, phase)
    for _ in range(ring_steps(P) - 1):
        state = _multiply_step(state, ring, False, WIDTH, SIDE, P)
    last = state[3]
    first, second, _decoded, stage, phase = _multiply_step(state, ring, True, WIDTH, SIDE, P)

    results, row_scales = (), ring.row_scales.index(last).slice(128 * SIDE, 128)
    for piece in gl.static_range(piece_count(WIDTH)):
        sums = by_token(_times_rows(first[0][piece], first[1]), _times_rows(second[0][piece], second[1]))
        results += (
            scale_results(sums, row_scales, _piece_of(ring.token_scales, last, WIDTH, piece), stack, P),
        )
    _release(ring, last)
    for piece in gl.static_range(piece_count(WIDTH)):
        first_row = 256 * block + 128 * SIDE
        store_results(
            results[piece], stack, routing, order, out, tile, piece_start(WIDTH, piece), first_row, P
        )
    return stage, phase


@gluon.jit
def consume(
    ring: Ring,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: gl.tensor,
    SIDE: gl.constexpr,
    P: gl.constexpr,
) -> None:
    operands = (ring, stack, routing, order, out)
    total = gl.load(order.tile_count) * row_blocks(P)
    stage, phase = 0, 0
    for first in range(gl.program_id(0), total, 32 * gl.num_programs(0)):
        tiles = tiles_from(order, first, total, P)
        for work in range(first, gl.minimum(total, first + 32 * gl.num_programs(0)), gl.num_programs(0)):
            tile, block = tile_at(tiles, work, first), work % row_blocks(P)
            if _width(P, 0) < P.tile.tokens and tile[2] <= _width(P, 0):
                stage, phase = _run_tile(operands, tile, block, stage, phase, _width(P, 0), SIDE, P)
            elif _width(P, 1) < P.tile.tokens and tile[2] <= _width(P, 1):
                stage, phase = _run_tile(operands, tile, block, stage, phase, _width(P, 1), SIDE, P)
            else:
                stage, phase = _run_tile(operands, tile, block, stage, phase, P.tile.tokens, SIDE, P)
