"""The GEMMs of a short batch: no sort, no LDS in the loop, and activations that are never rounded.

A program takes up to 16 slots of one expert. Weights and activations go straight to registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3

from briskmoe.kernels.cdna.epilogue import finish, load_row_terms, store
from briskmoe.kernels.cdna.instructions import halves_of, keep_order, pin
from briskmoe.kernels.cdna.register_layouts import (
    indices,
    operand_layout,
    results_layout,
    shape_of,
    spread,
    sums_layout,
)
from briskmoe.kernels.cdna.resident import start_sweep, sweep_rows
from briskmoe.kernels.cdna.weights import load_weights, multiply
from briskmoe.kernels.operands import Activations, PackedStack, Routing
from briskmoe.kernels.ops.slots import local_expert
from briskmoe.kernels.runtime.launch import named


@gluon.jit
def _find_members(
    routing: Routing, leader: gl.tensor, expert: gl.tensor, member: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    """Of an expert's slots, the first of every 16 leads the others. All -1 if `leader` does not."""
    # Each wave scans all the ids, so that none waits for another.
    EVERY_WAVE: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 64], [G.tile.warps, 1], [1, 0]))
    slot = gl.arange(0, G.capacity, EVERY_WAVE)
    is_same = local_expert(routing, slot, G.top_k, G.stack.experts) == expert
    earlier = gl.sum((is_same & (slot < leader)).to(gl.int32), 0)
    members = gl.full_like(member, -1)
    found, count = gl.where((expert >= 0) & (earlier % 16 == 0), leader, G.capacity), 0
    while (found < G.capacity) & (count < 16):
        members = gl.where(member == count, found, members)
        found = gl.min(gl.where(is_same & (slot > found), slot, G.capacity), 0)
        count += 1
    return members


