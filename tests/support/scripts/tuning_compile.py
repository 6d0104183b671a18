"""Compiles each format's kernels for one architecture, and prints what they are made of as JSON.

Run as `python -m support.scripts.tuning_compile ARCH all|sample|shipped [SHARE]`, without the interpreter.
"""

import json
import re
import sys
from dataclasses import replace

import torch

from briskmoe.activation import Activation
from briskmoe.calls.dispatch import launches_of
from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.ops.router_gemm import router_logits
from briskmoe.kernels.runtime.binaries import resources_of
from briskmoe.kernels.runtime.compiler import dump_cubin
from briskmoe.kernels.runtime.launch import recording
from briskmoe.kernels.runtime.workers import describe
from briskmoe.plans.candidates import candidates
from briskmoe.plans.choice import usable_plan
from briskmoe.plans.legality import legal_plan
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.plans.table_file import read_table
from briskmoe.plans.tables import SHIPPED_FOLDER
from briskmoe.specs import (
    ARCHITECTURES,
    BATCHED,
    BUCKETS,
    DIRECT,
    GROUPED,
    PATHS,
    SMALL_BATCH,
    BlockSpec,
    Feature,
    RoutingRule,
)
from briskmoe.tools.calls import LayerCall, router_launches
from briskmoe.tools.synthetic import meta_layer
from support.tuning_helpers import problem

LAYER = Shape("fp8_channel", 6144, 512, 257, 8, precision="a8")
GPT_OSS = Shape("mxfp4", 2880, 2880, 128, 4, activation=Activation("swiglu"), bias_dtype="bfloat16")
PREFILL, SHARES = 8192, 2
MATRIX_INSTRUCTION = re.compile(r"\b(v_mfma\w+|(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)[\w.:]*)")


def launches(shape, path, bucket, target, inputs=None, skipped=None, preferred=None):
    """Of the rules' first plan on `path` at the `preferred` precision, without the `skipped` product."""
    layer, call = problem(shape, bucket, target, path=path, **inputs or {})
    plan = max(candidates(layer, call, target), key=lambda each: each.up.precision == preferred)
    call = LayerCall(shape, call, plan, target)
    return [launch for launch in call.launches() if not skipped or role_of(launch) != skipped]


def role_of(launch):
    constant = launch.kernel.constant
    return getattr(getattr(constant, "gemm", constant), "role", None)


def router_gemms(target):
    weight, gate = (torch.empty(size, device="meta") for size in ((256, 7168), 7168))
    with recording() as recorded:
        for tokens in (1, PREFILL):
            router_logits(weight.new_empty(tokens, 7168, dtype=torch.bfloat16), weight, gate, False, target)
    return recorded


def block(target, routed):
    """With a gated shared expert of another format."""
    layer, call = problem(routed, 1, target)
    shared = meta_layer(Shape("mxfp4", 6144, 1024, 1, 1), target.arch)
    dtypes = torch.bfloat16, torch.float32, None, torch.bfloat16
    call = call._replace(block=BlockSpec(RoutingRule(8, "sigmoid", 8, 4), 256, dtypes, shared.spec))
    plan = usable_plan(candidates(layer, call, target)[0].name, layer, call, target)
    return launches_of(meta_layer(routed, target.arch), call, plan, target, shared)


def fullest(target):
    """The tile whose stages leave the least shared memory."""
    shape = replace(LAYER, format="fp8_block", element="", scale_dtype="")
    layer, call = problem(shape, 512, target)
    plan = legal_plan("wgmma.pipelined/a8-256x32x128w4s5k1/a16-256x32x128w4s5k1", layer, call, target)
    return [launch for launch in LayerCall(shape, call, plan, target).launches() if role_of(launch) == "down"]


