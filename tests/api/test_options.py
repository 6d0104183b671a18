"""Each model option, with inputs on which ignoring it would fail."""

import dataclasses

import pytest
import torch

import briskmoe
from briskmoe import Activation, Experts
from briskmoe.formats.registry import FORMATS
from support.layers import FNUZ, STORAGES, random_inputs, random_model, seeded
from support.oracles import oracle
from support.public import arguments_of, assert_same_bits, experts_of, run


def check_against(model, rival, inputs):
    """The result is right for `model`, and `rival` would not have passed."""
    __tracebackhide__ = True
    expected = oracle.moe(model, inputs)
    assert oracle.is_told_apart(oracle.moe(rival, inputs), expected)
    oracle.assert_rows_match(run(experts_of(model), inputs), expected)


RIVALS = [
    (Activation("silu"), Activation("gelu")),
    (Activation("gelu"), Activation("silu")),
    (Activation("relu2"), Activation("silu")),
    (Activation("silu", limit=10), Activation("silu")),
    (Activation("gelu", limit=1), Activation("gelu")),
    (Activation("swiglu"), Activation("swiglu", limit=1e9)),
    (Activation("swiglu", limit=3), Activation("swiglu")),
    (Activation("swiglu", alpha=0.5), Activation("swiglu")),
    (Activation("swiglustep"), Activation("silu")),
    (Activation("swiglustep", limit=1), Activation("silu", limit=1)),
    (Activation("situv2", beta=4), Activation("situv2")),
]


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(("activation", "rival"), RIVALS, ids=str)
def test_activation(activation, rival, gated):
    model = random_model("fp8_channel", 3, 64, 64, gated=gated, activation=activation)
    inputs = random_inputs(model, 8, 2)
    inputs.x[4:] *= 20  # far past the limits
    check_against(model, model.replace(activation=rival), inputs)


def test_linear_beta():
    model = random_model("bf16", 3, 64, 64, activation=Activation("situv2", linear_beta=25))
    check_against(model, model.replace(activation=Activation("situv2")), random_inputs(model, 8, 2))


@pytest.mark.parametrize(("name", "rival"), [("gelu", "gelu_tanh"), ("gelu_tanh", "gelu")])
def test_the_two_gelus_differ_in_the_tail(name, rival):
    model = random_model("bf16", 3, 64, 64, activation=Activation(name), up_bias=torch.full((3, 128), -3.5))
    inputs = random_inputs(model, 8, 2)
    check_against(model, model.replace(activation=Activation(rival)), inputs._replace(x=inputs.x / 32))


@pytest.mark.parametrize(
    "ignored", [dict(up_bias=None), dict(down_bias=None), dict(weight_on_input=False)], ids=str
)
def test_biases_and_the_place_of_the_routing_weight(ignored):
    model = random_model("mxfp4", 3, 64, 96, biases=True, weight_on_input=True)
    check_against(model, model.replace(**ignored), random_inputs(model, 8, 2))


def test_zero_points():
    model = random_model("int4_group128_zeros", 3, 128, 128)
    rival = model.replace(up=dataclasses.replace(model.up, zero_point=None))
    check_against(model, rival, random_inputs(model, 8, 2))


def alternate(tensor):
    woven = torch.empty_like(tensor)
    woven[:, 0::2], woven[:, 1::2] = tensor.chunk(2, 1)
    return woven


@pytest.mark.parametrize("storage", [name for name in STORAGES if "block" not in name])
def test_interleaved_rows_when_quantized(storage):
    model = random_model(storage, 3, 128, 128, biases=True)
    arguments = arguments_of(model)
    for name in ("w1", "w1_scale", "w1_zero_point", "w1_bias"):
        if arguments[name] is not None:
            arguments[name] = alternate(arguments[name])
    inputs = random_inputs(model, 4, 2)
    out = run(Experts.from_quantized(**arguments, interleaved=True), inputs)
    oracle.assert_rows_match(out, oracle.moe(model, inputs))


