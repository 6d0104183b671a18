"""The CDNA schedules: FP8 on MI300 and MI355, and the MX formats on MI355, on packed or borrowed weights."""

from functools import partial

from briskmoe.kernels.cdna import rules
from briskmoe.kernels.cdna.geometry import geometries_of
from briskmoe.kernels.cdna.limits import why_not_gemm
from briskmoe.kernels.layouts import mfma, strided
from briskmoe.kernels.ranking import untimed_cost
from briskmoe.kernels.schedule import DENSE, Schedule
from briskmoe.specs import GROUPED, PATHS, CallSpec, Feature, LayerSpec, Plan, Target


def _why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    if plan.up.tile.block_m != plan.down.tile.block_m:
        return "both GEMMs take the same tiles of slots, so they need one block_m"
    gemms = geometries_of(layer, call, plan, target)
    return next(filter(None, (why_not_gemm(gemm, target) for gemm in gemms)), None)


SCHEDULES = [
    Schedule(
        name=f"cdna.{path}",
        path=path,
        layouts=(mfma.NAME, *strided.NAMES),
        features=Feature.MFMA,
        has_atomic_sums=path == GROUPED,
        why_not=_why_not,
        candidates=partial(rules.tiled_stages if path == GROUPED else rules.streamed_stages, path),
        cost=untimed_cost,
        # Every tile adds along K in one order, but the compiler may fuse their epilogues differently.
        arithmetic=lambda plan: plan,
        build="briskmoe.kernels.cdna.launches:build",
    )
    for path in PATHS
] + [
    Schedule(
        name="cdna.dense",
        path=GROUPED,
        layouts=(strided.SHUFFLED,),
        features=Feature.MFMA,
        layers=(DENSE,),
        why_not=_why_not,
        candidates=rules.dense_stages,
        cost=lambda layer, call, plan, target: 0.0,  # untimed, and ahead of the portable kernels
        build="briskmoe.kernels.cdna.dense:build",
    )
]