def sample(target):
    """The architectures that share the `mma.sync` kernels take turns at the formats and the paths."""
    turn = list(ARCHITECTURES).index(target.arch)
    for index, format in enumerate(list(FORMATS)[turn % 3 :: 3]):
        path, bucket = [(DIRECT, 1), (SMALL_BATCH, 16), (GROUPED, PREFILL)][(index + turn // 3) % 3]
        shape = replace(LAYER, format=format, element="", scale_dtype="", precision="a16")
        yield f"{format} {path}", launches(shape, path, bucket, target, skipped=("up", "down")[index % 2])
    yield "prefill", launches(LAYER, GROUPED, PREFILL, target, skipped="down", preferred="a8")
    dense = Shape("fp8_block", 6144, 2624, kind=DENSE)
    yield "dense", launches(dense, *[(SMALL_BATCH, 16), (GROUPED, 256)][turn % 2], target)
    yield "block", block(target, LAYER)
    if target.has(Feature.SCALED_MMA):
        format, precision = ("mxfp4", "a8") if turn % 2 else ("nvfp4", "a4")
        shape = Shape(format, 6144, 512, 257, 8, precision)
        yield "block-scaled", launches(shape, GROUPED, PREFILL, target, skipped="down")


def shipped(target, share):
    """One of `SHARES` parts of the shipped tables' `wgmma` loops: each format, precision and tile width.

    The up GEMM stands for both, since its gather and its epilogue take more registers.
    """
    loops = {}
    for row in (row for file in sorted(SHIPPED_FOLDER.glob("*.csv")) for row in read_table(file)):
        plan = legal_plan(row.plan, *problem(row.shape, row.bucket, target), target)
        for role, stage in zip(("up", "down"), plan.stages if plan.schedule.startswith("wgmma.") else ()):
            loop = f"{row.shape.format} {stage.precision} {stage.tile.block_m}"
            if loop not in loops or (role, loops[loop][0]) == ("up", "down"):
                loops[loop] = role, LayerCall(row.shape, row.shape.call(row.bucket), plan, target)
    for loop, (role, call) in sorted(loops.items())[int(share) :: SHARES]:
        yield loop, [launch for launch in call.launches() if role_of(launch) == role]


def cases(target):
    # The largest tiles are nearest to AMD's limits. On NVIDIA they take many times as long to compile.
    buckets = {DIRECT: 1, SMALL_BATCH: 16, GROUPED: PREFILL if target.is_amd else 256}
    for format in FORMATS:
        shape = replace(LAYER, format=format, element="", scale_dtype="")
        for path in PATHS:
            # The two products share their main loop, so only one format compiles both.
            skipped = None if shape == LAYER else "up" if path == DIRECT else "down"
            yield f"{format} {path}", launches(shape, path, buckets[path], target, skipped=skipped)
    yield "prefill", launches(LAYER, GROUPED, PREFILL, target, skipped="down")
    yield (
        "router",
        router_launches(RoutingRule(8, "sigmoid", 8, 4), 256, target, torch.float32, torch.float32),
    )
    yield "router GEMM", router_gemms(target)
    for path in (SMALL_BATCH, GROUPED):
        yield (
            f"dense {path}",
            launches(Shape("fp8_block", 6144, 2624, kind=DENSE), path, buckets[path], target),
        )
    options = dict(x_dtype=torch.float16, out_dtype=torch.float16, ids_dtype=torch.int64)
    options |= dict(map_dtype=torch.int32, row_count=True)
    yield "options", launches(GPT_OSS, GROUPED, buckets[GROUPED], target, options, skipped="down")
    if target.arch == "sm_90":
        fp8 = dict(x_dtype=torch.float8_e4m3fn, scale_groups=48, top_k=1)
        yield "batched", launches(LAYER, BATCHED, 8, target, fp8, skipped="down")
        zero_points = replace(LAYER, format="int4_group", element="", scale_dtype="", zero_points=True)
        yield "zero points", launches(zero_points, DIRECT, 1, target, skipped="up")
        yield "block", block(target, replace(LAYER, experts=32, expert_ranks=8)) + block(target, LAYER)
        yield "least shared memory to spare", fullest(target)
        yield "slabs", launches(LAYER, GROUPED, BUCKETS[-1], target, skipped="up")
    if target.is_amd:
        yield "a4w4", launches(Shape("mxfp4", 6144, 512, 257, 9, "a4"), GROUPED, PREFILL, target)
        yield "fnuz", launches(replace(LAYER, element="e4m3fnuz"), GROUPED, PREFILL, target, skipped="down")


def inspect(launch):
    try:
        compiled = launch.variant.compile()
    except Exception as error:
        return {"kernel": launch.variant.name, "error": describe(error)}
    listing = compiled.asm.get("amdgcn") or compiled.asm["ptx"]
    instructions = sorted(set(MATRIX_INSTRUCTION.findall(listing)))
    report = {"kernel": launch.variant.name, "instructions": instructions, **resources_of(compiled)._asdict()}
    if launch.kernel.audit:
        sass = dump_cubin(compiled, "-sass")
        report["is_serialized"] = sass.count("WARPGROUP.DEPBAR") >= sass.count("GMMA.")
        hinted = {"cache_hint" in line for line in listing.splitlines() if "cp.async.bulk.tensor" in line}
        report["has_its_policy"] = hinted == {launch.kernel.constant.evicts_weights}
    return report


if __name__ == "__main__":
    seen, report = {}, {}
    arch, extent, *share = sys.argv[1:]
    for name, needed in {"all": cases, "sample": sample, "shipped": shipped}[extent](
        ARCHITECTURES[arch], *share
    ):
        seen |= {launch.variant.key: inspect(launch) for launch in needed if launch.variant.key not in seen}
        report[name] = [seen[launch.variant.key] for launch in needed]
    print(json.dumps(report))
