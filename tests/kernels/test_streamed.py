"""Wide streamed tiles, where neither the steps nor the fragments come out even among the warps."""

import pytest
import torch

from briskmoe.plans.legality import legal_plan
from briskmoe.specs import GROUPED, CallSpec
from support.layers import STORAGES, random_inputs, random_model
from support.rig import MAIN, NEEDS_MMA, Rig
from support.stand_ins.lanes import IN_FRAGMENTS

pytestmark = [pytest.mark.gpu, NEEDS_MMA]

COUNTS = 1, 8, 9, 16, 17, 40  # of each expert's slots


def crowded(storage):
    model = random_model(storage, experts=len(COUNTS), hidden=672, inter=544, biases=True)
    dtype = torch.float16 if storage == "fp16" else torch.bfloat16
    inputs = random_inputs(model, sum(COUNTS), top_k=1, dtype=dtype)
    inputs.ids[:, 0] = torch.repeat_interleave(torch.tensor(COUNTS))
    return Rig(MAIN, model), inputs


def streamed(rig, tokens):
    name = f"mma.streamed/a16-64x{tokens}x128w4s1k4/a16-96x{tokens}x128w4s2k2"
    return legal_plan(name, rig.spec, CallSpec(128), MAIN.target)


@pytest.mark.parametrize("storage", IN_FRAGMENTS)
def test_both_widths_give_the_same_bits(storage):
    rig, inputs = crowded(storage)
    assert torch.equal(*(rig.check(inputs, streamed(rig, tokens)) for tokens in (8, 16)))


@pytest.mark.sanitizer
def test_sixteen_tokens_under_an_expert_map():
    rig, inputs = crowded("mxfp4")
    rig.check(inputs._replace(expert_map=torch.tensor([5, -1, 0, 3, 1, 2])), streamed(rig, 16))


@pytest.mark.parametrize(
    ("group", "scale_dtype", "zero_points"),
    [
        (32, torch.float16, False),
        (32, torch.float32, False),
        (32, torch.bfloat16, True),
        (64, torch.bfloat16, False),
        (128, torch.float16, False),
    ],
)
@pytest.mark.parametrize("format", ["int4_group", "int8_group"])
def test_each_integer_group_gets_its_own_half_of_a_word_of_scales(
    format, group, scale_dtype, zero_points, monkeypatch
):
    options = dict(format=format, group=group, scale_dtype=scale_dtype, zero_points=zero_points)
    monkeypatch.setitem(STORAGES, format, options)
    rig, inputs = crowded(format)
    pipelined = next(plan for plan in rig.plans(inputs, GROUPED) if plan.up.tile.block_m > 16)
    for plan in (streamed(rig, 8), pipelined):
        rig.check(inputs, plan)