@gluon.jit
def _load_x(
    x: gl.tensor, rows: gl.tensor, unit: gl.tensor, G: gl.constexpr, COLUMNS_LEFT: gl.constexpr = 1 << 20
) -> gl.tensor:
    """A unit of each row, as words. Waves that split K take a unit each."""
    RANK: gl.constexpr = 3 if G.tile.split_k > 1 else 2
    LAYOUT: gl.constexpr = operand_layout(G, 0, 2)
    rows = spread(rows, RANK - 2, RANK, LAYOUT)
    word = indices(64, RANK - 1, RANK, LAYOUT)
    if G.tile.split_k > 1:
        word = word + 64 * indices(G.tile.split_k, 0, RANK, LAYOUT)
    mask = rows >= 0
    if 128 * G.tile.split_k > COLUMNS_LEFT:
        mask = mask & (word < COLUMNS_LEFT // 2)
    words = x.to(gl.pointer_type(gl.int32), bitcast=True) + unit * 64
    return cdna3.buffer_load(words, rows * (G.stack.columns // 2) + word, mask)


@gluon.jit
def _as_operand(words: gl.tensor, TYPE: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    words = pin(words) if gl.float16 == TYPE else words  # with MX weights, they are converted
    values = halves_of(words).reshape(shape_of(G, 16, 128)).to(TYPE, bitcast=True)
    return gl.convert_layout(values, operand_layout(G, 0), assert_trivial=True)


@gluon.jit
def _load_masked_step(
    x: gl.tensor,
    rows: gl.tensor,
    stack: PackedStack,
    expert: gl.tensor,
    first: gl.tensor,
    STEP: gl.constexpr,
    G: gl.constexpr,
) -> tuple[gl.tensor, gl.tuple]:
    """A step that may reach past K."""
    UNIT: gl.constexpr = STEP * G.tile.split_k
    loaded = (
        _load_x(x, rows, UNIT, G, G.stack.columns - 128 * UNIT),
        load_weights(stack, expert, first, UNIT, G, G.stack.columns - 128 * UNIT),
    )
    keep_order()
    return loaded


@gluon.jit
def _sum_over_waves(sums: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """In a fixed order, with one barrier. `gl.sum` makes a round trip to LDS for each register."""
    SPLIT: gl.constexpr = G.tile.split_k
    LAYOUT: gl.constexpr = gl.SliceLayout(0, sums_layout(G))
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(4, 1, min(G.pass_n // 4, 8), [1, 0])
    parts = sums.reshape([SPLIT * 16, G.pass_n])
    shared = gl.allocate_shared_memory(gl.float32, parts.shape, SWIZZLED, parts)
    total = shared.slice(0, 16).load(LAYOUT)
    for part in gl.static_range(1, SPLIT):
        total += shared.slice(16 * part, 16).load(LAYOUT)
    return total


@gluon.jit
def _sum_over_k(
    x: gl.tensor, rows: gl.tensor, stack: PackedStack, expert: gl.tensor, first: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    """`stages` steps are in flight. Each is reloaded in place once it is multiplied, so none is copied."""
    SPLIT: gl.constexpr = G.tile.split_k
    TYPE: gl.constexpr = x.dtype.element_ty
    STEPS: gl.constexpr = (G.units + SPLIT - 1) // SPLIT
    STAGES: gl.constexpr = min(G.tile.stages, STEPS)
    LOOPED: gl.constexpr = max(G.stack.columns // (128 * SPLIT) // STAGES - 1, 0) * STAGES
    sums = gl.full(shape_of(G, 16, G.pass_n), 0, gl.float32, sums_layout(G))
    ring = ()
    for stage in gl.static_range(STAGES):
        ring += (_load_masked_step(x, rows, stack, expert, first, stage, G),)
    if LOOPED > 0:
        for step in range(0, LOOPED, STAGES):
            refilled = ()
            for stage in gl.static_range(STAGES):
                operand = _as_operand(ring[stage][0], TYPE, G)
                sums = pin(multiply(sums, operand, None, ring[stage][1], first, G))
                unit = (step + STAGES + stage) * SPLIT
                refilled += ((_load_x(x, rows, unit, G), load_weights(stack, expert, first, unit, G)),)
                sums = pin(sums)
            ring = refilled
    for late in gl.static_range(STEPS - LOOPED):
        sums = multiply(sums, _as_operand(ring[late][0], TYPE, G), None, ring[late][1], first, G)
        if LOOPED + late + STAGES < STEPS:
            sums = pin(sums)
            ring += (_load_masked_step(x, rows, stack, expert, first, LOOPED + late + STAGES, G),)
    return _sum_over_waves(sums, G) if SPLIT > 1 else sums


@gluon.jit
def _read_registers(words: gl.tensor, G: gl.constexpr) -> tuple[gl.tensor]:
    return (_as_operand(words, gl.bfloat16, G),)


@gluon.jit(repr=named("decode"))
def streamed_gemm(
    x: gl.tensor, stack: PackedStack, routing: Routing, groups: gl.tensor, out: Activations, G: gl.constexpr
) -> None:
    """`groups` is [slots, 16]: the up GEMM notes there which slots each one leads, for the down GEMM."""
    UNITS: gl.constexpr = G.units
    first, leader = gl.program_id(0) * G.tile.block_n, gl.program_id(1)
    expert = local_expert(routing, leader, G.top_k, G.stack.experts)
    member = gl.arange(0, 16, gl.SliceLayout(1, results_layout(G)))
    if G.path == "direct":
        slots = gl.where((member == 0) & (expert >= 0), leader, -1)
    elif G.role == "up":
        slots = _find_members(routing, leader, expert, member, G)
        if first == 0:
            gl.store(groups + leader * 16 + member, slots)
    else:
        slots = gl.load(groups + leader * 16 + member)
    if gl.max(slots, 0) >= 0:
        rows = gl.where(slots >= 0, slots // G.top_k, -1) if G.role == "up" else slots
        if G.loops_over_n:
            units = ()
            for unit in gl.static_range(UNITS):
                units += (_load_x(x, rows, unit, G, G.stack.columns - 128 * unit),)
            ring = start_sweep(stack, expert, first, G)
            sweep_rows(units, _read_registers, ring, None, None, stack, expert, first, out, slots, G)
        else:
            row_terms = load_row_terms(stack, expert, first, G)
            weights = gl.load(routing.weights + slots, slots >= 0, 0.0) if G.weighted else None
            sums = _sum_over_k(x, rows, stack, expert, first, G)
            store(out, finish(sums, row_terms, weights, stack, G), slots, first, None, G)