@pytest.mark.parametrize("format", FORMATS)
def test_interleaved_rows_from_float(format):
    w1, w2, bias = (torch.randn(2, *shape, **seeded(0)) for shape in ((192, 64), (64, 96), (192,)))
    want = Experts.from_float(w1, w2, format, w1_bias=bias).state_dict()
    got = Experts.from_float(
        alternate(w1), w2, format, w1_bias=alternate(bias), interleaved=True
    ).state_dict()
    for name in want:
        assert_same_bits(got[name], want[name])


@pytest.mark.parametrize(
    ("storage", "asked", "served"),
    [
        ("fp8_channel", "a16", "a16"),
        ("fp8_channel", None, "a8"),
        ("fp8_channel_fnuz", "a4", "a8"),
        ("mxfp4", None, "a16"),
        ("mxfp4", "a8", "a8"),
        ("mxfp4", "a4", "a4"),
        ("nvfp4", "a8", "a16"),
        ("bf16", "a8", "a16"),
    ],
)
def test_the_grouped_path_rounds_activations_on_a_cpu_too(storage, asked, served):
    model = random_model(storage, 4, 256, 128)
    inputs = random_inputs(model, 32, 2)
    rounding = oracle.Rounding(served, served, FNUZ if "fnuz" in storage else torch.float8_e4m3fn)
    expected, unrounded = oracle.moe(model, inputs, rounding), oracle.moe(model, inputs)
    assert served == "a16" or oracle.is_told_apart(unrounded, expected)
    experts = experts_of(model, precision=asked)
    out = run(experts, inputs, path="grouped")
    oracle.assert_rows_match(out, expected)
    assert oracle.relative_error(out, unrounded.values) <= oracle.WHOLE_ERROR[served]
    assert briskmoe.explain(experts, 32, 2, path="grouped").precisions == (served, served)
    assert_same_bits(run(experts_of(model), inputs, precision=asked, path="grouped"), out)
    oracle.assert_rows_match(run(experts, inputs), unrounded)


@pytest.mark.parametrize("tight", ["input_scale", "intermediate_scale"])
def test_static_scales_saturate(tight):
    roomy = dict(input_scale=torch.tensor([0.05]), intermediate_scale=torch.tensor([0.25]))
    model = random_model("fp8_tensor", 3, 128, 64, **roomy | {tight: torch.tensor([2.0**-9])})
    inputs, rounding = random_inputs(model, 8, 2), oracle.Rounding("a8", "a8")
    expected = oracle.moe(model, inputs, rounding)
    assert oracle.is_told_apart(oracle.moe(model.replace(**roomy), inputs, rounding), expected)
    oracle.assert_rows_match(run(experts_of(model, **{tight: 2.0**-9}), inputs, path="grouped"), expected)


def test_explain_names_the_plan_that_runs(kernel_device, monkeypatch):
    model = random_model("fp8_channel", 8, 256, 128)
    experts, plans = experts_of(model, device=kernel_device), []

    def launcher_of(layer, call, plan, target):
        plans.append(plan)
        return lambda layer, batch: None

    monkeypatch.setattr(briskmoe.calls.dispatch, "launcher_of", launcher_of)
    monkeypatch.setattr(briskmoe.calls.dispatch, "_replays", {})
    for tokens, options in [
        (1, {}),
        (8, dict(path="grouped")),
        (700, dict(precision="a16")),
        (700, dict(deterministic=False)),
    ]:
        run(experts, random_inputs(model, tokens, 2), **options)
        told = briskmoe.explain(experts, tokens, 2, **options)
        assert (told.plan, told.path) == (plans[-1].name, plans[-1].path)
        assert told.scratch_bytes > 0 and told.origin in str(told)
    assert plans[1].path == "grouped" and plans[2].up.precision == "a16"
    assert not any(plan.atomic for plan in plans[:3])
    with pytest.raises(ValueError, match="path: got 'direct'"):
        run(experts, random_inputs(model, 700, 2), path="direct")
