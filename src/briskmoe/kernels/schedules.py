"""The one registry of schedules."""

import functools
import pkgutil

from briskmoe.kernels import block
from briskmoe.kernels.cdna import schedules as cdna
from briskmoe.kernels.nvidia import scaled_mm
from briskmoe.kernels.nvidia.mma import prefill_schedules
from briskmoe.kernels.nvidia.mma import schedules as mma
from briskmoe.kernels.nvidia.wgmma import schedules as wgmma
from briskmoe.kernels.operands import Launcher
from briskmoe.kernels.portable import schedules as portable
from briskmoe.specs import CallSpec, LayerSpec, Plan, Target

SCHEDULES = {
    each.name: each
    for module in (mma, prefill_schedules, wgmma, scaled_mm, cdna, portable)
    for each in module.SCHEDULES
}


@functools.cache
def launcher_of(layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Launcher:
    if plan.block:
        return block.build(launcher_of, layer, call, plan, target)
    return pkgutil.resolve_name(SCHEDULES[plan.schedule].build)(layer, call, plan, target)
