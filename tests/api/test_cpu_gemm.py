"""The CPU path decodes weights by moving their bits. It must get the values that `dequantize` gives."""

import pytest
import torch

import briskmoe
from briskmoe.calls import cpu_gemm
from support.layers import FN, FNUZ, STORAGES, random_inputs, random_model, seeded
from support.oracles import oracle
from support.public import experts_of, run


@pytest.mark.parametrize("storage", STORAGES)
def test_every_weight_is_decoded_in_chunks_that_divide_no_block(storage, monkeypatch):
    monkeypatch.setattr(cpu_gemm, "_VALUES_AT_ONCE", 50 * 256)
    experts = experts_of(random_model(storage, 2, 160, 224))
    for spec, packed, want in zip(experts._layer.spec.stacks, experts._layer.stacks, experts.dequantize()):
        gemm = cpu_gemm.CpuGemm(spec, packed, torch.float32)
        got = gemm(torch.eye(spec.columns), torch.ones(spec.columns, dtype=torch.int64))
        torch.testing.assert_close(got.T, want[1], rtol=2e-7, atol=0)


@pytest.mark.parametrize("storage", ["fp8_block", "mxfp4"])
@pytest.mark.parametrize("threads", [1, 3, 4, 64])
@pytest.mark.parametrize("rows", [1, 5])
def test_weights_are_multiplied_in_parts_whatever_the_number_of_threads(storage, threads, rows, monkeypatch):
    monkeypatch.setattr(cpu_gemm, "_VALUES_AT_ONCE", 60 * 256)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    experts = experts_of(random_model(storage, 2, 160, 224))
    for spec, packed, want in zip(experts._layer.spec.stacks, experts._layer.stacks, experts.dequantize()):
        x = torch.randn(rows, spec.columns, **seeded(0))
        got = cpu_gemm.CpuGemm(spec, packed, torch.float32)(x, torch.ones(rows, dtype=torch.int64))
        torch.testing.assert_close(got, x @ want[1].T)


@pytest.mark.parametrize("dtype", [FN, FNUZ])
@pytest.mark.parametrize("kept_nan", [None, 0, -1])
def test_every_fp8_code(dtype, kept_nan):
    codes = torch.arange(256, dtype=torch.uint8)
    nans = codes[codes.view(dtype).float().isnan()].tolist()
    codes[[code for code in nans if kept_nan is None or code != nans[kept_nan]]] = 0
    matrix = codes[:, None].repeat(1, 32).view(dtype)
    got = briskmoe.linear(torch.eye(1, 32), briskmoe.LinearWeight.from_quantized(matrix, torch.ones(256)))
    torch.testing.assert_close(got[0], codes.view(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("has_fast_bf16", [False, True])
@pytest.mark.parametrize("tokens", [1, 9])
def test_bf16_gemms_stay_within_the_bound(has_fast_bf16, tokens, monkeypatch):
    monkeypatch.setattr(cpu_gemm, "_HAS_FAST_BF16", has_fast_bf16)
    model = random_model("bf16", 4, 256, 128, biases=True)
    inputs = random_inputs(model, tokens, 2)
    oracle.assert_rows_match(run(experts_of(model), inputs), oracle.moe(model, inputs))
