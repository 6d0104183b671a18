"""Each way through the CDNA kernels, row by row against the oracle. `tests/kernels` has the hazards."""

from dataclasses import replace

import pytest
import torch

from briskmoe.activation import Activation
from briskmoe.kernels.cdna import launches
from briskmoe.kernels.operands import Layer, PackedStack
from briskmoe.kernels.ops.sort import sort_slots
from briskmoe.plans.legality import legal_plan
from briskmoe.specs import CallSpec
from support.layers import random_inputs, random_model
from support.oracles.oracle import assert_rows_match
from support.rig import DEVICE, MAIN, Rig, shuffled

ARCH = MAIN.target.arch
GPT_OSS = dict(activation=Activation("swiglu"), biases=True)
UNGATED = dict(gated=False, biases=True, weight_on_input=True)
STATIC = dict(input_scale=torch.tensor([0.01]), intermediate_scale=torch.tensor([0.003]))
FP16 = dict(dtype=torch.float16)

# storage, H, I, tokens, plan, options. The sizes give each loop a turn or two and a ragged end.
CASES = {
    "gfx942": [
        ("fp8_channel_fnuz", 1312, 96, 1, "direct/a16-16x16x128w2s2k2/a16-128x16x128w2s2k1", {}),
        ("fp8_channel", 256, 128, 19, "small_batch/a16-64x16x128w2s2k2/a16-256x16x128w2s1k1", FP16),
        ("fp8_block", 384, 288, 3, "small_batch/a16-64x16x128w4s3k2/a16-128x16x384w2s1k1", {}),
        ("fp8_channel", 672, 160, 41, "grouped/a8-256x32x128w4s2k1/a8-128x32x128w4s2k1", GPT_OSS),
        ("fp8_channel_fnuz", 512, 128, 9, "grouped/a8-256x16x128w8s2k1/a8-512x16x128w4s1k1", {}),
        ("fp8_block", 256, 128, 9, "grouped/a8-256x16x128w4s2k1/a8-128x16x128w4s2k1", {}),
        ("fp8_block", 256, 384, 9, "grouped/a8-128x16x128w2s2k1/a8-256x16x384w8s1k1/atomic", UNGATED),
        ("fp8_tensor", 160, 96, 9, "grouped/a16-64x16x128w2s2k1/a16-64x16x256w1s2k1", FP16),
    ],
    "gfx950": [
        ("mxfp4", 1312, 96, 1, "direct/a16-16x16x128w2s2k2/a16-128x16x128w2s2k1", GPT_OSS),
        ("mxfp8", 256, 224, 19, "small_batch/a16-32x16x128w2s2k2/a16-128x16x256w2s1k1", FP16),
        ("fp8_block", 384, 160, 3, "small_batch/a16-32x16x128w2s2k1/a16-64x16x128w2s2k2", {}),
        ("mxfp4", 672, 672, 41, "grouped/a8-256x64x128w4s2k1/a8-128x64x256w4s2k1", GPT_OSS),
        ("mxfp8", 512, 256, 41, "grouped/a8-128x32x256w4s2k1/a8-256x32x256w4s1k1", {}),
        ("mxfp4", 416, 160, 41, "grouped/a4-64x32x128w2s2k1/a4-128x32x128w2s2k1/atomic", UNGATED),
        ("fp8_block", 256, 256, 9, "grouped/a8-256x16x128w4s2k1/a8-256x16x128w4s2k1", {}),
        ("fp8_tensor", 128, 128, 9, "grouped/a8-64x16x128w2s2k1/a8-128x16x128w2s1k1", STATIC),
        ("mxfp4", 288, 96, 9, "grouped/a16-64x16x128w2s2k1/a16-64x16x128w1s2k1", {}),
    ],
}
# The same, on AITER's tensors.
MIXED = dict(interleaved=True)
SHUFFLED = {
    "gfx942": [
        ("fp8_channel_fnuz", 1312, 96, 1, "direct/a16-16x16x128w2s2k2/a16-128x16x128w2s2k1", {}),
        ("fp8_block", 384, 256, 3, "small_batch/a16-64x16x128w4s3k2/a16-128x16x256w2s1k1", {}),
        ("fp8_channel", 672, 160, 41, "grouped/a8-256x32x128w4s2k1/a8-128x32x128w4s2k1", GPT_OSS),
    ],
    "gfx950": [
        ("mxfp4", 1312, 96, 1, "direct/a16-16x16x128w2s2k2/a16-128x16x128w2s2k1", GPT_OSS | MIXED),
        ("mxfp4", 672, 160, 9, "grouped/a4-256x16x256w4s2k1/a4-128x16x128w4s2k1", GPT_OSS),
        ("mxfp8", 512, 224, 9, "grouped/a8-128x16x256w4s2k1/a8-256x16x256w4s1k1", MIXED),
    ],
}


