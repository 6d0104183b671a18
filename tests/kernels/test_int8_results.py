"""Hopper's pipelined schedule with each slot's result in 8 bits."""

import dataclasses

import pytest
import torch

from briskmoe.plans.legality import legal_plan
from briskmoe.specs import CallSpec
from support import oracle
from support.layers import random_inputs, random_model
from support.rig import MAIN, Rig, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(MAIN.name != "hopper", reason="needs a Hopper GPU")]

COUNTS = torch.tensor([1, 8, 9, 17, 33, 49, 64, 65, 81, 97, 128, 129, 160])
HIDDEN = 608
FEW_SMS = dataclasses.replace(MAIN, target=dataclasses.replace(MAIN.target, sm_count=3))  # many tiles each


def prepared(storage="fp8_channel", block_m=128, down="a8", **options):
    """Experts with every width of tile, whose last block of rows is ragged."""
    model = random_model(storage, len(COUNTS), HIDDEN, 128, **options)
    inputs = random_inputs(model, int(COUNTS.sum()) // 2, top_k=2)
    inputs.ids[:] = torch.repeat_interleave(COUNTS)[1:].view(2, -1).T
    inputs.ids[3, 0] = -1
    tile = f"256x{block_m}x128w4s3k1"
    return model, inputs, f"hopper.pipelined/{down}-{tile}/{down}-{tile}/int8"


def plan_of(rig, name):
    return legal_plan(name, rig.spec, CallSpec(512, 2, precision="a8"), MAIN.target)


@pytest.mark.parametrize(
    ("storage", "block_m", "down", "options"),
    [
        ("fp8_channel", 128, "a8", {}),
        ("fp8_block", 96, "a8", dict(weight_on_input=True)),
        ("mxfp4", 32, "a8", dict(biases=True)),
        pytest.param("int4_group", 16, "a16", {}, marks=pytest.mark.sanitizer),
    ],
)
def test_the_rounding_adds_one_percent(storage, block_m, down, options):
    model, inputs, name = prepared(storage, block_m, down, **options)
    rig = Rig(FEW_SMS, model)
    plan = plan_of(rig, name)
    out = rig.check(inputs, plan)
    assert same_bits(out, rig.run(inputs, plan))
    in_16_bits = rig.run(inputs, dataclasses.replace(plan, int8_results=False))
    assert 0.005 < oracle.relative_error(out, in_16_bits) < 0.015


@pytest.mark.parametrize("factor", [8, 16, 30, 100, 1e3, 1e6])
@pytest.mark.parametrize("experts", [slice(None), slice(11, 12)], ids=["all", "one"])
def test_channels_beside_huge_ones_stay_usable(factor, experts):
    model, inputs, name = prepared()
    model.down.scale[experts, [0, 37, 38, 300, HIDDEN - 1]] *= factor
    rig = Rig(FEW_SMS, model)
    plan = plan_of(rig, name)
    out, exact = rig.run(inputs, plan), oracle.moe(model, inputs).values
    in_16_bits = rig.run(inputs, dataclasses.replace(plan, int8_results=False)).float()
    added = (out - in_16_bits).norm(dim=0) / in_16_bits.norm(dim=0)
    assert added.max() < 0.1
    if factor >= 1e3 and experts == slice(None):  # their groups keep 16 bits
        assert added[32:64].max() < 0.02
    assert oracle.relative_error(out, exact) < oracle.WHOLE_ERROR["a8"]
    assert same_bits(out[100:101], rig.run(inputs.rows(slice(100, 101)), plan))


@pytest.mark.parametrize("value", [0.0, 1e-30, 1e35, float("inf"), float("nan")])
def test_extreme_results_stay_in_their_own_columns(value):
    model, inputs, name = prepared("mxfp4", 32, biases=True)
    model.down.codes[:, 64:96], model.down_bias[:, 64:96] = 0, 0
    model.down_bias[:, 70] = value
    rig = Rig(FEW_SMS, model)
    out = rig.run(inputs, plan_of(rig, name)).float().cpu()
    want = torch.zeros(len(out), 32)
    want[:, 6] = value * (inputs.weights * (inputs.ids >= 0)).sum(1)
    torch.testing.assert_close(out[:, 64:96], want, rtol=0.02, atol=0, equal_nan=True)
    assert out[:, :64].isfinite().all() and out[:, 96:].isfinite().all()
