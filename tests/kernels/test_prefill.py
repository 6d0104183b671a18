"""The `mma.sync` prefill GEMM, with experts whose tiles end in every piece of 16 tokens."""

import pytest
import torch

from briskmoe.kernels.nvidia.mma.limits import prefill_precisions
from briskmoe.plans.legality import legal_plan
from briskmoe.specs import CallSpec
from support.layers import random_inputs, random_model
from support.rig import MAIN, NEEDS_MMA, Rig, same_bits
from support.stand_ins.lanes import IN_FRAGMENTS

pytestmark = [pytest.mark.gpu, NEEDS_MMA]

COUNTS = 1, 16, 17, 33, 64, 81, 113, 150  # of each expert's slots


def crowded(storage):
    model = random_model(storage, experts=len(COUNTS), hidden=672, inter=288, biases=True)
    if storage == "nvfp4":
        model.up.scale.view(torch.uint8)[..., ::3] ^= 0x80  # negative scales
    dtype = torch.float16 if storage == "fp16" else torch.bfloat16
    inputs = random_inputs(model, sum(COUNTS), top_k=1, dtype=dtype)
    inputs.ids[:, 0] = torch.repeat_interleave(torch.tensor(COUNTS))
    return Rig(MAIN, model), inputs


def prefill(rig, precision, tile):
    name = f"mma.prefill/{precision}-{tile}/{precision}-{tile}"
    return legal_plan(name, rig.spec, CallSpec(512, precision=precision), MAIN.target)


@pytest.mark.parametrize(
    "storage",
    [pytest.param(each, marks=[pytest.mark.sanitizer] * (each == "mxfp4")) for each in IN_FRAGMENTS],
)
def test_every_precision_of_the_card(storage):
    rig, inputs = crowded(storage)
    for precision in prefill_precisions(rig.spec.up, MAIN.target):
        rig.check(inputs, prefill(rig, precision, "128x32x128w4s2k1"))


@pytest.mark.parametrize("tile", ["128x64x128w4s2k1", "128x96x128w4s2k1", "128x16x128w4s2k1"])
@pytest.mark.parametrize("storage", ["fp8_block", "int4_group", "nvfp4"])
def test_every_tile_gives_the_same_bits(storage, tile):
    rig, inputs = crowded(storage)
    precision = prefill_precisions(rig.spec.up, MAIN.target)[0]
    assert same_bits(
        *(rig.check(inputs, prefill(rig, precision, each)) for each in (tile, "128x32x128w4s2k1"))
    )


@pytest.mark.sanitizer
def test_under_an_expert_map():
    rig, inputs = crowded("mxfp4")
    mapped = inputs._replace(expert_map=torch.tensor([5, -1, 0, 3, 1, 2, 7, 4]))
    rig.check(mapped, prefill(rig, "a16", "128x32x128w4s2k1"))
