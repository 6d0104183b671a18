"""The portable schedules: one Triton GEMM for every GPU and format, on row-major or borrowed weights."""

from functools import partial

from briskmoe.kernels.layouts import row_major, strided
from briskmoe.kernels.portable import rules
from briskmoe.kernels.ranking import untimed_cost
from briskmoe.kernels.schedule import DENSE, MOE, Schedule
from briskmoe.specs import DIRECT, PATHS, CallSpec, Feature, LayerSpec, Plan, StackSpec, Stage, Target


def _why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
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
    fitting = rules.steps_that_fit(stack, tile.block_n, tile.block_m, tile.block_k, target)
    if not (fitting and 1 <= tile.stages <= max(fitting, 2) and 1 <= tile.split_k <= 64):
        return f"{tile.name} does not fit in shared memory, or has no stages or parts"
    return None


SCHEDULES = [
    Schedule(
        name=f"portable.{path}",
        path=path,
        layouts=(row_major.NAME, *strided.NAMES),
        features=Feature.NONE,
        layers=(MOE,) if path == DIRECT else (MOE, DENSE),
        has_atomic_sums=True,
        why_not=_why_not,
        candidates=partial(rules.candidates, path),
        cost=untimed_cost,
        bytes_per_token=rules.bytes_per_token,
        arithmetic=lambda plan: plan,  # even block_m can change the MMA instruction
        build="briskmoe.kernels.portable.launches:build",
    )
    for path in PATHS
]
