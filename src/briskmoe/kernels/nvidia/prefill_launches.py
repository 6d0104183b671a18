"""The launches of a long batch, in order, around any grouped GEMM that reads fragments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from briskmoe.kernels.layouts.fragments import from_row
from briskmoe.kernels.nvidia import slabs
from briskmoe.kernels.operands import Activations, Batch, Launcher, Layer, Routing
from briskmoe.kernels.ops.chunking import bytes_per_token, in_chunks
from briskmoe.kernels.ops.combine import combine
from briskmoe.kernels.ops.quantize import prepare, prepare_beside_sort, prepare_counted
from briskmoe.kernels.ops.sort import list_rows, sort_slots
from briskmoe.specs import CallSpec, Gemm, LayerSpec, Plan, Target, gemms_of

GemmOf = Callable[[Gemm, Target], Callable[..., None]]


def sorted_batch(gemm_of: GemmOf, spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    count = slabs.slab_count(spec, call, plan)
    width, inter = spec.down.rows // count, spec.up.outputs
    up_gemm, down_gemm = gemms_of(spec, call, plan, target)
    up = gemm_of(replace(up_gemm, evicts_weights=slabs.reads_weights_once(spec, call, plan)), target)
    in_l2, expert_tiles = slabs.keeps_results_in_l2(spec, call, plan), slabs.expert_tiles(spec, call, plan)
    down = gemm_of(replace(down_gemm, slab=width if count > 1 else 0, evicts_weights=in_l2), target)
    is_read_after_a_sum = count > 1 and plan.down.precision == "a16"

    def run(layer: Layer, x: Activations, routing: Routing, out: torch.Tensor) -> None:
        slots = routing.slots
        sort = partial(sort_slots, routing, spec.up.experts, call.top_k, plan.up.tile.block_m, target)
        order, x = prepare_beside_sort(sort, x, plan.up.precision, target, layer.input_scale)
        if slots * inter <= out.numel() and not is_read_after_a_sum:  # `out` is free until the first sum
            hidden = Activations(out.view(torch.bfloat16).view(-1)[: slots * inter].view(slots, inter))
        else:
            hidden = Activations(out.new_empty((slots, inter), dtype=torch.bfloat16))
        up(x, layer.up, routing, order, hidden.data, expert_tiles)
        del x  # its memory can hold the results
        if plan.down.precision == "a8":  # one scale for a whole row, which no tile of the up GEMM knows
            filled = order.tile_count[1:] if routing.expert_map is not None else None
            hidden = prepare(hidden, "a8", target, layer.intermediate_scale, in_mma_order=True, filled=filled)
        results = out.new_empty((slots, width), dtype=torch.bfloat16)
        for first in range(0, spec.down.rows, width):
            down(hidden, from_row(layer.down, first) if first else layer.down, routing, order, results)
            columns = out[:, first:] if first else out
            combine(results, routing, order, columns, spec, target, discards=in_l2)

    return in_chunks(run, call, bytes_per_token(spec, call, plan, count))


def batched(gemm_of: GemmOf, spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    """Every row keeps its place, so the down GEMM writes the output itself."""
    up, down = (gemm_of(replace(each, weighted=False), target) for each in gemms_of(spec, call, plan, target))

    def run(layer: Layer, batch: Batch) -> None:
        counts, rows = batch.counts, batch.x.shape[0]
        assert counts is not None
        order = list_rows(counts, rows // spec.up.experts, plan.up.tile.block_m, target)
        x = prepare_counted(
            Activations(batch.x, batch.x_scale), counts, plan.up.precision, target, layer.input_scale
        )
        hidden = Activations(batch.out.new_empty((rows, spec.up.outputs), dtype=torch.bfloat16))
        up(x, layer.up, None, order, hidden.data)
        del x
        if plan.down.precision == "a8":
            hidden = prepare_counted(hidden, counts, "a8", target, layer.intermediate_scale)
        down(hidden, layer.down, None, order, batch.out)

    return run
