"""Model and batch options, on every path.

Options are combined, since each combination compiles anew. For each one, the oracle shows that a kernel
which ignored it would fail.
"""

import pytest
import torch

from briskmoe.activation import Activation
from briskmoe.specs import DIRECT, GROUPED
from support.layers import in_fp8, random_inputs, random_model
from support.oracles import oracle
from support.rig import BACKENDS, MAIN, Rig, case, cases

# name: (storage, options of the model, factor on x that brings the activation's features into play)
MODELS = {
    "gelu": ("bf16", dict(activation=Activation("gelu"), biases=True), 1),
    "gelu_tanh_ungated_weighted_input": (
        "fp8_channel",
        dict(activation=Activation("gelu_tanh"), gated=False, biases=True, weight_on_input=True),
        1,
    ),
    "relu2_ungated": ("int4_channel", dict(activation=Activation("relu2"), gated=False), 1),
    "swiglu": ("mxfp4", dict(activation=Activation("swiglu", limit=2.0, alpha=3.0), biases=True), 2),
    "clamped_silu": ("fp8_block", dict(activation=Activation("silu", limit=10.0), weight_on_input=True), 32),
    "swiglustep": ("bf16", dict(activation=Activation("swiglustep", limit=1.0)), 2),
    "situv2": ("int4_group", dict(activation=Activation("situv2", beta=4.0, linear_beta=25.0)), 16),
}
NEUTRAL = dict(limit=1e6, alpha=1.702, beta=1.0, linear_beta=1.0)


def small(storage, path, **options):
    model = random_model(storage, experts=4, hidden=128, inter=64, **options)
    return model, random_inputs(model, 4 if path == DIRECT else 12, top_k=2)


def without_each_option(model):
    for option in ("up_bias", "down_bias"):
        if getattr(model, option) is not None:
            yield option, model.replace(**{option: None})
    yield "weight_on_input", model.replace(weight_on_input=not model.weight_on_input)
    for option, value in vars(model.activation).items():
        if value != getattr(Activation(), option):
            changed = vars(model.activation) | {option: NEUTRAL.get(option)}
            plain = Activation(limit=model.activation.limit) if option == "name" else Activation(**changed)
            yield option, model.replace(activation=plain)


@pytest.mark.parametrize(("backend", "name", "path"), cases(MODELS))
def test_model_options(backend, name, path):
    storage, options, factor = MODELS[name]
    model, inputs = small(storage, path, **options)
    inputs = inputs._replace(x=inputs.x * factor)
    rig = Rig(backend, model)
    plan = rig.plan(inputs, path)
    rig.check(inputs, plan)

    rounding = backend.rounding(plan, rig.spec)
    for option, other in without_each_option(model):
        assert oracle.is_told_apart(oracle.moe(other, inputs, rounding), rig.expected(inputs, plan)), option

    if model.activation.name.startswith("gelu"):  # the two GELUs differ only in their negative tail
        tail = model.replace(up_bias=torch.full_like(model.up_bias, -3.4), down_bias=0 * model.down_bias)
        inputs = inputs._replace(x=inputs.x / 32)
        twin = Activation("gelu_tanh" if model.activation.name == "gelu" else "gelu")
        rig = Rig(backend, tail)
        rig.check(inputs, plan)
        wrong = oracle.moe(tail.replace(activation=twin), inputs, rounding)
        assert oracle.is_told_apart(wrong, rig.expected(inputs, plan))


@pytest.mark.parametrize(("backend", "storage", "path"), cases(["mxfp4"]))
def test_expert_map_and_row_count_with_int64_ids_and_fp16(backend, storage, path):
    model, inputs = small(storage, path, biases=True)
    tokens = len(inputs.x)
    ids = torch.tensor([[0, 6], [2, 3], [1 << 32, 5], [4, 1], [-1, 7], [6, 5]]).repeat(2, 1)[:tokens]
    expert_map = torch.tensor([3, 1, -1, 4, -7, 0, 2])  # 4 and -7 name no local expert either
    inputs = inputs._replace(x=inputs.x.half(), ids=ids, expert_map=expert_map)
    rig = Rig(backend, model)
    plan = rig.plan(inputs, path)
    for count in (tokens + 5, tokens - 1, 0):
        x = inputs.x.clone()
        x[count:] = float("nan")
        out = rig.check(inputs._replace(x=x, row_count=torch.tensor([count], dtype=torch.int32)), plan)
        assert not out[1].any() and not out[count:].any()
        assert out[0].any() == (count > 0)


PREQUANTIZED = {  # name: (storage, whether each token has scales of its own, scales in a row)
    "per_tensor": ("fp8_tensor", False, 1),
    "per_token": ("mxfp4", True, 1),
    "per_128": ("fp8_block", True, 2),
    "per_32": ("mxfp8", True, 8),
}


@pytest.mark.parametrize(
    ("backend", "name", "path"),
    [*cases(["per_token", "per_128"]), *cases(["per_tensor", "per_32"], [GROUPED], [MAIN])],
)
def test_input_that_is_already_fp8(backend, name, path):
    storage, per_token, groups = PREQUANTIZED[name]
    model = random_model(storage, experts=4, hidden=256, inter=64)
    inputs = random_inputs(model, 3 if path == DIRECT else 12, top_k=2)
    shape = (len(inputs.x) if per_token else 1, groups)
    x, x_scale = in_fp8(inputs.x, shape, backend.target.fp8 or torch.float8_e4m3fn)
    inputs = inputs._replace(x=x, x_scale=x_scale)
    rig = Rig(backend, model)
    rig.check(inputs, rig.plan(inputs, path))


@pytest.mark.parametrize("backend", [case(backend) for backend in BACKENDS])
def test_static_activation_scales(backend):
    scales = dict(input_scale=torch.tensor([2.9 / 448]), intermediate_scale=torch.tensor([0.7 / 448]))
    model, inputs = small("fp8_tensor", GROUPED, **scales)  # small enough that the larger values saturate
    rig = Rig(backend, model)
    plan = rig.plan(inputs, GROUPED)
    rig.check(inputs, plan)
    for option, stage in zip(scales, (plan.up, plan.down)):
        dynamic = oracle.moe(model.replace(**{option: None}), inputs, backend.rounding(plan, rig.spec))
        assert oracle.is_told_apart(dynamic, rig.expected(inputs, plan)) == (stage.precision == "a8")


@pytest.mark.parametrize("backend", [case(each) for each in BACKENDS if each.portable or each.target.is_amd])
def test_atomic_sums_are_opt_in_and_correct(backend):
    model, inputs = small("mxfp4", GROUPED, biases=True)
    inputs.ids[1] = -1
    rig = Rig(backend, model)
    assert not any(plan.atomic for plan in rig.plans(inputs))
    atomic = [plan for plan in rig.plans(inputs, GROUPED, atomic=True) if plan.atomic]
    assert atomic
    rig.check(inputs, atomic[0])
