"""`Router` and `moe_block`."""

import pytest
import torch

import briskmoe
from briskmoe.calls import dispatch
from briskmoe.kernels import packing
from support.layers import Inputs, random_activations, random_model, seeded
from support.oracles import oracle
from support.public import assert_same_bits, experts_of
from support.tuning_helpers import H100, layouts_of

HIDDEN, EXPERTS = 544, 12
BIAS = torch.randn(EXPERTS, **seeded(1)) / 8
RULES = {
    "qwen": dict(top_k=3),
    "deepseek": dict(top_k=2, scoring="sigmoid", bias=BIAS, groups=3, top_groups=2, scale=2.5),
    "gpt-oss": dict(top_k=2),
}


class Block:
    """Qwen has a gated shared expert, DeepSeek a plain one and a float32 router, GPT-OSS a router bias."""

    def __init__(self, name, device, dtype=torch.bfloat16, inter=32, shared_inter=96, ranks=1):
        matrix = torch.randn(EXPERTS + 1, HIDDEN, **seeded(0)) / HIDDEN**0.5
        self.matrix = matrix if name == "deepseek" else matrix.to(dtype)
        self.rule, self.device, self.dtype = RULES[name], device, dtype
        self.extras = {"qwen": dict(shared_gate=self.matrix[-1:]), "gpt-oss": dict(logit_bias=8 * BIAS)}.get(
            name, {}
        )
        self.model = random_model("fp8_channel", EXPERTS // ranks, HIDDEN, inter)
        self.shared_model = (
            None if name == "gpt-oss" else random_model("mxfp4", 1, HIDDEN, shared_inter, seed=5)
        )
        router = briskmoe.Router(self.matrix[:-1], **self.rule, **self.extras).to(device)
        shared = self.shared_model and experts_of(self.shared_model, device=device)
        self.modules = router, experts_of(self.model, device=device, precision="a16"), shared

    def __call__(self, x, **options):
        return briskmoe.moe_block(x.to(self.device), *self.modules, **options)

    def check(self, tokens, expert_map=None):
        x = random_activations(tokens, HIDDEN, dtype=self.dtype)
        mapping = None if expert_map is None else expert_map.to(self.device)
        y, weights, ids = (each.cpu() for each in self(x, expert_map=mapping, return_routing=True))
        logits = x.double() @ self.matrix.double().T
        want = briskmoe.route((logits[:, :-1] + self.extras.get("logit_bias", 0)).float(), **self.rule)
        assert torch.equal(ids, want[1])
        torch.testing.assert_close(weights, want[0], rtol=1e-4, atol=1e-6)
        exact = oracle.moe(self.model, Inputs(x, *want, expert_map=expert_map)).values
        if self.shared_model:
            gate = logits[:, -1:].sigmoid().float() if self.extras else torch.ones(tokens, 1)
            exact += oracle.moe(self.shared_model, Inputs(x, gate, torch.zeros(tokens, 1).int())).values
        assert y.dtype == self.dtype
        assert ((y - exact).norm(dim=1) <= oracle.WHOLE_ERROR["a16"] * exact.norm(dim=1)).all()


@pytest.mark.parametrize("name", RULES)
def test_on_the_cpu(name):
    block = Block(name, "cpu")
    block.check(9)
    assert block(torch.zeros(0, HIDDEN)).shape == (0, HIDDEN)


@pytest.mark.parametrize(("name", "tokens"), [("qwen", 3), ("deepseek", 2), ("gpt-oss", 130)])
def test_in_kernels(kernel_device, name, tokens):
    Block(name, kernel_device, torch.float16 if name == "deepseek" else torch.bfloat16).check(tokens)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        pytest.param("qwen", 1, marks=pytest.mark.sanitizer),
        ("deepseek", 1),
        ("qwen", 2),
        ("qwen", 7),
        ("deepseek", 11),
        ("qwen", 30),
        ("qwen", 33),
    ],
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_short_batches_with_the_shared_expert_in_the_routed_kernels(name, tokens, is_mapped):
    Block(name, "cuda", inter=320, shared_inter=608).check(
        tokens, torch.arange(EXPERTS) * 2 - 5 if is_mapped else None
    )


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_a_rank_that_gets_every_slot_beside_a_shared_expert():
    Block("qwen", "cuda", inter=640, shared_inter=608, ranks=4).check(15, torch.arange(EXPERTS) % 3)


def check_padding(block):
    device, is_padding = block.device, torch.arange(4) >= 2
    x = random_activations(4, HIDDEN)
    whole = block(x, return_routing=True)
    x[is_padding] = torch.nan
    for padding in (is_padding, torch.tensor(2, dtype=torch.int32)) * 2:  # the second call is a replay
        y, weights, ids = padded = block(x, padding=padding.to(device), return_routing=True)
        assert (ids[2:] == -1).all() and not weights[2:].any() and (block.shared_model or not y[2:].any())
        torch.testing.assert_close([each[:2] for each in padded], [each[:2] for each in whole])


@pytest.mark.parametrize("name", RULES)
def test_padding_on_the_cpu(name):
    check_padding(Block(name, "cpu"))


