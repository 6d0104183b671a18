import dataclasses

import pytest
import torch

import briskmoe
from briskmoe.specs import RoutingRule
from support.layers import seeded
from support.oracles import oracle

RULES = {
    "softmax": (257, RoutingRule(9), False),
    "raw_scaled": (33, RoutingRule(6, renormalize=False, scale=2.5), False),
    "sigmoid": (1024, RoutingRule(8, "sigmoid"), False),
    "biased": (64, RoutingRule(4, "sigmoid"), True),
    "groups": (96, RoutingRule(6, groups=8, top_groups=2), False),
    "all_groups": (96, RoutingRule(6, groups=8, top_groups=8), False),
    "deepseek": (256, RoutingRule(8, "sigmoid", 8, 4, scale=2.5, shared_experts=2, shared_weight=0.5), True),
    "deepseek_v4": (384, RoutingRule(6, "sqrtsoftplus", scale=1.5), True),
    "every_expert": (5, RoutingRule(5), False),
}


def route(logits, name):
    experts, rule, biased = RULES[name]
    bias = torch.randn(experts, **seeded(1)) / 4 - 2 if biased else None
    return briskmoe.route(logits, bias=bias, **dataclasses.asdict(rule)), bias, rule


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("kind", ["normal", "tied", "bfloat16"])
def test_rule(name, kind):
    logits = torch.randn(16, RULES[name][0], **seeded(0))
    logits = {"normal": logits, "tied": logits.round(), "bfloat16": logits.bfloat16().T.contiguous().T}[kind]
    got, bias, rule = route(logits, name)
    torch.testing.assert_close(got, oracle.route(logits, bias, rule))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("poison", [float("nan"), torch.inf, -torch.inf])
def test_rows_without_finite_logits_get_distinct_valid_ids(name, poison):
    logits = torch.randn(3, RULES[name][0], **seeded(0))
    (clean, _), _, rule = route(logits, name)
    logits[0], logits[1, ::2] = poison, poison
    (weights, ids), _, _ = route(logits, name)
    for row in ids[:, : rule.top_k].tolist():
        assert len(set(row) & set(range(logits.shape[1]))) == rule.top_k
    assert torch.equal(weights[2], clean[2])


def test_scores_that_underflow_give_zero_weights():
    weights, _ = briskmoe.route(torch.full((1, 8), -200.0), 2, scoring="sigmoid")
    assert weights.tolist() == [[0, 0]]


def test_sqrtsoftplus_is_accurate_far_from_zero():
    logits = torch.tensor([[3e38, 1e4, 89, 17, 0, -9, -17, -21, -104, -160, -torch.inf]])
    rule = RoutingRule(logits.shape[1], "sqrtsoftplus", renormalize=False)
    got = briskmoe.route(logits, **dataclasses.asdict(rule))
    torch.testing.assert_close(got, oracle.route(logits, None, rule), rtol=1e-6, atol=0)


def test_no_tokens():
    (weights, ids), _, _ = route(torch.empty(0, 256), "deepseek")
    assert (weights.shape, ids.shape, ids.dtype) == ((0, 10), (0, 10), torch.int32)
