"""The launches of a long batch, in order, around any grouped GEMM that reads fragments."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Protocol

import torch

from briskmoe.kernels.layouts.fragments import from_row
from briskmoe.kernels.nvidia import slabs
from briskmoe.kernels.nvidia.mma.limits import run_columns
from briskmoe.kernels.operands import Activations, Batch, Launcher, Layer, Routing
from briskmoe.kernels.ops.chunking import bytes_per_token, in_chunks
from briskmoe.kernels.ops.combine import combine
from briskmoe.kernels.ops.quantize import prepare, prepare_beside_sort, prepare_counted
from briskmoe.kernels.ops.sort import list_rows, sort_slots
from briskmoe.specs import CallSpec, Feature, Gemm, LayerSpec, Plan, Target, gemms_of


class GroupedGemm(Protocol):
    PERMUTED: ClassVar[tuple[str, ...]]  # the precisions at which it reads activations in its MMAs' order
    HAS_L2_HINTS: ClassVar[bool]

    def __init__(self, gemm: Gemm, target: Target) -> None: ...
    def __call__(self, *operands: Any, **options: Any) -> None: ...


def _gemms(
    kind: type[GroupedGemm], spec: LayerSpec, call: CallSpec, plan: Plan, target: Target
) -> list[Gemm]:
    up, down = (
        replace(each, is_block_scaled=_is_block_scaled(each, target))
        for each in gemms_of(spec, call, plan, target)
    )
    return [replace(up, output_run=_run_of(kind, down) * (down.precision == "a16")), down]


def _run_of(kind: type[GroupedGemm], gemm: Gemm) -> int:
    """The order in which it reads activations, as `quantize.prepare` takes that."""
    return run_columns(gemm.stack) * (gemm.precision in kind.PERMUTED)


def _is_block_scaled(gemm: Gemm, target: Target) -> bool:
    has_groups = gemm.stack.format.scaling == "group"
    return target.has(Feature.SCALED_MMA) and gemm.precision != "a16" and has_groups


def _reads_input_as_it_is(kind: type[GroupedGemm], call: CallSpec, plan: Plan) -> bool:
    return call.x_dtype == torch.bfloat16 and plan.up.precision == "a16" and "a16" not in kind.PERMUTED


def sorted_batch(
    kind: type[GroupedGemm], spec: LayerSpec, call: CallSpec, plan: Plan, target: Target
) -> Launcher:
    count = slabs.slab_count(spec, call, plan)
    width, inter = spec.down.rows // count, spec.up.outputs
    up_gemm, down_gemm = _gemms(kind, spec, call, plan, target)
    is_once = kind.HAS_L2_HINTS and not spec.up.is_borrowed and slabs.reads_weights_once(spec, call, plan)
    in_l2, expert_tiles = (
        is_once and slabs.keeps_results_in_l2(spec, call),
        slabs.expert_tiles(spec, call, plan),
    )
    up = kind(replace(up_gemm, evicts_weights=is_once), target)
    down = kind(replace(down_gemm, slab=width if count > 1 else 0, evicts_weights=in_l2), target)
    runs = _run_of(kind, up_gemm), _run_of(kind, down_gemm)
    discards = in_l2 and slabs.is_worth_discarding(spec, call)
    is_read_after_a_sum = count > 1 and plan.down.precision == "a16"

    def run(layer: Layer, x: Activations, routing: Routing, out: torch.Tensor) -> None:
        slots = routing.slots
        sort = partial(sort_slots, routing, spec.up.experts, call.top_k, plan.up.tile.block_m, target)
        if _reads_input_as_it_is(kind, call, plan):
            order = sort()
        else:
            order, x = prepare_beside_sort(sort, x, plan.up.precision, target, layer.input_scale, runs[0])
        if slots * inter <= out.numel() and not is_read_after_a_sum:  # `out` is free until the first sum
            hidden = Activations(out.view(torch.bfloat16).view(-1)[: slots * inter].view(slots, inter))
        else:
            hidden = Activations(out.new_empty((slots, inter), dtype=torch.bfloat16))
        up(x, layer.up, routing, order, hidden.data, expert_tiles)
        del x  # its memory can hold the results
        if plan.down.precision != "a16":  # one scale for a whole row, which no tile of the up GEMM knows
            filled = order.tile_count[1:] if routing.expert_map is not None else None
            rounding = plan.down.precision, target, layer.intermediate_scale
            hidden = prepare(hidden, *rounding, mma_run=runs[1], filled=filled)
        results = out.new_empty((slots, width), dtype=torch.bfloat16)
        for first in range(0, spec.down.rows, width):
            down(hidden, from_row(layer.down, first) if first else layer.down, routing, order, results)
            columns = out[:, first:] if first else out
            combine(results, routing, order, columns, spec, target, discards=discards)

    return in_chunks(run, call, bytes_per_token(spec, call, plan, count))


def batched(kind: type[GroupedGemm], spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    """Every row keeps its place, so the down GEMM writes the output itself."""
    gemms = _gemms(kind, spec, call, plan, target)
    up, down = (kind(replace(each, weighted=False), target) for each in gemms)
    runs = [_run_of(kind, each) for each in gemms]

    def run(layer: Layer, batch: Batch) -> None:
        counts, rows, x = batch.counts, batch.x.shape[0], Activations(batch.x, batch.x_scale)
        assert counts is not None
        order = list_rows(counts, rows // spec.up.experts, plan.up.tile.block_m, target)
        if not _reads_input_as_it_is(kind, call, plan):
            x = prepare_counted(x, counts, plan.up.precision, target, layer.input_scale, runs[0])
        hidden = Activations(batch.out.new_empty((rows, spec.up.outputs), dtype=torch.bfloat16))
        up(x, layer.up, None, order, hidden.data)
        del x
        if plan.down.precision != "a16":
            rounding = plan.down.precision, target, layer.intermediate_scale
            hidden = prepare_counted(hidden, counts, *rounding, runs[1])
        down(hidden, layer.down, None, order, batch.out)

    return run
