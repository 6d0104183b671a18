"""The launches of the streamed schedules, in order."""

import torch

from briskmoe.kernels.nvidia.mma.decode import StreamedGemm, streamed_gemms
from briskmoe.kernels.nvidia.mma.decode_sum import SummingGemm
from briskmoe.kernels.nvidia.mma.limits import sums_in_down_gemm
from briskmoe.kernels.nvidia.mma.shared_expert import UpGemmWithShared
from briskmoe.kernels.operands import Activations, Batch, Launcher, Layer, Routing, SharedExpert
from briskmoe.kernels.ops.chunking import bytes_per_token, in_chunks
from briskmoe.kernels.ops.combine import combine
from briskmoe.kernels.ops.quantize import prepare
from briskmoe.kernels.ops.sort import sort_slots
from briskmoe.specs import GROUPED, CallSpec, LayerSpec, Plan, Target, gemms_of


def streamed(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    """With or without a sort. A down GEMM that goes token by token also does the sum."""
    up_gemm, down_gemm = streamed_gemms(spec, call, plan, target)
    up, down = StreamedGemm(up_gemm, call, target), StreamedGemm(down_gemm, call, target)
    summing = SummingGemm(down_gemm, target)
    if call.block and call.block.shared:
        up_with_shared = UpGemmWithShared(up_gemm, call.block.shared, call, target)

    def run(
        layer: Layer, x: Activations, routing: Routing, out: torch.Tensor, shared: SharedExpert | None = None
    ) -> None:
        order = from_shared = gate = None
        if plan.path == GROUPED:
            order = sort_slots(routing, spec.up.experts, call.top_k, plan.up.tile.block_m, target)
        hidden = out.new_empty((routing.slots, spec.up.outputs), dtype=torch.bfloat16)
        operands = _in_16_bits(x, target), layer.up, routing, order, hidden
        if shared:
            from_shared, gate = up_with_shared(*operands, shared), shared.gate
        else:
            up(*operands)
        if sums_in_down_gemm(plan):
            return summing(hidden, layer.down, routing, out, from_shared, gate)
        results = out.new_empty((routing.slots, spec.down.rows), dtype=torch.bfloat16)
        down(hidden, layer.down, routing, order, results)
        combine(results, routing, None, out, spec, target, shared=from_shared, gate=gate)

    return in_chunks(run, call, bytes_per_token(spec, call, plan))


def dense(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    multiply = StreamedGemm(gemms_of(spec, call, plan, target)[0], call, target)

    def run(layer: Layer, batch: Batch) -> None:
        multiply(_in_16_bits(Activations(batch.x, batch.x_scale), target), layer.up, None, None, batch.out)

    return run


def _in_16_bits(x: Activations, target: Target) -> torch.Tensor:
    return x.data if x.scales is None else prepare(x, "a16", target).data
