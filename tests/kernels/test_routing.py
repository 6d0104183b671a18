"""The router's kernel."""

import pytest
import torch

from briskmoe.kernels.routers import router_plan
from briskmoe.specs import BlockSpec, CallSpec, RoutingRule
from support.layers import seeded
from support.oracles import oracle
from support.rig import DEVICE, MAIN, NEEDS_MMA, ON_GPU, route_with_kernel

pytestmark = [pytest.mark.gpu] * ON_GPU

RULES = {  # name: (experts, whether there is a correction bias, rule)
    "qwen": (512, False, RoutingRule(10)),
    "one_expert": (1, False, RoutingRule(1)),
    "every_expert": (6, False, RoutingRule(6, renormalize=False, scale=0.5)),
    "sigmoid_257": (257, True, RoutingRule(9, "sigmoid", renormalize=False)),
    "deepseek": (256, True, RoutingRule(8, "sigmoid", 8, 4, scale=2.5, shared_experts=1, shared_weight=0.4)),
    "deepseek_v4": (384, True, RoutingRule(6, "sqrtsoftplus", scale=1.5)),
    "groups_of_20": (60, False, RoutingRule(6, "softmax", 3, 2, shared_experts=3)),
    "biased_groups_of_3": (15, True, RoutingRule(6, "softmax", 5, 2)),
    "largest": (4096, False, RoutingRule(64, "sigmoid")),
}


def make(name, tokens):
    experts, biased, rule = RULES[name]
    random = seeded(0)
    bias = 0.3 * torch.randn(experts, **random) - 1 if biased else None  # negative merits are legal
    return torch.randn(tokens, experts, **random), bias, rule


def check(logits, bias, rule):
    weights, ids = route_with_kernel(logits, bias, rule)
    want_weights, want_ids = oracle.route(logits, bias, rule)
    order, want_order = ids.argsort(1), want_ids.argsort(1)
    assert torch.equal(ids.gather(1, order), want_ids.gather(1, want_order))
    torch.testing.assert_close(
        weights.gather(1, order), want_weights.gather(1, want_order), rtol=1e-4, atol=1e-7
    )
    assert torch.equal(ids[:, rule.top_k :], want_ids[:, rule.top_k :])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sanitizer] * (name == "deepseek")) for name in RULES]
)
def test_rule(name):
    check(*make(name, 131 if ON_GPU else 2 if name == "largest" else 7))


@pytest.mark.parametrize("name", ["qwen", "groups_of_20"])
def test_ties_go_to_the_lower_id(name):
    logits, bias, rule = make(name, 5)
    logits[0] = 0
    check(logits.round().abs().bfloat16(), bias, rule)


@pytest.mark.gpu
@NEEDS_MMA
@pytest.mark.parametrize(
    ("experts", "biased", "rule"),
    [
        pytest.param(256, True, RoutingRule(8, "sigmoid", 8, 4, scale=2.5), marks=pytest.mark.sanitizer),
        (160, False, RoutingRule(6, "sigmoid", 5, 2, renormalize=False)),
        (128, True, RoutingRule(1, "sigmoid", 4, 1)),
        (65, False, RoutingRule(16, "sigmoid")),
        *(RULES[name] for name in ("sigmoid_257", "deepseek_v4")),
    ],
)
def test_a_thread_for_each_expert_chooses_as_one_warp_does(experts, biased, rule):
    from briskmoe.kernels.nvidia.mma.top_k import run_route as faster

    assert router_plan(BlockSpec(rule, experts, (None,)), CallSpec(64), MAIN.target).top_k == "mma.top_k"
    logits = torch.randn(64, experts, **seeded(0))
    logits[:32] = logits[:32].round()  # many ties
    logits[0], logits[1], logits[2], logits[3] = 0, torch.nan, -torch.inf, torch.inf
    logits[4, ::2], logits[40, -20:] = torch.nan, logits[40, -20:] + 9  # the best are in the last warp
    bias = torch.randint(3, (experts,), **seeded(1)) / 4 - 1 if biased else None
    for padding in (None, torch.arange(64) % 3 == 1, torch.tensor(50, dtype=torch.int32)):
        got = route_with_kernel(logits, bias, rule, faster, padding)
        want = route_with_kernel(logits, bias, rule, padding=padding)
        torch.testing.assert_close(got, want, rtol=1e-5, atol=0, equal_nan=True)


def test_sqrtsoftplus_is_accurate_far_from_zero():
    logits = torch.tensor([3e38, 1e4, 89, 17, 3.6, 0, -3.4, -3.6, -9, -17, -21, -104, -160, -torch.inf])[None]
    rule = RoutingRule(logits.shape[1], "sqrtsoftplus", renormalize=False)
    want = oracle.route(logits, None, rule)
    torch.testing.assert_close(route_with_kernel(logits, None, rule), want, rtol=1e-5, atol=0)


def test_large_logits_do_not_overflow():
    logits, bias, rule = make("qwen", 3)
    logits[0] += 1000
    logits[1] -= 1000
    logits[2, 20:] = float("-inf")
    check(logits, bias, rule)


@pytest.mark.parametrize("name", ["qwen", "every_expert", "deepseek", "deepseek_v4", "biased_groups_of_3"])
def test_rows_without_finite_logits_get_distinct_valid_ids(name):
    logits, bias, rule = make(name, 6)
    clean_weights, clean_ids = route_with_kernel(logits, bias, rule)
    logits[1], logits[2], logits[3] = float("nan"), float("-inf"), float("inf")
    logits[4, ::2] = float("nan")
    weights, ids = route_with_kernel(logits, bias, rule)
    for row in ids[:, : rule.top_k].tolist():
        assert len(set(row)) == rule.top_k and min(row) >= 0 and max(row) < logits.shape[1]
    assert torch.equal(ids[::5], clean_ids[::5]) and torch.equal(weights[::5], clean_weights[::5])


@pytest.mark.gpu
def test_logits_past_2_to_the_31():
    _, bias, rule = make("qwen", 1)
    logits = torch.randn(2**22 + 3, 512, dtype=torch.bfloat16, **seeded(0, DEVICE))
    _, ids = route_with_kernel(logits, bias, rule)
    assert torch.equal(ids[-5:].sort(1).values, oracle.route(logits[-5:], bias, rule)[1].sort(1).values)
