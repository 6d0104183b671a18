"""The CDNA schedules: FP8 on MI300 and MI355, and the MX formats on MI355, with weights in MFMA order."""

from functools import partial

from briskmoe.kernels.cdna import rules
from briskmoe.kernels.cdna.geometry import geometries_of
from briskmoe.kernels.cdna.limits import why_not_gemm
from briskmoe.kernels.layouts import mfma
from briskmoe.kernels.ranking import untimed_cost
from briskmoe.kernels.schedule import Schedule
from briskmoe.specs import GROUPED, PATHS, CallSpec, Feature, LayerSpec, Plan, Target, features_of


def _why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    if not all(mfma.accepts(stack, features_of(target.arch)) for stack in layer.stacks):
        return f"it has no {layer.up.format} kernels for {target.arch}"
    if plan.up.tile.block_m != plan.down.tile.block_m:
        return "both GEMMs take the same tiles of slots, so they need one block_m"
    gemms = geometries_of(layer, call, plan, target)
    return next(filter(None, (why_not_gemm(gemm, target) for gemm in gemms)), None)


SCHEDULES = [
    Schedule(
        name=f"cdna.{path}",
        path=path,
        layouts=(mfma.NAME,),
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
]
