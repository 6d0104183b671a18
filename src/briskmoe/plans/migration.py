"""Plan names that earlier releases wrote into tables, translated as a row is read."""

import re

from briskmoe.plans.shape import DENSE, Shape
from briskmoe.specs import DIRECT, GROUPED, PATHS, SMALL_BATCH

_PIPELINED_TILE = re.compile(r"a\d+-256x(16|32|64|96|128|160)x\d+w4s\d+k1")
_RENAMED = {
    **{
        f"hopper.{each}": f"mma.{each}"
        for each in (DIRECT, SMALL_BATCH, "small_batch_summed", "streamed", "dense")
    },
    **{f"hopper.{each}": f"wgmma.{each}" for each in ("pipelined", "batched")},
    "hopper.scaled_mm": "torch.scaled_mm",
}


def current_name(name: str, shape: Shape, arch: str) -> str:
    head, slash, stages = name.partition("/")
    if head in PATHS:
        head = _schedule_of_path(head, stages.removesuffix("/atomic").rpartition("/")[2], shape, arch)
    head = _RENAMED.get(head, head)
    if head == "wgmma.pipelined":  # it no longer has atomic sums or 8-bit results
        stages = stages.removesuffix("/atomic").removesuffix("/int8")
    if head.startswith("wgmma.") and shape.format == "int4_channel":  # its sixth stage no longer fits
        stages = stages.replace("a8-256x160x128w4s6", "a8-256x160x128w4s5")
    return head + slash + stages


def _schedule_of_path(path: str, last_stage: str, shape: Shape, arch: str) -> str:
    """The first release named only the path. On sm_90, the last GEMM's tile tells its kernels apart."""
    tile = re.search(r"-\d+x(\d{1,4})x", last_stage)
    block_m = int(tile[1]) if tile else 0
    if arch == "sm_90" and shape.kind == DENSE:
        if path == SMALL_BATCH and shape.group in (0, 128):
            return "hopper.dense"
        if path == GROUPED and not block_m:
            return "hopper.scaled_mm"
    elif arch == "sm_90" and 0 < block_m <= 8:
        summed = "_summed" * (block_m == 1)
        return "hopper." + {DIRECT: DIRECT, SMALL_BATCH: SMALL_BATCH + summed, GROUPED: "streamed"}[path]
    elif arch == "sm_90" and path == GROUPED and _PIPELINED_TILE.fullmatch(last_stage):
        return "hopper.pipelined"
    return f"portable.{path}"
