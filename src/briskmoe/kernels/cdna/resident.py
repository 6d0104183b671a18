"""The main loop of a down GEMM with a short K. It runs over the weights' rows, and has no barrier."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.cdna.epilogue import by_token, finish, load_row_terms, store
from briskmoe.kernels.cdna.instructions import keep_order, pin
from briskmoe.kernels.cdna.register_layouts import sums_layout
from briskmoe.kernels.cdna.weights import load_weights, multiply
from briskmoe.kernels.operands import Activations, PackedStack


@gluon.jit
def start_sweep(stack: PackedStack, expert: gl.tensor, first: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """For each pass in flight: its units of weights, and its rows' terms."""
    PASSES: gl.constexpr = G.passes_in_flight
    UNITS: gl.constexpr = G.units
    ring = ()
    for index in gl.static_range(PASSES):
        units, terms = (), load_row_terms(stack, expert, first + index * G.pass_n, G)
        for unit in gl.static_range(UNITS):
            keep_order()
            units += (
                load_weights(stack, expert, first + index * G.pass_n, unit, G, G.stack.columns - 128 * unit),
            )
        ring += ((units, terms),)
    return ring


@gluon.jit
def sweep_rows(
    inputs: gl.tuple,
    read: gl.constexpr,
    ring: gl.tuple,
    token_scales: gl.tensor,
    routing_weights: gl.tensor,
    stack: PackedStack,
    expert: gl.tensor,
    start: gl.tensor,
    out: Activations,
    rows: gl.tensor,
    G: gl.constexpr,
) -> None:
    """`read(inputs[unit], G)` gives the MFMA's operand, and then its scales if it has any."""
    PASSES: gl.constexpr = G.passes_in_flight
    UNITS: gl.constexpr = G.units
    SPAN: gl.constexpr = PASSES * G.pass_n
    # A wait in the loop counts the loads and stores after the one that it is for. If loads from before the
    # loop could be in flight, LLVM would take their count, and every later turn would wait for its stores.
    pin(ring[PASSES - 1][0][UNITS - 1][-1].to(gl.int32))
    for done in range(0, G.tile.block_n, SPAN):
        # The last turn has nothing to load. It loads the stack's first rows, which stay in the cache.
        has_next = done + SPAN < G.tile.block_n
        next_expert, next_first = gl.where(has_next, expert, 0), gl.where(has_next, start + done + SPAN, 0)
        refilled = ()
        for index in gl.static_range(PASSES):
            first, ahead = start + done + index * G.pass_n, next_first + index * G.pass_n
            sums = gl.full([G.tile.block_m, G.pass_n], 0, gl.float32, sums_layout(G))
            units = ()
            for unit in gl.static_range(UNITS):
                x = read(inputs[unit], G)
                x_scales = x[1] if G.stages_scales else None
                sums = pin(multiply(sums, x[0], x_scales, ring[index][0][unit], first, G))
                units += (load_weights(stack, next_expert, ahead, unit, G, G.stack.columns - 128 * unit),)
                sums = pin(sums)
            results = finish(sums, ring[index][1], token_scales, stack, G)
            if routing_weights is not None:
                results *= by_token(routing_weights, G)
            store(out, results, rows, first, None, G)
            refilled += ((units, load_row_terms(stack, next_expert, ahead, G)),)
            keep_order()
        ring = refilled
