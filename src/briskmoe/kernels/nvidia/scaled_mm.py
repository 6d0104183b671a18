"""Long batches of a dense layer go to PyTorch's own FP8 GEMM."""

import torch

from briskmoe.kernels import cost
from briskmoe.kernels.layouts import row_major
from briskmoe.kernels.operands import Activations, Batch, Launcher, Layer
from briskmoe.kernels.schedule import DENSE, Schedule
from briskmoe.specs import GROUPED, CallSpec, Feature, LayerSpec, Plan, Stage, Target, interpreting

_TILE = 128  # a side of cuBLAS's usual tile
_CYCLES_PER_COLUMN = 3.26  # of such a tile
_OVERHEAD_US = 5.42  # its launch overlaps neither neighbour


def _fits(layer: LayerSpec) -> bool:
    return layer.up.element == "e4m3fn" and not layer.up.group and not interpreting()


def _why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    fits = _fits(layer) and plan.up == Stage("a8")
    return None if fits else "torch._scaled_mm takes only e4m3fn rows with one scale each, at a8"


def _cost(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> float:
    stack, tiles = layer.up, layer.up.rows / _TILE * max(call.bucket / _TILE, 1)
    work = cost.Work(_OVERHEAD_US, tiles, cost.expert_bytes(stack), cycles=_CYCLES_PER_COLUMN * stack.columns)
    return cost.pass_us(3 * call.bucket * stack.columns, target) + cost.microseconds(work, target)


def build(spec: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    from briskmoe.kernels.ops.quantize import prepare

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


SCHEDULES = [
    Schedule(
        name="torch.scaled_mm",
        path=GROUPED,
        layouts=(row_major.NAME,),
        features=Feature.WGMMA,  # its row-wise scales are not known to work on other cards
        layers=(DENSE,),
        why_not=_why_not,
        candidates=lambda layer, call, target: [(Stage("a8"),)] * (call.precision != "a16" and _fits(layer)),
        cost=_cost,
        build=f"{__name__}:build",
    )
]