@pytest.mark.parametrize("name", ["qwen", "gpt-oss"])
def test_padding_in_kernels(kernel_device, name):
    check_padding(Block(name, kernel_device))


def test_padding_under_a_compiler():
    block, x, padding = Block("gpt-oss", "cpu"), random_activations(3, HIDDEN), torch.arange(3) == 1

    def both(x, padding):
        return briskmoe.moe_block(x, *block.modules, padding=padding), briskmoe.route(x, 2, padding=padding)[
            1
        ]

    y, ids = torch.compile(both, fullgraph=True, backend="aot_eager")(x, padding)
    assert torch.equal(~y.any(1), padding) and torch.equal((ids == -1).all(1), padding)


@pytest.mark.parametrize("padding", [torch.zeros(4).bool(), torch.zeros(3).int(), torch.tensor(1), 2])
def test_bad_padding(padding):
    x = random_activations(3, HIDDEN)
    for call in (Block("gpt-oss", "cpu"), lambda x, padding: briskmoe.route(x, 2, padding=padding)):
        with pytest.raises((TypeError, ValueError), match=r"^padding: got"):
            call(x, padding=padding)


def test_an_expert_map_leaves_the_returned_ids_global():
    Block("qwen", "cpu").check(9, torch.arange(EXPERTS).flip(0) - 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batch_invariance(device):
    block, x = Block("qwen", device), random_activations(140, HIDDEN)
    assert_same_bits(block(x[5:6], batch_invariant=True), block(x, batch_invariant=True)[5:6])


@pytest.mark.parametrize("name", ["qwen", "gpt-oss"])
def test_it_is_one_op_under_a_compiler_and_may_write_over_x(name):
    block, x = Block(name, "cpu"), random_activations(5, HIDDEN)
    want = block(x)
    assert_same_bits(torch.compile(block, backend="aot_eager", fullgraph=True)(x), want)
    assert block(x, out=x) is x
    assert_same_bits(x, want)


@pytest.mark.gpu
@pytest.mark.parametrize("inter", [32, 64], ids=["apart", "fused"])
def test_a_graph_holds_the_shared_expert_after_a_warm_up(inter, monkeypatch):
    block = Block("qwen", "cuda", inter=inter, shared_inter=128)
    x, (router, experts, shared) = random_activations(3, HIDDEN, device="cuda"), block.modules
    assert briskmoe.warm_up(router, max_tokens=3) > 0
    assert briskmoe.warm_up(experts, 3, max_tokens=3, shared=shared) > 0
    monkeypatch.delattr("briskmoe.kernels.runtime.compiler.bind")  # nothing is left to load
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block(block(x))
    for seed in range(1, 20):
        x.copy_(random_activations(3, HIDDEN, seed=seed))
        graph.replay()
        assert_same_bits(y, block(block(x)))


@pytest.mark.parametrize(
    ("tokens", "kernels", "shared"),
    [(1, "mma.router_gemm", "fused"), (4096, "portable.router_gemm", "mma.")],
)
def test_explain_names_the_routers_kernels_and_the_shared_experts_plan(tokens, kernels, shared, monkeypatch):
    monkeypatch.setattr(packing, "layout_for", layouts_of("sm_90"))
    monkeypatch.setattr(dispatch, "target_for", lambda device: H100)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    router, experts, shared_expert = Block("qwen", "cpu", shared_inter=64).modules
    told = briskmoe.explain(experts, tokens, router=router, shared=shared_expert)
    assert told.router.startswith(kernels) and shared in told.shared
    assert told.scratch_bytes > briskmoe.explain(experts, tokens, 3).scratch_bytes
    with pytest.raises(ValueError, match="top_k: got 3 with a router"):
        briskmoe.explain(experts, tokens, 3, router=router)


def test_parts_that_do_not_fit_are_refused():
    block, x = Block("qwen", "cpu"), torch.zeros(1, HIDDEN)
    router, experts, shared = block.modules
    for modules, message in [
        ((router, shared, shared), r"router.weight: got shape \[12, 544\]; expected \[1, 544\]"),
        ((router, experts, experts), "shared: got 12 of hidden size"),
        ((router, experts, None), "since the router has a shared_gate"),
        ((router.weight, experts, shared), "router: got Tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            briskmoe.moe_block(x, *modules)
    with pytest.raises(ValueError, match="shared: got it for a call"):
        briskmoe.warm_up(router, shared=shared)
    with pytest.raises(ValueError, match="top_k: got 13"):
        briskmoe.Router(router.weight, 13)


def test_a_parents_cast_does_not_change_the_choice():
    bias = 8 + torch.arange(EXPERTS) / 1024  # all 8 in bf16
    router = briskmoe.Router(torch.zeros(EXPERTS, HIDDEN), 1, scoring="sigmoid", bias=bias)
    torch.nn.Sequential(router).to(torch.bfloat16)
    experts = experts_of(random_model("fp8_channel", EXPERTS, HIDDEN, 32))
    _, _, ids = briskmoe.moe_block(torch.ones(1, HIDDEN).bfloat16(), router, experts, return_routing=True)
    assert ids.tolist() == [[EXPERTS - 1]]
    moved = router.to("meta", torch.float16)
    assert moved.bias.is_meta and moved.bias.dtype == moved.weight.dtype == torch.float32
