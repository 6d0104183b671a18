"""The launches of one chunk of a batch, in order."""

import functools
from collections.abc import Callable

import torch

from briskmoe.kernels.cdna.geometry import Geometry, geometries_of
from briskmoe.kernels.cdna.streamed import streamed_gemm
from briskmoe.kernels.cdna.tiled import tiled_gemm
from briskmoe.kernels.operands import WEIGHTS, Activations, Launcher, Layer, Routing
from briskmoe.kernels.ops.chunking import bytes_per_token, in_chunks
from briskmoe.kernels.ops.combine import combine
from briskmoe.kernels.ops.quantize import empty_activations, prepare, static_scales
from briskmoe.kernels.ops.sort import sort_slots
from briskmoe.kernels.runtime.launch import Kernel, launch
from briskmoe.specs import GROUPED, SMALL_BATCH, CallSpec, LayerSpec, Plan, Target

Run = Callable[[Layer, Activations, Routing, torch.Tensor], None]
_WAVES_PER_CU = 8  # of the persistent GEMM: two on each SIMD


@functools.cache
def _kernel(gemm: Geometry, target: Target) -> Kernel:
    if gemm.path != GROUPED:
        function, inputs = streamed_gemm, ("x", "groups")
    else:
        function, inputs = tiled_gemm, ("source.data" if gemm.input_scales == "static" else "source", "order")
    aligned = *inputs, *WEIGHTS, "out"
    return Kernel(function, gemm, target, gemm.tile.warps, registers=gemm.registers, aligned=aligned)


def build(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    run = (tiled if plan.path == GROUPED else streamed)(layer, call, plan, target)
    # A chunk's activations stay below 2 GiB, which is as far as a buffer's offsets reach.
    return in_chunks(run, call, bytes_per_token(layer, call, plan))


def streamed(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Run:
    up, down = geometries_of(spec, call, plan, target)
    stages = [(_kernel(gemm, target), gemm) for gemm in (up, down)]

    def run(layer: Layer, x: Activations, routing: Routing, out: torch.Tensor) -> None:
        slots = routing.slots
        groups = out.new_empty((slots, 16), dtype=torch.int32) if plan.path == SMALL_BATCH else None
        x = x if x.scales is None else prepare(x, "a16", target)
        for (kernel, gemm), stack in zip(stages, (layer.up, layer.down)):
            results = empty_activations(out, slots, gemm.stack.outputs, "a16", target)
            launch(kernel, (gemm.blocks_n, slots), x.data, stack, routing, groups, results)
            x = results
        combine(x.data, routing, None, out, spec, target)

    return run


def _empty_intermediate(like: torch.Tensor, slots: int, down: Geometry, target: Target) -> Activations:
    hidden = empty_activations(like, slots, down.stack.columns, down.precision, target, down.units)
    if down.input_scales == "mx":
        return Activations(hidden.data, like.new_empty((slots, down.exponents_pitch), dtype=torch.uint8))
    return hidden


def tiled(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Run:
    up, down = geometries_of(spec, call, plan, target)
    up_kernel, down_kernel = _kernel(up, target), _kernel(down, target)
    resident = max(min(_WAVES_PER_CU // down.tile.warps, target.shared_bytes // down.lds_bytes), 1)

    def run(layer: Layer, x: Activations, routing: Routing, out: torch.Tensor) -> None:
        sums = torch.zeros_like(out, dtype=torch.float32) if plan.atomic else None
        input_scale, fixed_scale = static_scales(layer, plan, target)
        order = sort_slots(routing, spec.up.experts, call.top_k, up.tile.block_m, target)
        if up.precision != "a16" or x.scales is not None:
            x = prepare(x, up.precision, target, input_scale)
        hidden, groups = _empty_intermediate(out, routing.slots, down, target), len(order.tiles)
        launch(up_kernel, (groups * up.blocks_n, 1), x, layer.up, routing, order, hidden, fixed_scale)
        del x  # its memory can hold the results
        hidden = hidden if fixed_scale is None else hidden._replace(scales=fixed_scale)
        results = (
            out.new_empty((routing.slots, spec.down.rows), dtype=torch.bfloat16) if sums is None else sums
        )
        programs = min(groups * down.blocks_n, resident * target.sm_count)
        launch(down_kernel, (programs, 1), hidden, layer.down, routing, order, Activations(results), None)
        if sums is None:
            unapplied = hidden.scales if down.is_epilogue_bound else None
            combine(results, routing, order, out, spec, target, unapplied)
        else:
            out.copy_(sums)

    return run
