"""The launches of a layer on Hopper, in order."""

from dataclasses import replace
from functools import partial

import torch

from briskmoe.kernels.common.chunking import bytes_per_token, in_chunks
from briskmoe.kernels.common.combine import combine
from briskmoe.kernels.common.quantize import prepare, prepare_beside_sort, prepare_counted
from briskmoe.kernels.common.sort import list_rows, sort_slots
from briskmoe.kernels.family import Schedule
from briskmoe.kernels.hopper import limits
from briskmoe.kernels.hopper.layout import from_row
from briskmoe.kernels.hopper.pipelined import PipelinedGemm
from briskmoe.kernels.hopper.streamed import StreamedGemm, streamed_gemms
from briskmoe.kernels.hopper.summing import SummingGemm
from briskmoe.kernels.operands import Activations, Batch, Layer, Routing
from briskmoe.specs import GROUPED, CallSpec, LayerSpec, Plan, Target, gemms_of


def streamed(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    """With or without a sort. A down GEMM that goes token by token also does the sum."""
    up_gemm, down_gemm = streamed_gemms(spec, call, plan, target)
    up, down = StreamedGemm(up_gemm, call, target), StreamedGemm(down_gemm, call, target)
    summing = SummingGemm(down_gemm, target)

    def run(layer: Layer, x: Activations, routing: Routing, out: torch.Tensor) -> None:
        order = None
        if plan.path == GROUPED:
            order = sort_slots(routing, spec.up.experts, call.top_k, plan.up.tile.block_m, target)
        hidden = out.new_empty((routing.slots, spec.up.outputs), dtype=torch.bfloat16)
        up(_in_16_bits(x, target), layer.up, routing, order, hidden)
        if plan.schedule in limits.SUMMING:
            return summing(hidden, layer.down, routing, out)
        results = out.new_empty((routing.slots, spec.down.rows), dtype=torch.bfloat16)
        down(hidden, layer.down, routing, order, results)
        combine(results, routing, None, out, spec, target)

    return in_chunks(run, call, bytes_per_token(spec, call, plan))


def pipelined(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    slabs = limits.slab_count(spec, call, plan)
    width, inter = spec.down.rows // slabs, spec.up.outputs
    up_gemm, down_gemm = gemms_of(spec, call, plan, target)
    up = PipelinedGemm(replace(up_gemm, evicts_weights=limits.reads_weights_once(spec, call, plan)), target)
    in_l2, expert_tiles = limits.keeps_results_in_l2(spec, call, plan), limits.expert_tiles(spec, call, plan)
    down = PipelinedGemm(replace(down_gemm, slab=width if slabs > 1 else 0, evicts_weights=in_l2), target)
    is_read_after_a_sum = slabs > 1 and plan.down.precision == "a16"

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

    return in_chunks(run, call, bytes_per_token(spec, call, plan, slabs))


def batched(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    """Every row keeps its place, so the down GEMM writes the output itself."""
    up, down = (
        PipelinedGemm(replace(each, weighted=False), target) for each in gemms_of(spec, call, plan, target)
    )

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


def dense(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    multiply = StreamedGemm(gemms_of(spec, call, plan, target)[0], call, target)

    def run(layer: Layer, batch: Batch) -> None:
        multiply(_in_16_bits(Activations(batch.x, batch.x_scale), target), layer.up, None, None, batch.out)

    return run


def scaled_mm(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    def run(layer: Layer, batch: Batch) -> None:
        x, stack, out = Activations(batch.x, batch.x_scale), layer.up, batch.out
        if call.x_dtype != target.fp8 or call.scale_groups != 1:
            x = prepare(x, "a8", target)
        if out.is_meta:
            return
        assert x.scales is not None and stack.row_scale is not None
        scales = x.scales.clone() if x.scales.data_ptr() % 16 else x.scales
        operands = (x.data, stack.codes[0].view(x.data.dtype).T, scales, stack.row_scale)
        bias = None if stack.bias is None else stack.bias[0]
        # Row-wise scales allow only bf16 for the result and the bias, and nothing unaligned.
        if out.dtype == torch.bfloat16 and (
            bias is None or (bias.dtype == out.dtype and bias.data_ptr() % 16 == 0)
        ):
            torch._scaled_mm(*operands, bias, out_dtype=out.dtype, out=out)
        else:
            result = torch._scaled_mm(*operands, out_dtype=torch.bfloat16)
            torch.add(result, 0 if bias is None else bias, out=out)

    return run


def _in_16_bits(x: Activations, target: Target) -> torch.Tensor:
    return x.data if x.scales is None else prepare(x, "a16", target).data


BY_NAME = dict.fromkeys(limits.STREAMED, streamed)
BY_NAME |= {"pipelined": pipelined, "batched": batched, "dense": dense, "scaled_mm": scaled_mm}
