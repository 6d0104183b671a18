"""The GEMMs of a sorted batch. Activations are gathered into LDS; weights go straight to registers.

Each chiplet gets a run of adjacent tiles, so that an expert stays in one L2 cache.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.cdna import staging
from briskmoe.kernels.cdna.epilogue import by_token, finish, load_row_terms, store
from briskmoe.kernels.cdna.instructions import keep_order, pin
from briskmoe.kernels.cdna.register_layouts import results_layout, sums_layout
from briskmoe.kernels.cdna.resident import start_sweep, sweep_rows
from briskmoe.kernels.cdna.weights import load_weights, multiply
from briskmoe.kernels.operands import Activations, Order, PackedStack, Routing
from briskmoe.kernels.ops.slots import tile_of_turn
from briskmoe.kernels.runtime.gluon_names import barrier
from briskmoe.kernels.runtime.launch import named


@gluon.jit
def _request_step(
    source: Activations,
    rows: gl.tuple,
    stack: PackedStack,
    expert: gl.tensor,
    first: gl.tensor,
    step: gl.tensor,
    buffers: gl.tuple,
    COLUMNS: gl.constexpr,
    G: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Start loading the activations and the weights of a step that has `COLUMNS`."""
    loaded, weights = (), ()
    for unit in gl.static_range((COLUMNS + 127) // 128):
        at = step * G.step_units + unit
        loaded += (staging.request(source, rows, at, buffers[unit], G, COLUMNS - 128 * unit),)
    for unit in gl.static_range((COLUMNS + 127) // 128):
        weights += (load_weights(stack, expert, first, step * G.step_units + unit, G, COLUMNS - 128 * unit),)
    keep_order()
    return loaded, weights


@gluon.jit
def _multiply_step(
    sums: gl.tensor, buffers: gl.tuple, weights: gl.tuple, first: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    for unit in gl.static_range(len(weights)):
        x = staging.read(buffers[unit], G)
        # Pinned for each unit, or the next one's activations would take registers already.
        sums = pin(multiply(sums, x[0], x[1] if G.stages_scales else None, weights[unit], first, G))
    return sums


@gluon.jit
def sum_over_k(
    source: Activations,
    rows: gl.tuple,
    stack: PackedStack,
    expert: gl.tensor,
    first: gl.tensor,
    G: gl.constexpr,
) -> gl.tensor:
    """The next step loads while this one is multiplied. Steps come in pairs, so no register is copied."""
    K: gl.constexpr = G.stack.columns
    BLOCK_K: gl.constexpr = G.tile.block_k
    LOOPED: gl.constexpr = max(K // BLOCK_K - 1, 0) // 2 * 2
    buffers = (staging.allocate(source, G.step_units, G), staging.allocate(source, G.step_units, G))
    sums = gl.full([G.tile.block_m, G.pass_n], 0, gl.float32, sums_layout(G))
    loaded, weights = _request_step(source, rows, stack, expert, first, 0, buffers[0], min(K, BLOCK_K), G)
    staging.deliver(loaded, buffers[0], G)
    if LOOPED > 0:
        for step in range(0, LOOPED, 2):
            for odd in gl.static_range(2):
                arriving, following = _request_step(
                    source, rows, stack, expert, first, step + odd + 1, buffers[1 - odd], BLOCK_K, G
                )
                sums = _multiply_step(sums, buffers[odd], weights, first, G)
                staging.deliver(arriving, buffers[1 - odd], G)
                weights = following
    for late in gl.static_range(LOOPED + 1, (K + BLOCK_K - 1) // BLOCK_K):
        loaded, next_weights = _request_step(
            source, rows, stack, expert, first, late, buffers[late % 2], min(K - late * BLOCK_K, BLOCK_K), G
        )
        sums = _multiply_step(sums, buffers[1 - late % 2], weights, first, G)
        staging.deliver(loaded, buffers[late % 2], G)
        weights = next_weights
    return _multiply_step(sums, buffers[(K - 1) // BLOCK_K % 2], weights, first, G)


@gluon.jit
def _members(
    source: Activations,
    routing: Routing,
    order: Order,
    position: gl.tensor,
    count: gl.tensor,
    G: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """For each of a tile's slots: the row that it writes or -1, its input's scale, and its routing weight."""
    member = gl.arange(0, G.tile.block_m, gl.SliceLayout(1, results_layout(G)))
    slots = gl.load(order.slot_of + position + gl.minimum(member, count - 1))
    rows = slots // G.top_k if G.output_precision == "sum" else position + member
    if G.input_scales == "static":
        scales = gl.load(source.scales + 0 * member)
    elif G.input_scales != "" and not G.stages_scales:
        scales = gl.load(source.scales + staging.source_rows(order, position, count, results_layout(G), G))
    else:
        scales = gl.full_like(member, 1.0, dtype=gl.float32)
    return gl.where(member < count, rows, -1), scales, gl.load(routing.weights + slots)


@gluon.jit
def _run_tile(
    source: Activations,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: Activations,
    fixed_scale: gl.tensor,
    tile: gl.tensor,
    G: gl.constexpr,
) -> None:
    UNITS: gl.constexpr = G.units
    entry, first = order.tiles + 4 * (tile // G.blocks_n), tile % G.blocks_n * G.tile.block_n
    expert, position, count = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
    rows = staging.gather_rows(order, position, count, G)
    if G.loops_over_n:
        buffers, loaded = staging.allocate(source, UNITS, G), ()
        for unit in gl.static_range(UNITS):
            loaded += (staging.request(source, rows, unit, buffers[unit], G, G.stack.columns - 128 * unit),)
        targets, scales, weights = _members(source, routing, order, position, count, G)
        ring = start_sweep(stack, expert, first, G)
        staging.deliver(loaded, buffers, G)
        weights = weights if G.weighted else None
        sweep_rows(buffers, staging.read, ring, scales, weights, stack, expert, first, out, targets, G)
    else:
        sums = sum_over_k(source, rows, stack, expert, first, G)
        row_terms = load_row_terms(stack, expert, first, G)
        targets, scales, weights = _members(source, routing, order, position, count, G)
        if G.weighted and G.role == "up":
            scales *= weights
        results = finish(sums, row_terms, scales, stack, G)
        if G.weighted and G.role == "down":
            results *= by_token(weights, G)
        store(out, results, targets, first, fixed_scale, G)


@gluon.jit(repr=named("prefill"))
def tiled_gemm(
    source: Activations,
    stack: PackedStack,
    routing: Routing,
    order: Order,
    out: Activations,
    fixed_scale: gl.tensor,
    G: gl.constexpr,
) -> None:
    """The down GEMM is persistent. The up GEMM has a program for every tile that there could be."""
    tiles = gl.load(order.tile_count) * G.blocks_n
    if G.role == "down":
        # What LLVM would hoist out of this loop would take registers from the inner one.
        for turn in tl.range(gl.program_id(0), tiles, gl.num_programs(0), disable_licm=True):
            tile = tile_of_turn(turn, tiles, G.chiplets)
            _run_tile(source, stack, routing, order, out, fixed_scale, tile, G)
            barrier()  # the next tile overwrites the buffers
    elif gl.program_id(0) < tiles:
        tile = tile_of_turn(gl.program_id(0), tiles, G.chiplets)
        _run_tile(source, stack, routing, order, out, fixed_scale, tile, G)
