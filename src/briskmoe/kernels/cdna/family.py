"""The CDNA family: FP8 on MI300 and MI355, and the MX formats on MI355, with weights in MFMA order."""

from collections.abc import Hashable, Mapping

from briskmoe.kernels.cdna import layout as layout
from briskmoe.kernels.cdna import rules
from briskmoe.kernels.cdna.geometry import geometries_of
from briskmoe.kernels.cdna.limits import why_not_gemm
from briskmoe.kernels.common import chunking, ranking
from briskmoe.kernels.family import Schedule
from briskmoe.specs import GROUPED, PATHS, CallSpec, LayerSpec, Plan, Target

NAME = rules.FAMILY
SCHEDULES: Mapping[str, str] = {path: path for path in PATHS}
candidates, ranked_paths = rules.candidates, ranking.usual_paths
bytes_per_token = chunking.bytes_per_token


def why_not(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
    if layer.is_dense or layer.up.layout != layout.NAME:
        return "the weights are packed for another family"
    if not all(layout.accepts(stack, target.arch) for stack in layer.stacks):
        return f"it has no {layer.up.format} kernels for {target.arch}"
    if plan.up.tile.block_m != plan.down.tile.block_m:
        return "both GEMMs take the same groups of slots, so they need one block_m"
    if plan.atomic and plan.path != GROUPED:
        return "only the grouped path adds with atomics"
    gemms = geometries_of(layer, call, plan, target)
    return next(filter(None, (why_not_gemm(gemm, target) for gemm in gemms)), None)


def arithmetic(plan: Plan) -> Hashable:
    return plan  # every tile adds along K in one order, but the compiler may fuse their epilogues differently


def build(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule:
    from briskmoe.kernels.cdna import schedules

    run = (schedules.tiled if plan.path == GROUPED else schedules.streamed)(layer, call, plan, target)
    # A chunk's activations stay below 2 GiB, which is as far as a buffer's offsets reach.
    return chunking.in_chunks(run, call, bytes_per_token(layer, call, plan))
