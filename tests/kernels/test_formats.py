"""Format × precision × path, at sizes that leave a ragged last tile in every dimension."""

import pytest
import torch

from briskmoe.kernels.nvidia.wgmma.limits import BLOCK_MS
from briskmoe.kernels.schedules import SCHEDULES
from briskmoe.plans.candidates import candidates
from briskmoe.plans.legality import legal_plan
from briskmoe.specs import BUCKETS, DIRECT, GROUPED, PATHS, SMALL_BATCH, CallSpec, Feature
from support.layers import STORAGES, random_inputs, random_model
from support.rig import BACKENDS, MAIN, NEEDS_WGMMA, ON_GPU, Rig, case, cases, first_of_each, precisions_of

TOKENS = {DIRECT: 2, SMALL_BATCH: 19, GROUPED: 70}


def ragged(backend, storage, path, **options):
    model = random_model(storage, experts=3, hidden=288, inter=160, **options)
    dtype = torch.float16 if storage == "fp16" else torch.bfloat16
    return Rig(backend, model), random_inputs(model, TOKENS[path], top_k=2, dtype=dtype)


def format_cases():
    if ON_GPU:
        return cases(STORAGES)
    # The AMD targets differ from the main one in their matrix products, all of which the grouped path has.
    return [
        case(b, s, path) for s in STORAGES for b in BACKENDS for path in (PATHS if b is MAIN else [GROUPED])
    ]


@pytest.mark.parametrize(("backend", "storage", "path"), format_cases())
def test_every_precision_that_a_plan_offers(backend, storage, path):
    rig, inputs = ragged(backend, storage, path)
    wide = rig.plans(inputs, path, "a16")
    assert {precisions_of(plan) for plan in wide} == {("a16", "a16")}
    for plan in first_of_each([*wide, *rig.plans(inputs, path, "a8")], precisions_of):
        assert plan.path == path
        rig.check(inputs, plan)


@pytest.mark.parametrize("backend", [case(backend) for backend in BACKENDS])
def test_mxfp4_activations(backend):
    rig, inputs = ragged(backend, "mxfp4", GROUPED)
    plan = rig.plan(inputs, GROUPED, "a4")
    if backend.name != "nvidia":
        assert precisions_of(plan) == ("a4", "a4")
    rig.check(inputs, plan)


def multiplies_fp8(backend):
    has_instruction = any(map(backend.target.has, (Feature.WGMMA, Feature.FP8_MMA)))
    return backend.target.fp8 and (backend.name != "nvidia" or has_instruction)


@pytest.mark.parametrize("backend", [case(backend) for backend in BACKENDS if multiplies_fp8(backend)])
def test_prefill_is_offered_fp8_activations(backend):
    """Otherwise the cases above would pass without an FP8 product ever running."""
    storages = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "int4_channel"]
    if backend.portable:  # Hopper's layout keeps 16 bits where scales cannot be folded into FP8 exactly
        storages += ["int4_group"]
    for storage in storages:
        rig, inputs = ragged(backend, storage, GROUPED)
        assert precisions_of(rig.plan(inputs, GROUPED, "a8"))[0] == "a8", storage


@pytest.mark.parametrize(("backend", "storage", "path"), cases(["fp8_channel", "mxfp4"]))
def test_the_extremes_of_the_candidate_tiles(backend, storage, path):
    """A table or the tuner may choose any candidate, not only the one that the rules rank first."""
    rig, inputs = ragged(backend, storage, path)
    plans = rig.plans(inputs, path)

    def area(plan):
        return sum(s.tile.block_n * s.tile.block_m * s.tile.block_k for s in (plan.up, plan.down))

    extremes = [
        min(plans, key=area),
        max(plans, key=area),
        max(plans, key=lambda plan: (plan.up.tile.split_k, plan.down.tile.split_k)),
    ]
    for plan in dict.fromkeys(extremes):
        rig.check(inputs, plan)


@pytest.mark.gpu
@NEEDS_WGMMA
@pytest.mark.parametrize("tokens", [8, *BLOCK_MS[2:]])
@pytest.mark.parametrize(
    ("storage", "inter", "precision"),
    [("fp8_channel", 128, "a16"), ("int4_group", 256, "a16"), ("mxfp4", 128, "a8")],
)
def test_every_width_of_a_grouped_tile(storage, inter, precision, tokens):
    """Each width is code of its own. ptxas once broke one of them, in 16-bit down products of few steps."""
    model = random_model(storage, experts=13, hidden=512, inter=inter)
    counts = torch.tensor([1, 8, 9, 17, 33, 49, 64, 65, 81, 97, 128, 129, 160])
    inputs = random_inputs(model, int(counts.sum()), top_k=1)
    inputs.ids[:, 0] = torch.repeat_interleave(counts)
    rig = Rig(MAIN, model)
    calls = (CallSpec(bucket, precision=precision, path=GROUPED) for bucket in BUCKETS)
    plans = (plan for call in calls for plan in candidates(rig.spec, call, MAIN.target))
    rig.check(inputs, next(plan for plan in plans if plan.up.tile.block_m == tokens))


UNSUGGESTED = [
    ("fp8_block", "mma.direct/a16-96x1x128w4s3k2/a16-64x1x128w2s3k1"),
    ("mxfp4", "mma.small_batch/a16-48x2x128w1s5k1/a16-32x2x128w16s1k8"),
    ("bf16", "mma.small_batch_summed/a16-32x8x128w8s1k8/a16-32x1x256w8s2k4"),
    ("int4_group", "mma.streamed/a16-128x8x128w8s2k2/a16-16x8x128w1s1k1"),
    ("mxfp4", "wgmma.pipelined/a16-256x16x128w4s3k1/a8-256x16x128w4s3k1"),
    ("fp8_channel", "portable.grouped/a16-256x32x64w8s1k3/a8-32x32x128w2s2k2"),
    ("nvfp4", "portable.small_batch/a16-32x32x64w1s3k1/a16-256x16x64w4s1k2/atomic"),
]


@pytest.mark.parametrize(
    ("backend", "storage", "name"),
    [
        case(each, storage, name)
        for each in BACKENDS[:2]
        for storage, name in UNSUGGESTED
        if name.startswith("portable") == each.portable
        and each.target.has(SCHEDULES[name.partition("/")[0]].features)
        and (each.target.fp8 or "/a8-" not in name)
    ],
)
def test_legal_plans_that_no_rule_suggests(backend, storage, name):
    rig, inputs = ragged(backend, storage, SMALL_BATCH)
    plan = legal_plan(name, rig.spec, CallSpec(32, 2, precision="a8", atomic=True), backend.target)
    assert plan not in rig.plans(inputs, atomic=True)
    rig.check(inputs, plan)
