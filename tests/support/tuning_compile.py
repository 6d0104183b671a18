"""Compiles each format's kernels for one architecture, and prints what they are made of as JSON.

Run as `python -m support.tuning_compile ARCH PATH...`, in a process that does not interpret.
"""

import json
import re
import sys
from dataclasses import replace

import torch

from briskmoe.activation import Activation
from briskmoe.kernels.specs import DIRECT, GROUPED, SMALL_BATCH, RoutingRule
from briskmoe.kernels.target import ARCHITECTURES
from briskmoe.plans.candidates import candidates
from briskmoe.plans.shape import DENSE, FORMATS, FP8, Shape
from briskmoe.prebuilt.binaries import resources_of
from briskmoe.prebuilt.calls import Inputs, LayerCall, RouterCall, meta_weights, problem_of
from briskmoe.prebuilt.workers import describe

BUCKETS = {DIRECT: 1, SMALL_BATCH: 16, GROUPED: 8192}
MATRIX_INSTRUCTION = re.compile(r"\b(v_mfma\w+|(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)[\w.:]*)")


def layer_call(shape, path, target, inputs=None):
    """The rules' first choice on `path`, for a layer whose FP8 is the card's own."""
    if shape.element in FP8 and target.fp8 == torch.float8_e4m3fnuz:
        shape = replace(shape, element="e4m3fnuz")
    problem = replace(problem_of(shape, meta_weights(shape, target.arch), BUCKETS[path]), path=path)
    return LayerCall(shape, BUCKETS[path], candidates(problem, target)[0], target, inputs or Inputs())


def calls(target, paths):
    for format in FORMATS:
        shape = Shape(format, 6144, 512, 257, 9, precision="a8")
        for path in paths:
            yield f"{format} a8 {path}", layer_call(shape, path, target)
    yield "mxfp4 a4 grouped", layer_call(Shape("mxfp4", 6144, 512, 257, 9, "a4"), GROUPED, target)
    yield "dense", layer_call(Shape("fp8_block", 6144, 2624, kind=DENSE), GROUPED, target)
    yield "router", RouterCall(RoutingRule(8, "sigmoid", 8, 4), 256, target, bias=torch.float32)
    gpt_oss = Shape("mxfp4", 2880, 2880, 128, 4, activation=Activation("swiglu"), bias_dtype="bfloat16")
    options = Inputs(torch.float16, torch.int64, torch.int32, row_count=True)
    yield "mxfp4 a16 grouped, with options", layer_call(gpt_oss, GROUPED, target, options)


def inspect(launch):
    try:
        compiled = launch.compile()
    except Exception as error:
        return {"kernel": launch.name, "error": describe(error)}
    listing = compiled.asm.get("amdgcn") or compiled.asm["ptx"]
    instructions = sorted(set(MATRIX_INSTRUCTION.findall(listing)))
    return {"kernel": launch.name, "instructions": instructions, **resources_of(compiled)._asdict()}


if __name__ == "__main__":
    seen, report = {}, {}
    for name, call in calls(ARCHITECTURES[sys.argv[1]], sys.argv[2:]):
        launches = call.launches()
        seen |= {launch.key: inspect(launch) for launch in launches if launch.key not in seen}
        report[name] = [seen[launch.key] for launch in launches]
    print(json.dumps(report))
