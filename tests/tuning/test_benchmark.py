"""The check that candidates must pass, on real kernels: in the interpreter where there is no GPU."""

from dataclasses import replace

import pytest
import torch

from briskmoe import batched_moe, fused_moe, linear
from briskmoe.calls import dispatch, unpacking
from briskmoe.experts import Experts
from briskmoe.formats.registry import FORMATS
from briskmoe.plans.candidates import candidates
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.specs import ARCHITECTURES, BATCHED, target_of
from briskmoe.tools import synthetic
from briskmoe.tools.tuning import benchmark

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
TARGET = ARCHITECTURES["gfx942"] if DEVICE == "cpu" else target_of(torch.device(DEVICE))
LAYER = Shape("mxfp4", 128, 64, 2, 2, "a8", bias_dtype="float32")


def first_plan(shape, bucket, monkeypatch):
    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    monkeypatch.setattr(benchmark, "calls_per_round", lambda tokens: 1)
    subject = benchmark.Benchmark(shape, bucket, TARGET, DEVICE)
    return subject, candidates(subject.copies[0].spec, shape.call(bucket), TARGET)[0]


@pytest.mark.parametrize(
    "shape", [LAYER, replace(LAYER, expert_ranks=4), Shape("fp8_block", 256, 128, kind=DENSE)], ids=str
)
def test_a_right_plan_gets_a_time(shape, monkeypatch):
    subject, plan = first_plan(shape, 64, monkeypatch)
    assert subject.time(64, plan) > 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: out[-1].zero_(), "a row is off by 1"),
        (lambda out: out[0, :1].fill_(torch.nan), "a row is off by nan"),
        (lambda out: out.mul_(1.02), "the result is off by 0.02"),
        (lambda out: out.as_strided((out.numel() + 1,), (1,))[-1].zero_(), "wrote past its last row"),
    ],
    ids=["last row", "one NaN", "every row a little", "overrun"],
)
def test_a_wrong_result_is_caught(damage, message, monkeypatch):
    subject, plan = first_plan(replace(LAYER, precision="a16"), 64, monkeypatch)

    def schedule(layer, batch):
        damage(batch.out.copy_(subject.exact[: len(batch.out)]))

    monkeypatch.setattr(benchmark, "launcher_of", lambda *_: schedule)
    with pytest.raises(benchmark.WrongResult, match=message):
        subject.time(64, plan)


@pytest.mark.gpu
@pytest.mark.skipif(TARGET.arch != "sm_90", reason="only Hopper has batched kernels")
@pytest.mark.parametrize("bucket", [1, 64])
def test_a_right_batched_plan_gets_a_time(bucket):
    shape = Shape("fp8_block", 256, 128, 8, kind=BATCHED)
    subject = benchmark.BatchedBenchmark(shape, 64, TARGET, DEVICE)
    assert subject.time(bucket, candidates(subject.copies[0].spec, shape.call(bucket), TARGET)[0]) > 0


@pytest.mark.parametrize("lost_rows", [0, 1])
def test_a_batched_plan_must_get_each_counted_row_right_and_no_other(lost_rows, monkeypatch):
    shape, hopper, seen = Shape("fp8_block", 256, 128, 8, 1, "a16", BATCHED), ARCHITECTURES["sm_90"], []
    subject = benchmark.BatchedBenchmark(shape, 16, hopper, "cpu")
    plan = candidates(subject.copies[0].spec, shape.call(16), hopper)[0]

    def schedule(layer, batch):
        result = batched_moe(batch.x.view(8, -1, 256), Experts(layer, "a16"), batch.counts)
        for expert, count in enumerate(batch.counts.tolist()):
            count -= lost_rows * (expert == 0)
            batch.out.view_as(result)[expert, :count] = result[expert, :count]
        seen.append(batch.counts.float())

    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    monkeypatch.setattr(benchmark, "launcher_of", lambda *_: schedule)
    monkeypatch.setattr(dispatch, "CpuGemm", unpacking.exact_gemm)  # which reads Hopper's layout
    if lost_rows:
        with pytest.raises(benchmark.WrongResult, match="a row is off by nan"):
            subject.time(16, plan)
    else:
        assert subject.time(16, plan) > 0
        even, uneven = seen[-2:]
        assert 12 < even.mean() < 20 and 12 < uneven.mean() < 20 and uneven.std() > 2 * even.std()


@pytest.mark.parametrize("format", FORMATS)
def test_random_layers_give_results_of_about_unit_size(format):
    shape = Shape(format, 256, 128, 9, 3, zero_points=format == "int4_group")
    x, weights, ids = synthetic.random_batch(shape, 16, "cpu")
    assert 0.1 < fused_moe(x, synthetic.random_weights(shape, "cpu"), weights, ids).float().std() < 2
    assert ids.flatten().bincount().max() == 16  # the ninth expert is a shared one


def test_a_random_dense_weight_keeps_the_size_of_its_input():
    shape = Shape("fp8_channel", 256, 128, kind=DENSE, bias_dtype="bfloat16")
    x, _, _ = synthetic.random_batch(shape, 16, "cpu")
    assert 0.5 < linear(x, synthetic.random_weights(shape, "cpu")).float().std() < 2