def plan_named(name, rig):
    return legal_plan(f"cdna.{name}", rig.spec, CallSpec(32, 2, precision="a4", atomic=True), MAIN.target)


@pytest.mark.parametrize(
    ("storage", "hidden", "inter", "tokens", "name", "options"),
    [pytest.param(*case, id=f"{case[0]}-{case[4]}") for case in CASES[ARCH]]
    + [
        pytest.param(*case[:5], case[5] | {"borrowed": True}, id=f"shuffled-{case[0]}-{case[4]}")
        for case in SHUFFLED[ARCH]
    ],
)
def test_plan(storage, hidden, inter, tokens, name, options):
    options = dict(options)
    dtype = options.pop("dtype", torch.bfloat16)
    borrowed, interleaved = options.pop("borrowed", False), options.pop("interleaved", False)
    model = random_model(storage, 2, hidden, inter, **options)
    if model.up.element == "e4m3fn":
        model.up.codes[:, 0, 0] = -0.0  # NaN to an MI300
    rig, inputs = Rig(MAIN, model), random_inputs(model, tokens, top_k=2, dtype=dtype)
    if borrowed:
        specs, stacks = shuffled(model, interleaved)
        rig.spec = replace(rig.spec, stacks=specs)
        rig.layer = rig.layer._replace(spec=rig.spec, stacks=stacks)
    inputs.ids[1::7, 0] = -1
    rig.check(inputs, plan_named(name, rig))


@pytest.mark.parametrize("path", ["direct", "grouped"])
def test_weights_past_2_and_4_gib(path, monkeypatch):
    """Each matrix has 64 KiB. Only two experts are written, so on a CPU the others take no memory."""
    model = random_model("mxfp8" if ARCH == "gfx950" else "fp8_channel", 2, hidden=512, inter=64)
    rig, inputs = Rig(MAIN, model), random_inputs(model, 1, top_k=2)
    plan, places = (
        rig.plan(inputs, path),
        torch.tensor([2**15 + 1, 2**16 + 1], dtype=torch.int32, device=DEVICE),
    )

    def among_many(tensor):
        return tensor.new_empty(2**16 + 2, *tensor.shape[1:]).index_copy_(0, places.long(), tensor)

    def sort_two(routing, experts, *others):  # sorting by 65,538 experts is too much for one program
        order = sort_slots(routing._replace(expert_map=None), 2, *others)
        order.tiles[:2, 0] = places
        return order

    monkeypatch.setattr(launches, "sort_slots", sort_two)
    stacks = [PackedStack(*(t if t is None else among_many(t) for t in stack)) for stack in rig.layer.stacks]
    assert all(stack.codes.nbytes > 2**32 for stack in stacks)
    spec = replace(rig.spec, stacks=tuple(replace(stack, experts=2**16 + 2) for stack in rig.spec.stacks))
    rig.layer = Layer(spec, tuple(stacks))
    out = rig.run(inputs._replace(expert_map=places), plan)
    assert_rows_match(out, rig.expected(inputs, plan), plan.name)
