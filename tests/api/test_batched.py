"""`batched_moe`, on expert-major input."""

import pytest
import torch

import briskmoe
from support.layers import Inputs, in_fp8, random_activations, random_model
from support.oracles import oracle
from support.public import assert_same_bits, experts_of

CAPACITY, COUNTS = 75, [3, 0, 75, 17, 66]


def given(model, device, dtype=torch.bfloat16, groups=0):
    """The arguments, with NaN in the rows that do not count, and the rows that do as a routed batch."""
    counts = torch.tensor(COUNTS, dtype=torch.int32)
    exists = torch.arange(CAPACITY) < counts[:, None]
    x, x_scale = random_activations(exists.numel(), model.hidden, dtype=dtype), None
    if groups:
        x, x_scale = in_fp8(x, (len(x), groups))
    ids = exists.nonzero()[:, :1].int()
    kept = exists.flatten()
    routed = Inputs(x[kept], torch.ones(ids.shape), ids, None if x_scale is None else x_scale[kept])
    x.view(torch.uint8)[~kept] = 0xFF
    arguments = dict(x=x.unflatten(0, exists.shape).to(device), counts=counts.to(device))
    if groups:  # column-major, as DeepEP has them
        x_scale[~kept] = torch.nan
        arguments["x_scale"] = x_scale.unflatten(0, exists.shape).mT.contiguous().to(device).mT
    return arguments, exists, routed


def assert_close(got, model, routed, precision):
    want = oracle.moe(model, routed).values
    assert oracle.relative_error(got, want) <= oracle.WHOLE_ERROR[precision]
    assert ((got.double() - want).norm(dim=1) <= 2 * oracle.WHOLE_ERROR[precision] * want.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("storage", "precision", "dtype", "groups", "expected_rows"),
    [
        ("fp8_block", "a8", torch.bfloat16, 2, None),
        ("fp8_channel", "a8", torch.bfloat16, 0, 8),
        ("mxfp4", "a16", torch.float16, 0, 128),
        ("fp8_block32_e8m0", "a16", torch.bfloat16, 1, None),
    ],
)
def test_each_expert_gets_its_counted_rows(kernel_device, storage, precision, dtype, groups, expected_rows):
    model = random_model(storage, len(COUNTS), 256, 160, biases=True, weight_on_input=storage == "mxfp4")
    experts = experts_of(model, device=kernel_device, precision=precision)
    arguments, exists, routed = given(model, kernel_device, dtype, groups)
    got = briskmoe.batched_moe(experts=experts, **arguments, expected_rows=expected_rows).cpu()
    assert got.shape == arguments["x"].shape and got.dtype == dtype
    assert_close(got[exists], model, routed, precision)


def test_the_cpu_path_takes_out_and_any_counts():
    model = random_model("int4_group", len(COUNTS), 64, 32)
    experts, (arguments, exists, routed) = experts_of(model), given(model, "cpu")
    x, counts = arguments["x"], torch.tensor([3, -5, 2**40, 17, 66])
    assert briskmoe.batched_moe(x, experts, counts, out=x) is x
    assert_close(x[exists], model, routed, "a16")
    assert briskmoe.batched_moe(x[:, :0], experts, counts).shape == (len(COUNTS), 0, 64)


def test_it_is_one_op_under_a_compiler():
    model = random_model("fp8_channel", len(COUNTS), 64, 32)
    experts, (arguments, exists, _) = experts_of(model), given(model, "cpu", groups=2)

    def run(arguments):
        return briskmoe.batched_moe(experts=experts, **arguments)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(arguments)[exists], run(arguments)[exists])


@pytest.mark.gpu
def test_a_graph_follows_new_counts_after_a_warm_up():
    model = random_model("fp8_channel", len(COUNTS), 256, 160, biases=True)
    experts, (arguments, exists, routed) = experts_of(model, device="cuda"), given(model, "cuda")
    assert briskmoe.explain(experts, 8, capacity=CAPACITY).path in ("batched", "grouped")
    assert briskmoe.warm_up(experts, capacity=CAPACITY, max_tokens=8) > 0
    counts, graph = arguments["counts"].clone(), torch.cuda.CUDAGraph()
    arguments["counts"].zero_()
    with torch.cuda.graph(graph):
        got = briskmoe.batched_moe(experts=experts, **arguments, expected_rows=8)
    graph.replay()
    arguments["counts"].copy_(counts)
    graph.replay()
    assert_close(got.cpu()[exists], model, routed, "a8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(x=torch.zeros(4, 2, 64)), r"x: got shape \[4, 2, 64\]; expected \[5, capacity, 64\]"),
        (dict(counts=torch.zeros(4, dtype=torch.int32)), "counts: got shape"),
        (dict(counts=COUNTS), "counts: got list"),
        (dict(x_scale=torch.ones(1)), "only with FP8 x"),
        (dict(expected_rows=-1), "expected_rows: got -1"),
    ],
)
def test_bad_input(change, message):
    model = random_model("bf16", len(COUNTS), 64, 32)
    with pytest.raises((TypeError, ValueError), match=message):
        briskmoe.batched_moe(experts=experts_of(model), **given(model, "cpu")[0] | change)
