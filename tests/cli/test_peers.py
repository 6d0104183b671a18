"""Other libraries in `briskmoe bench`. `tests/integrations/vllm` checks the calls into vLLM."""

from dataclasses import replace

import pytest
import torch

from briskmoe.activation import Activation
from briskmoe.formats.elements import decode_scale
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.tools.bench import report
from briskmoe.tools.bench.job import Job
from briskmoe.tools.bench.measure import measure
from briskmoe.tools.bench.peers import PEERS, aiter, pytorch
from briskmoe.tools.synthetic import random_weights
from briskmoe.tools.timing import Ceilings


def job_of(format="fp8_channel", precision="a8", **fields):
    shape = replace(Shape(format, 256, 256, precision=precision), **dict(experts=2, top_k=2) | fields)
    return Job(shape, random_weights(shape, "cpu"))


def row_of(job, peer):
    (row,) = measure(job, [40], Ceilings(1, 1, 1), [peer])
    return row


@pytest.mark.parametrize(
    ("layer", "names"),
    [
        (dict(), "triton-a8 cutlass marlin humming-a16 humming-a8 aiter"),
        (dict(precision="a16"), "marlin humming-a16"),
        (dict(expert_ranks=4), "triton-a8 marlin"),
        (dict(format="unquantized"), "triton-a16 triton_kernels"),
        (dict(format="int4_group", group=128, zero_points=True), "marlin"),
        (dict(format="int4_group", group=128), ""),
        (dict(format="fp8_block", group=64), ""),
        (dict(format="mxfp4", activation=Activation("swiglu")), ""),
        (dict(bias_dtype="bfloat16"), ""),
        (dict(dtype="float16"), ""),
    ],
)
def test_a_peer_gets_only_the_layers_that_it_computes(layer, names):
    job = job_of(**layer)
    assert [name for name, peer in PEERS.items() if peer.serves(job)] == ["pytorch", *names.split()]


@pytest.mark.parametrize(
    "layer",
    [
        dict(format="mxfp4", activation=Activation("swiglu"), bias_dtype="float32", weight_on_input=True),
        dict(gated=False, expert_ranks=2, dtype="float16"),
        dict(kind=DENSE, experts=1, top_k=1, bias_dtype="bfloat16"),
    ],
)
def test_the_pytorch_loop_computes_any_layer(layer):
    row = row_of(job_of(**layer), "pytorch")
    assert row.peers["pytorch"].error < 0.01
    assert row.speed_up == row.peers["pytorch"].microseconds / row.microseconds


@pytest.mark.parametrize(
    ("run", "reason"), [(lambda x, *_: x, "its result is off by"), (lambda *_: 1 / 0, "ZeroDivisionError")]
)
def test_a_peer_that_is_wrong_or_raises_gives_no_speed_up(run, reason, monkeypatch):
    monkeypatch.setattr(pytorch, "plain", lambda job: lambda tokens: [job.run, run])
    row = row_of(job := job_of(), "pytorch")
    series = report.Series("layer", job.shape, ["pytorch"], [row])
    assert row.is_right and row.speed_up is None and "failed" in report.describe(series, row)
    assert f"pytorch failed: {reason}" in report.verdict([series])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "format"),
    [(name, each) for name, peer in PEERS.items() if "flashinfer" in peer.packages for each in peer.formats],
)
def test_flashinfer_computes_the_layer(name, format):
    shape = Shape(format, 512, 256, 4, 2, "a8")
    job = Job(shape, random_weights(shape, "cuda"))
    if not (PEERS[name].is_installed and PEERS[name].serves(job)):
        pytest.skip("needs FlashInfer and a Hopper card")
    (row,) = measure(job, [8], Ceilings(1, 1, 1), [name])
    assert row.peers[name].failure is None


@pytest.mark.parametrize("format", PEERS["aiter"].formats)
def test_aiter_is_given_weights_in_its_own_layouts(format):
    """Our drop-in stands in for AITER; its tests check it against AITER's own vectors."""
    batch = (job := job_of(format)).batch(600, 0)
    (run,) = aiter.fused_moe(job, "briskmoe.compat.aiter")(600)
    assert job.judge(batch)([run(*batch)]) < 0.06


@pytest.mark.parametrize("scale", [torch.tensor([0.3]), torch.tensor([120], dtype=torch.uint8)])
def test_weights_keep_their_values_in_mi300s_encoding(scale):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    fnuz, doubled = aiter.as_fnuz(codes, scale)
    want, got = codes.float() * decode_scale(scale), fnuz.float() * decode_scale(doubled)
    assert torch.equal(got[~want.isnan()], want[~want.isnan()])
