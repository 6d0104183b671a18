"""A forward pass works with gradients enabled, and a backward pass raises instead of leaving some out."""

import pytest
import torch
import transformers

import briskmoe
from briskmoe.compat import aiter
from briskmoe.integrations.transformers import convert_experts
from support.layers import random_activations, random_model, seeded
from support.public import assert_same_bits, experts_of

FP8 = torch.float8_e4m3fn
X, WEIGHTS, ONE = random_activations(4, 64), torch.full((4, 2), 0.5), torch.ones(4, 1)
IDS, COUNTS = torch.tensor([[0, 1]] * 4, dtype=torch.int32), torch.tensor([2, 2])
W1, W2 = (torch.randn(2, rows, 64, **seeded(rows)).bfloat16() / 8 for rows in (128, 64))
EXPERTS, ROUTER = experts_of(random_model("fp8_channel", 2, 64, 64)), briskmoe.Router(X[:2], 2)
DENSE = briskmoe.LinearWeight.from_float(W2[0])
X8, W8 = X.to(FP8), W2[0].to(FP8)


def softmax_in_place(logits):
    weights, ids = torch.empty(4, 2), torch.empty_like(IDS)
    aiter.topk_softmax(weights, ids, ids, logits, True)
    return weights


def over_its_input(x):
    return briskmoe.fused_moe(x := x * 2, EXPERTS, WEIGHTS, IDS, out=x)


# A call, and the value of the one argument that requires a gradient.
CALLS = {
    "fused_moe": (lambda x: briskmoe.fused_moe(x, EXPERTS, WEIGHTS, IDS), X),
    "weights": (lambda weights: briskmoe.fused_moe(X, EXPERTS, weights, IDS), WEIGHTS),
    "x_scale": (lambda scale: briskmoe.fused_moe(X8, EXPERTS, WEIGHTS, IDS, x_scale=scale), ONE),
    "out": (lambda x: briskmoe.fused_moe(x, EXPERTS, WEIGHTS, IDS, out=torch.empty_like(X)), X),
    "out_is_x": (over_its_input, X),
    "moe_block": (lambda x: briskmoe.moe_block(x, ROUTER, EXPERTS), X),
    "block_routing": (lambda x: briskmoe.moe_block(x, ROUTER, EXPERTS, return_routing=True)[1], X),
    "batched_moe": (lambda x: briskmoe.batched_moe(x.view(2, 2, 64), EXPERTS, COUNTS), X),
    "linear": (lambda x: briskmoe.linear(x, DENSE), X),
    "route": (lambda logits: briskmoe.route(logits, 2)[0], X),
    "aiter_x": (lambda x: aiter.fused_moe(x, W1, W2, WEIGHTS, IDS), X),
    "aiter_w1": (lambda w1: aiter.fused_moe(X, w1, W2, WEIGHTS, IDS), W1),
    "aiter_gemm": (lambda scale: aiter.gemm_a8w8(X8, W8, scale, ONE[:1]), ONE),
    "aiter_router": (softmax_in_place, X),
}


def assert_backward_raises(result):
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (result.float().sum() + torch.ones((), requires_grad=True)).backward()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_backward_raises(name, compiled):
    call, value = CALLS[name]
    want = call(value)
    assert not want.requires_grad
    if compiled:
        torch.compiler.reset()
        call = torch.compile(call, backend="aot_eager", fullgraph=True)
    got = call(value.clone().requires_grad_())
    assert_same_bits(got.detach(), want)
    assert_backward_raises(got)


@pytest.mark.parametrize("example_requires_grad", [False, True])
def test_backward_through_an_exported_program_raises(example_requires_grad):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return x + briskmoe.linear(x, DENSE)

    program = torch.export.export(Layer(), (X.clone().requires_grad_(example_requires_grad),))
    result = program.module()(X.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="backward"):
        result.sum().backward()


def test_later_layers_can_be_trained():
    head = torch.ones(64, requires_grad=True)
    y = briskmoe.fused_moe(X, EXPERTS, WEIGHTS, IDS)
    (y * head).sum().backward()
    assert torch.allclose(head.grad, y.float().sum(0))


def test_what_out_held_gets_no_gradient():
    earlier = X.clone().requires_grad_()
    briskmoe.fused_moe(X, EXPERTS, WEIGHTS, IDS, out=earlier * 2).sum().backward()
    assert not earlier.grad.any()


def test_autograd_sees_a_kernel_overwrite_what_it_saved(kernel_device):
    experts = experts_of(random_model("fp8_channel", 2, 64, 64), device=kernel_device)
    x, weights, ids, out = (each.to(kernel_device) for each in (X, WEIGHTS, IDS, X.clone()))
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    briskmoe.fused_moe(x, experts, weights, ids, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("trained", "prepare"),
    [
        ("embed_tokens", lambda model: convert_experts(model, "mxfp4")),
        ("mlp.experts", lambda model: model.set_experts_implementation("briskmoe")),
        ("mlp.gate", lambda model: convert_experts(model, "mxfp4", fuse_blocks=True)),
    ],
)
def test_backward_through_a_transformers_model_raises(trained, prepare):
    sizes = dict(hidden_size=64, moe_intermediate_size=64, num_experts=2, num_experts_per_tok=2)
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=8, **sizes)
    prepare(model := transformers.AutoModelForCausalLM.from_config(config))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_backward_raises(model(torch.tensor([[1, 2]])).logits)
