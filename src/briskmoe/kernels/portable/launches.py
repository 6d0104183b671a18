"""The launches of a layer on the portable kernels, in order."""

from dataclasses import replace

import torch

from briskmoe.checks.sizes import cdiv, power_of_two
from briskmoe.kernels.operands import Activations, Batch, Launcher, Layer, Routing
from briskmoe.kernels.ops.chunking import in_chunks
from briskmoe.kernels.ops.combine import combine
from briskmoe.kernels.ops.quantize import empty_activations, prepare, static_scales
from briskmoe.kernels.ops.sort import sort_slots
from briskmoe.kernels.portable.gemm import PortableGemm
from briskmoe.kernels.portable.rules import bytes_per_token
from briskmoe.specs import GROUPED, SMALL_BATCH, CallSpec, LayerSpec, Plan, Target, gemms_of


def build(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    return (_dense if layer.is_dense else _moe)(layer, call, plan, target)


def _moe(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    # The up GEMM quantizes the intermediate, with a scale for each of its tiles.
    precision, group = plan.down.precision, plan.up.tile.block_n * spec.up.outputs // spec.up.rows
    capacity = power_of_two(max(call.slots, 32)) if plan.path == SMALL_BATCH else 0
    up_gemm, down_gemm = gemms_of(spec, call, plan, target, capacity)
    if plan.atomic:
        down_gemm = replace(down_gemm, weighted=not spec.weight_on_input, output_precision="sum")
    up = PortableGemm(up_gemm, target)
    down = PortableGemm(replace(down_gemm, input_group=group if precision == "a8" else 0), target)

    def run(layer: Layer, x: Activations, routing: Routing, out: torch.Tensor) -> None:
        sums = torch.zeros_like(out, dtype=torch.float32) if plan.atomic else None
        input_scale, intermediate_scale = static_scales(layer, plan, target)
        order = None
        if plan.path == GROUPED:
            order = sort_slots(routing, spec.up.experts, call.top_k, plan.up.tile.block_m, target)
        if plan.up.precision != "a16" or x.scales is not None:
            x = prepare(x, plan.up.precision, target, input_scale)
        groups = cdiv(spec.up.outputs, group)
        hidden = empty_activations(out, routing.slots, spec.up.outputs, precision, target, groups)
        up(x, layer.up, routing, order, hidden, intermediate_scale)
        del x  # its memory can hold the results
        results = (
            out.new_empty((routing.slots, spec.down.rows), dtype=torch.bfloat16) if sums is None else sums
        )
        down(hidden, layer.down, routing, order, Activations(results))
        if sums is None:
            combine(results, routing, order, out, spec, target)
        else:
            out.copy_(sums)

    return in_chunks(run, call, bytes_per_token(spec, call, plan))


def _dense(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    precision, columns = plan.up.precision, spec.up.columns
    group = columns // call.scale_groups % columns if call.scale_groups else 0
    takes_fp8 = precision == "a8" and call.x_dtype == target.fp8 and group % plan.up.tile.block_k == 0
    is_ready = takes_fp8 or (precision == "a16" and not call.scale_groups)
    (gemm,) = gemms_of(spec, call, plan, target)
    multiply = PortableGemm(replace(gemm, input_group=group if is_ready else 0), target)

    def run(layer: Layer, batch: Batch) -> None:
        x = Activations(batch.x, batch.x_scale)
        multiply(
            x if is_ready else prepare(x, precision, target), layer.up, None, None, Activations(batch.out)
        )

    return run
