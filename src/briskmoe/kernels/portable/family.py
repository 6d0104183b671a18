"""The portable family: one Triton GEMM for every GPU and format, on row-major weights."""

from collections.abc import Hashable, Mapping

from briskmoe.kernels.common import ranking
from briskmoe.kernels.family import Schedule
from briskmoe.kernels.portable import layout as layout
from briskmoe.kernels.portable import rules
from briskmoe.specs import GROUPED, PATHS, CallSpec, LayerSpec, Plan, StackSpec, Stage, Target

NAME = rules.FAMILY
SCHEDULES: Mapping[str, str] = {path: path for path in PATHS}
candidates, bytes_per_token = rules.candidates, rules.bytes_per_token
ranked_paths = ranking.usual_paths


def why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    if layer.up.layout != layout.NAME:
        return "the weights are packed for another family"
    if plan.path == GROUPED and plan.up.tile.block_m != plan.down.tile.block_m:
        return "both GEMMs read the sort's tiles, so they need one block_m"
    if layer.is_dense and plan.atomic:
        return "a dense layer has no sum"
    if not layer.is_dense and not rules.scales_last_a_step(layer, plan.up, plan.down):
        return "a scale of the intermediate must last a whole step of the down GEMM"
    return next(
        filter(None, (_why_not_stage(*each, target) for each in zip(layer.stacks, plan.stages))), None
    )


def _why_not_stage(stack: StackSpec, stage: Stage, target: Target) -> str | None:
    tile = stage.tile
    ranges = (tile.block_n, 32, 256), (tile.block_m, 16, 256), (tile.block_k, 64, 1024), (tile.warps, 1, 16)
    if any(size.bit_count() != 1 or not least <= size <= most for size, least, most in ranges):
        return f"the sizes of {tile.name} are not powers of two in the kernel's range"
    if stage.precision not in rules.precisions_of(stack, target):
        return f"{stack.format} has no {stage.precision} GEMM on {target.arch}"
    fitting = rules.steps_that_fit(tile.block_n, tile.block_m, tile.block_k, target)
    if not (fitting and 1 <= tile.stages <= max(fitting, 2) and 1 <= tile.split_k <= 64):
        return f"{tile.name} does not fit in shared memory, or has no stages or parts"
    return None


def arithmetic(plan: Plan) -> Hashable:
    return plan  # even block_m can change the MMA instruction


def build(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    from briskmoe.kernels.portable import schedules

    return (schedules.dense if layer.is_dense else schedules.moe)(layer, call, plan, target)
