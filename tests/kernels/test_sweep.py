"""The sweep gives the bits of a separate down GEMM and sum, in any order that its programs run."""

from dataclasses import replace

import pytest
import torch

from briskmoe.kernels.nvidia import slabs
from briskmoe.kernels.ops import chunking
from briskmoe.kernels.schedules import launcher_of
from briskmoe.specs import GROUPED
from support.layers import random_inputs, random_model
from support.rig import MAIN, NEEDS_WGMMA, Rig, narrowest, same_bits

pytestmark = [pytest.mark.gpu, NEEDS_WGMMA]


def on_sms(count, model):
    return Rig(replace(MAIN, target=replace(MAIN.target, sm_count=count)), model)


def assert_same_as_separate_launches(rig, inputs, block_m=32):
    plans = [each for each in rig.plans(inputs, GROUPED) if each.schedule == "wgmma.pipelined"]
    plan = narrowest([each for each in plans if each.up.tile.block_m == block_m])
    swept = rig.check(inputs, replace(plan, schedule="wgmma.sweep"))
    assert same_bits(swept, rig.run(inputs, replace(plan, schedule="wgmma.pipelined")))
    return swept


@pytest.mark.parametrize(
    ("storage", "inter", "top_k", "block_m"),
    [
        pytest.param("bf16", 96, 3, 32, marks=pytest.mark.sanitizer),
        pytest.param("int4_group", 160, 5, 16, marks=pytest.mark.sanitizer),
        ("fp8_channel", 128, 10, 160),
        ("fp8_block", 256, 9, 96),
        ("mxfp8", 1280, 1, 64),
        ("mxfp4", 512, 32, 128),
        ("int8_channel", 64, 64, 32),
    ],
)
def test_with_few_programs_and_with_more_than_there_is_work_for(storage, inter, top_k, block_m):
    model = random_model(storage, experts=max(7, top_k), hidden=768, inter=inter, biases=True)
    inputs = random_inputs(model, 203, top_k)
    inputs.ids[0], inputs.ids[5, 0], inputs.weights[5, 0] = -1, -1, float("nan")
    # No card holds the last number of programs at once, so some start only when others have ended.
    for programs in (1, 3, 1000):
        assert_same_as_separate_launches(on_sms(programs, model), inputs, block_m)


@pytest.mark.parametrize("local", [5, 1, 0])
def test_under_an_expert_map_in_fp16_with_the_weights_on_the_input(local):
    model = random_model("fp8_channel", experts=5, hidden=512, inter=128, weight_on_input=True)
    inputs = random_inputs(model, 150, top_k=2, dtype=torch.float16)
    expert_map = torch.arange(5).masked_fill(torch.arange(5) >= local, -1)
    inputs = inputs._replace(expert_map=expert_map, row_count=torch.tensor([140], dtype=torch.int32))
    assert assert_same_as_separate_launches(on_sms(4, model), inputs).any() == (local > 0)


def test_in_chunks_and_slabs(monkeypatch, request):
    model = random_model("mxfp4", experts=3, hidden=1536, inter=160, biases=True)
    monkeypatch.setattr(chunking, "chunk_tokens", lambda *_: 50)
    monkeypatch.setattr(slabs, "slab_count", lambda *_: 3)
    launcher_of.cache_clear()
    request.addfinalizer(launcher_of.cache_clear)
    assert_same_as_separate_launches(on_sms(4, model), random_inputs(model, 91, top_k=2))
