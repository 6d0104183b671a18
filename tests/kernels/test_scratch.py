"""Long batches, which are cut into chunks of tokens and slabs of columns."""

import pytest
import torch

import briskmoe
from briskmoe.kernels.nvidia import slabs as slabbing
from briskmoe.kernels.ops import chunking
from briskmoe.kernels.schedules import launcher_of
from briskmoe.plans.choice import choose
from briskmoe.plans.scratch import scratch_bytes
from briskmoe.plans.shape import Shape
from briskmoe.specs import ARCHITECTURES, BUCKETS, GROUPED, bucket_of
from briskmoe.tools.synthetic import random_batch, random_weights
from briskmoe.tools.tuning.presets import HEADLINE, PRESETS
from support.layers import random_inputs, random_model
from support.rig import MAIN, NEEDS_MMA, Rig, cases, same_bits, scratch_taken
from support.tuning_helpers import problem


def planned(preset, arch, bucket):
    layer, call = problem(PRESETS[preset][-1], bucket, ARCHITECTURES[arch])
    return layer, call, choose(layer, call, ARCHITECTURES[arch]).plan


@pytest.fixture
def cut(monkeypatch):
    def force(tokens, slabs=1):
        monkeypatch.setattr(chunking, "chunk_tokens", lambda *_: tokens)
        monkeypatch.setattr(slabbing, "slab_count", lambda *_: slabs)
        monkeypatch.setattr(slabbing, "is_worth_discarding", lambda *_: True)  # a slab reuses those lines
        launcher_of.cache_clear()

    yield force
    launcher_of.cache_clear()


@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "gfx942"])
@pytest.mark.parametrize("preset", [*HEADLINE, "qwen3.5-397b-tp8", "dsv3-ep8"])
def test_scratch_has_a_bound_and_grows_with_the_tokens(preset, arch):
    target, counts = ARCHITECTURES[arch], sorted({*BUCKETS, *(each + 1 for each in BUCKETS), 24000, 10**6})
    sizes = [scratch_bytes(*problem(PRESETS[preset][-1], bucket_of(n), target), target, n) for n in counts]
    assert sizes == sorted(sizes) and sizes[-1] < 1.51 * 2**30


@pytest.mark.gpu
def test_a_call_takes_the_memory_that_explain_gives():
    shape = Shape("fp8_block", 4096, 128, 16, 10)  # in slabs and chunks, it could do with half
    experts, peaks = random_weights(shape, "cuda"), []
    for tokens in (1, 1, 2, 2, 16384, 32768, 40000):
        x, weights, ids = random_batch(shape, tokens, "cuda")
        out = torch.empty_like(x)
        peaks.append(scratch_taken(briskmoe.fused_moe, x, experts, weights, ids, out=out))
        assert peaks[-1] == briskmoe.explain(experts, tokens, shape.top_k).scratch_bytes
    assert peaks == sorted(peaks)


@pytest.mark.parametrize(("tokens", "slabs"), [(8192, 1), (16384, 2)])
def test_slabs_are_used_where_they_save_a_chunk(tokens, slabs):
    call = planned("glm5-fp8", "sm_90", tokens)
    assert slabbing.slab_count(*call) == slabs
    assert chunking.chunk_tokens(call[1], chunking.bytes_per_token(*call, slabs)) == tokens


@pytest.mark.parametrize(("backend", "storage", "path"), cases(["fp8_channel"], [GROUPED]))
def test_uneven_chunks_give_the_bits_of_one_call(backend, storage, path, cut):
    model = random_model(storage, experts=5, hidden=128, inter=64)
    rig, inputs = Rig(backend, model), random_inputs(model, 8, top_k=4)
    plan = rig.plan(inputs, path)
    whole = rig.check(inputs, plan)
    cut(tokens=3)
    assert same_bits(rig.run(inputs, plan), whole)


@pytest.mark.gpu
@NEEDS_MMA
@pytest.mark.parametrize(
    "storage",
    [
        pytest.param("mxfp4", marks=pytest.mark.sanitizer),
        "fp8_channel",
        "fp8_block",
        "int4_group",
        "int8_group",
        "bf16",
    ],
)
def test_slabs_give_the_bits_of_one_call(storage, cut):
    model = random_model(storage, experts=3, hidden=1536, inter=160, biases=True)
    rig, inputs = Rig(MAIN, model), random_inputs(model, 41, top_k=2)
    inputs.ids[0, 1] = -1
    inputs = inputs._replace(x=inputs.x.half(), row_count=torch.tensor([38], dtype=torch.int32))
    plan = rig.plan(inputs, GROUPED)
    whole = rig.check(inputs, plan)
    cut(tokens=30, slabs=3)
    assert same_bits(rig.run(inputs, plan), whole)
