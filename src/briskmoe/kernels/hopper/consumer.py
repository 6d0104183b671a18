"""A warp group that multiplies 128 of a tile's rows. While one decodes, the other has the tensor cores.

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
from briskmoe.kernels.hopper.decode import scale_words, to_bf16, to_fp8
from briskmoe.kernels.hopper.epilogue import by_token, scale_results, store_results
from briskmoe.kernels.hopper.registers import plain, stack_up, take_apart
from briskmoe.kernels.hopper.ring import (
    Ring,
    advance,
    piece_count,
    piece_size,
    piece_start,
    ring_steps,
    row_blocks,
    tile_at,
)
from briskmoe.kernels.operands import Order, PackedStack, Routing
from briskmoe.kernels.specs import Product

_LANES = gl.constexpr(gl.BlockedLayout([1, 1, 1], [1, 8, 4], [4, 1, 1], [2, 1, 0]))


@gluon.constexpr_function
def _words_layout(count: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 1, count], [1, 8, 4, 1], [4, 1, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _mma_layout(tokens: int, product: Product) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 32 if product.precision == "a8" else 16])


@gluon.constexpr_function
def _width(product: Product, index: int) -> int:
    """The numbers of tokens that a tile is rounded up to, in three steps."""
    tokens = product.tile.tokens
    widths = {16: (16, 16), 32: (16, 32), 64: (32, 48), 96: (64, 80), 128: (64, 96), 160: (96, 128)}
    return (*widths[tokens], tokens)[index]


@gluon.jit
def _load_strip(ring: Ring, stage: gl.tensor, STRIP: gl.constexpr, PART: gl.constexpr, SIDE: gl.constexpr,
                P: gl.constexpr) -> gl.tuple:
    """The lane's codes for one part of a step, and its scales, in one of the warp's two strips."""
    UNITS: gl.constexpr = P.tile.depth * P.stack.bits // 256
    PART_UNITS: gl.constexpr = (128 if P.precision == "a8" else 64) * P.stack.bits // 256
    codes = reinterpret(ring.codes.index(stage), gl.int32, [2, 4, 16 * UNITS, 4, 4], plain(4)).index(SIDE)
    words, scales = (), ()
    for unit in gl.static_range(PART * PART_UNITS, (PART + 1) * PART_UNITS):
        words += take_apart(codes.slice(8 * (STRIP * UNITS + unit), 8, 1).load(_words_layout(4)), _LANES)
    if P.stack.group:
        WORDS: gl.constexpr = scale_words(P.stack)
        held = reinterpret(ring.group_scales.index(stage), gl.int32, [2, 4, 16, 1, WORDS], plain(4)).index(SIDE)
        scales = take_apart(held.slice(8 * STRIP, 8, 1).load(_words_layout(WORDS)), _LANES)
    return words, scales


@gluon.jit
def _decode_part(ring: Ring, stage: gl.tensor, PART: gl.constexpr, SIDE: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    """The A operand of 128 bytes of each token: [128, 128] in FP8, or [128, 64] in bf16."""
    STACK: gl.constexpr = P.stack
    GROUPS: gl.constexpr = 4 if P.precision == "a8" else 2
    WIDTH: gl.constexpr = STACK.bits // 2
    registers = ()
    for strip in gl.static_range(2):
        words, scales = _load_strip(ring, stage, strip, PART, SIDE, P)
        for half in gl.static_range(2):
            for group in gl.static_range(GROUPS):
                codes = words[group * WIDTH : group * WIDTH + WIDTH]
                if P.precision == "a8":
                    registers += to_fp8(codes, scales, group, half, STACK)
                else:
                    registers += to_bf16(codes, scales, PART * GROUPS + group, half, STACK)
    copies = stack_up(registers)
    copies = gl.join(copies, copies)
    if P.precision == "a8":
        elements = gl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r,r,r", [gl.join(copies, copies)], gl.float8e4nv, is_pure=True, pack=4
        )
    else:
        elements = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [copies], gl.bfloat16, True, 2)
    # (warp, g, q, strip, half, register, element) to rows (strip, warp, half, g) and columns
    elements = gl.permute(gl.reshape(elements, [4, 8, 4, 2, 2, 8, GROUPS]), (3, 0, 4, 1, 5, 2, 6))
    return gl.reshape(elements, [128, 32 * GROUPS])


@gluon.jit
def _block_scales(ring: Ring, stage: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    """This step's scale of each row of the accumulators."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2, 1, 1, 2], [1, 1, 8, 4, 1], [4, 1, 1, 1, 1], [4, 3, 2, 1, 0])
    held = reinterpret(ring.group_scales.index(stage), gl.float32, [2, 4, 2, 8, 1, 2], plain(5)).index(SIDE)
    return gl.reshape(gl.permute(held.load(LAYOUT), (1, 0, 4, 2, 3)), [128])


