"""torch.compile, torch.export and CUDA graphs."""

import pytest
import torch

import briskmoe
from support.layers import in_fp8, random_activations, random_inputs, random_model, seeded
from support.oracles import oracle
from support.public import assert_same_bits, experts_of, run

EXPERTS, HIDDEN, INTER, TOP_K = 8, 256, 128, 2


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def make_model(seed=0):
    return random_model("fp8_channel", EXPERTS, HIDDEN, INTER, seed=seed)


class Block(torch.nn.Module):
    """All three calls."""

    def __init__(self, seed=0):
        super().__init__()
        self.dense = briskmoe.LinearWeight.from_float(torch.randn(HIDDEN, HIDDEN, **seeded(seed)) / 16)
        self.experts = experts_of(make_model(seed))

    def forward(self, x):
        x = briskmoe.linear(x, self.dense)
        weights, ids = briskmoe.route(x[:, :EXPERTS], TOP_K, scale=2.5)
        return briskmoe.fused_moe(x, self.experts, weights, ids)


def test_one_graph_serves_every_batch_size_and_layer():
    compiled = torch.compile(lambda block, x: block(x), backend="aot_eager", fullgraph=True, dynamic=True)
    for seed, tokens, stance in [
        (0, 3, "default"),
        (0, 70, "fail_on_recompile"),
        (5, 9, "fail_on_recompile"),
    ]:
        block, x = Block(seed), random_activations(tokens, HIDDEN).requires_grad_()
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(block, x), block(x))


def test_a_compiled_block_follows_loaded_weights():
    block, other, x = Block(0), Block(5), random_activations(4, HIDDEN)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    compiled(x)
    block.load_state_dict(other.state_dict())
    assert_same_bits(compiled(x), other(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_option_traces(dynamic):
    activation = briskmoe.Activation("swiglu", 3)
    model = random_model("mxfp4", 3, 64, 64, biases=True, activation=activation, weight_on_input=True)
    experts, inputs = experts_of(model), random_inputs(model, 6, 2)
    x, scale = in_fp8(inputs.x, (6, 2))
    inputs = inputs._replace(
        x=x, x_scale=scale, expert_map=torch.tensor([2, -1, 0]), row_count=torch.tensor([5])
    )

    def call(out, x, weights, ids, x_scale, expert_map, row_count):
        options = dict(x_scale=x_scale, row_count=row_count, path="grouped", deterministic=False)
        briskmoe.fused_moe(x, experts, weights, ids, "a8", expert_map, out, **options)

    got, want = torch.empty(2, 6, 64, dtype=torch.float16)
    call(want, *inputs)
    torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic)(got, *inputs)
    assert_same_bits(got, want)


def test_grouped_routing_traces():
    def call(logits, bias):
        return briskmoe.route(
            logits, 4, scoring="sigmoid", bias=bias, groups=4, top_groups=2, shared_experts=1
        )

    logits, bias = torch.randn(5, 32, **seeded(0)), torch.nn.Parameter(torch.randn(32, **seeded(1)))
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    assert all(map(torch.equal, compiled(logits, bias), call(logits, bias)))


def test_export():
    block, x = Block(), random_activations(9, HIDDEN)
    program = torch.export.export(block, (x[:4],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert "briskmoe.fused_moe" in str(program.graph)
    assert_same_bits(program.module()(x), block(x))


def test_ops_describe_their_results_truly():
    block = Block()
    x, weights, ids, *_ = random_inputs(make_model(), 4, TOP_K)
    x, options = x.T.contiguous().T, (torch.bfloat16, "a8", None)
    moe = (
        x,
        weights,
        ids,
        None,
        None,
        None,
        block.experts._operands,
        block.experts._description,
        *options,
        False,
    )
    for op, arguments in [
        (torch.ops.briskmoe.fused_moe, moe),
        (torch.ops.briskmoe.linear, (x, None, block.dense._operands, block.dense._description, *options)),
        (torch.ops.briskmoe.route, (x, None, 2, "softmax", 1, 1, True, 1.0, 1, 1.0)),
    ]:
        assert torch.library.opcheck(op, arguments, test_utils="test_faketensor") == {
            "test_faketensor": "SUCCESS"
        }


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_gives_the_eager_bits(mode):
    block = Block().cuda()
    compiled = torch.compile(block, fullgraph=True, mode=mode)
    for seed in range(3):  # warm-up, capture, replay
        x = random_activations(8, HIDDEN, seed=seed).cuda()
        assert_same_bits(compiled(x), block(x))


@pytest.mark.gpu
def test_no_call_waits_for_the_device():
    block, x = Block().cuda(), random_activations(8, HIDDEN).cuda()
    want = block(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = block(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(got, want)


@pytest.mark.gpu
def test_a_captured_graph_follows_new_inputs_and_loaded_weights():
    old, new = make_model(0), make_model(5)
    experts, inputs = experts_of(old, device="cuda"), random_inputs(old, 8, TOP_K).to("cuda")
    run(experts, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run(experts, inputs)
    for tensor, values in zip(inputs[:3], random_inputs(new, 8, TOP_K, seed=9)):
        tensor.copy_(values)
    experts.load_state_dict(experts_of(new).state_dict())
    graph.replay()
    assert_same_bits(out, run(experts, inputs))
    assert oracle.relative_error(out, oracle.moe(new, inputs).values) <= oracle.WHOLE_ERROR["a8"]