@gluon.jit
def _times_rows(sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return sums * gl.convert_layout(factors, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _piece_of(buffers: gl.tuple, stage: gl.tensor, WIDTH: gl.constexpr, PIECE: gl.constexpr) -> gl.shared_memory_descriptor:
    START: gl.constexpr = piece_start(WIDTH, PIECE)
    FIRST: gl.constexpr = buffers[0].shape[1]
    return buffers[START // FIRST].index(stage).slice(START % FIRST, piece_size(WIDTH, PIECE))


@gluon.jit
def _multiply_step(
    ring: Ring, stage: gl.tensor, sums: gl.tuple, WIDTH: gl.constexpr, SIDE: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    COLUMNS: gl.constexpr = 128 if P.precision == "a8" else 64
    for part in gl.static_range(P.tile.depth // COLUMNS):
        weights = _decode_part(ring, stage, part, SIDE, P)
        pending = ()
        for piece in gl.static_range(len(sums)):
            a = gl.convert_layout(weights, gl.DotOperandLayout(0, sums[piece].type.layout, COLUMNS // 32), True)
            b = _piece_of(ring.tokens, stage, WIDTH, piece).slice(part * COLUMNS, COLUMNS, 1).permute((1, 0))
            pending += (warpgroup_mma(a, b, sums[piece], is_async=True),)
        if len(sums) == 1:
            sums = (warpgroup_mma_wait(0, deps=pending),)
        else:
            sums = warpgroup_mma_wait(0, deps=pending)
    return sums


@gluon.jit
def _release(ring: Ring, stage: gl.tensor) -> None:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.emptied.index(stage))


@gluon.jit
def _run_tile(
    operands: gl.tuple, tile: gl.tuple, block: gl.tensor, stage: gl.tensor, phase: gl.tensor, WIDTH: gl.constexpr,
    SIDE: gl.constexpr, P: gl.constexpr,
) -> gl.tuple:
    ring, stack, routing, order, out = operands
    BY_BLOCK: gl.constexpr = P.stack.format == "fp8_block" and P.precision == "a8"
    sums = ()
    for piece in gl.static_range(piece_count(WIDTH)):
        sums += (gl.zeros([128, piece_size(WIDTH, piece)], gl.float32, _mma_layout(piece_size(WIDTH, piece), P)),)
    if BY_BLOCK:
        unit = gl.full([128], 1.0, gl.float32, gl.SliceLayout(1, sums[0].type.layout))
    for step in range(ring_steps(P)):
        mbarrier.wait(ring.filled.index(stage), phase)
        if BY_BLOCK:
            # The sums are kept in units of the latest block's scale, which saves a second accumulator.
            scale = gl.convert_layout(_block_scales(ring, stage, SIDE), unit.type.layout, assert_trivial=True)
            sums = [_times_rows(piece_sums, unit / scale) for piece_sums in sums]
            unit = scale
        sums = _multiply_step(ring, stage, sums, WIDTH, SIDE, P)
        if step < ring_steps(P) - 1:
            _release(ring, stage)
        stage, phase = advance(stage, phase, P)
    if BY_BLOCK:
        sums = [_times_rows(piece_sums, unit) for piece_sums in sums]
    last = gl.where(stage == 0, P.tile.stages, stage) - 1
    results = ()
    row_scales = ring.row_scales.index(last).slice(128 * SIDE, 128)
    for piece in gl.static_range(len(sums)):
        token_scales = _piece_of(ring.token_scales, last, WIDTH, piece)
        results += (scale_results(by_token(sums[piece]), row_scales, token_scales, stack, P),)
    _release(ring, last)
    for piece in gl.static_range(len(sums)):
        first_row = 256 * block + 128 * SIDE
        store_results(results[piece], stack, routing, order, out, tile, piece_start(WIDTH, piece), first_row, P)
    return stage, phase


@gluon.jit
def consume(
    ring: Ring, stack: PackedStack, routing: Routing, order: Order, out: gl.tensor, SIDE: gl.constexpr,
    P: gl.constexpr,
) -> None:
    operands = (ring, stack, routing, order, out)
    total = gl.load(order.tile_count) * row_blocks(P)
    upcoming = tile_at(order, gl.program_id(0), total, P)
    stage, phase = 0, 0
    for work in range(gl.program_id(0), total, gl.num_programs(0)):
        tile, block = upcoming, work % row_blocks(P)
        upcoming = tile_at(order, work + gl.num_programs(0), total, P)
        if _width(P, 0) < P.tile.tokens and tile[2] <= _width(P, 0):
            stage, phase = _run_tile(operands, tile, block, stage, phase, _width(P, 0), SIDE, P)
        elif _width(P, 1) < P.tile.tokens and tile[2] <= _width(P, 1):
            stage, phase = _run_tile(operands, tile, block, stage, phase, _width(P, 1), SIDE, P)
        else:
            stage, phase = _run_tile(operands, tile, block, stage, phase, P.tile.tokens, SIDE, P)
