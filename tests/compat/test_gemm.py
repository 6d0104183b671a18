"""The four FP8 products, against float64."""

import pytest
import torch

from briskmoe.compat import aiter
from support.oracles import oracle
from support.oracles.aiter_calls import DEVICES, gemm_operands, same_bytes


def assert_matches(got, want, dtype=torch.bfloat16):
    assert got.dtype == dtype and got.is_contiguous()
    oracle.assert_rows_match(got, oracle.Expected(want, torch.zeros_like(want[:, 0])))


@pytest.mark.parametrize("device", DEVICES)
def test_per_channel(device):
    x, w, x_scale, w_scale, want = gemm_operands(5, 160, 256, device=device)
    bias = torch.linspace(-20, 20, 160, device=device).bfloat16()
    assert_matches(aiter.gemm_a8w8_CK(x, w, x_scale, w_scale, bias[None]), want + bias)
    assert_matches(aiter.gemm_a8w8_bpreshuffle(x, aiter.shuffle_weight(w), x_scale, w_scale), want)


@pytest.mark.parametrize("device", DEVICES)
def test_block_scaled(device):
    x, w, x_scale, w_scale, want = gemm_operands(5, 160, 256, blocks=True, device=device)
    shuffled, memory = aiter.shuffle_weight(w), x_scale.T.contiguous()
    got = aiter.gemm_a8w8_blockscale_bpreshuffle(x, shuffled, memory.T, w_scale)
    plain = aiter.gemm_a8w8_blockscale(x, w, x_scale, w_scale)
    if device == "cpu":  # on a GPU, one kernel scales the weights and the other their sums
        assert same_bytes(got, plain)
    for each in got, plain:
        # A GPU plan may round the input again, to one scale for each row.
        assert oracle.relative_error(each, want) <= oracle.WHOLE_ERROR["a16" if device == "cpu" else "a8"]
    scale, out = memory.view(x_scale.shape), torch.zeros_like(got)
    assert aiter.gemm_a8w8_blockscale_bpreshuffle(x, shuffled, scale, w_scale, out=out) is out
    assert same_bytes(out, got)


@pytest.mark.parametrize(("tokens", "rows", "depth"), [(0, 32, 64), (1, 48, 48), (3, 16, 96)])
def test_padded_and_odd_sizes(tokens, rows, depth):
    x, w, x_scale, w_scale, want = gemm_operands(tokens, rows, depth, fp8=torch.float8_e4m3fnuz)
    shuffled, bias = aiter.shuffle_weight(w, pad_k_to=128), torch.arange(rows).half()
    assert shuffled.shape == (rows, 128)
    assert_matches(aiter.gemm_a8w8_bpreshuffle(x, shuffled, x_scale, w_scale), want)
    assert_matches(aiter.gemm_a8w8(x, w, x_scale, w_scale, bias, torch.float16), want + bias, torch.float16)


def test_one_scale_may_serve_a_whole_operand():
    x, w, *_ = gemm_operands(3, 32, 64)
    assert_matches(
        aiter.gemm_a8w8(x, w, torch.tensor(2.0), torch.tensor([3.0])), x.double() @ w.double().T * 6
    )


def test_compiled_calls_follow_updates():
    x, w, x_scale, w_scale, want = gemm_operands(5, 160, 256, blocks=True)
    arguments = x, aiter.shuffle_weight(w), x_scale.T.contiguous().view(5, 2), w_scale
    compiled = torch.compile(aiter.gemm_a8w8_blockscale_bpreshuffle, fullgraph=True, backend="aot_eager")
    assert_matches(compiled(*arguments), want)
    w_scale.mul_(2)
    assert_matches(compiled(*arguments), want * 2)


def test_refusals():
    x, w, x_scale, w_scale, _ = gemm_operands(5, 160, 256)
    for error, name, call in (
        (NotImplementedError, "XQ", lambda: aiter.gemm_a8w8(x.view(torch.int8), w, x_scale, w_scale)),
        (NotImplementedError, "bias", lambda: aiter.gemm_a8w8_bpreshuffle(x, w, x_scale, w_scale, w_scale)),
        (
            NotImplementedError,
            "isBpreshuffled",
            lambda: aiter.gemm_a8w8_blockscale(x, w, x_scale, w_scale, isBpreshuffled=True),
        ),
        (TypeError, "WQ", lambda: aiter.gemm_a8w8(x, w.bfloat16(), x_scale, w_scale)),
        (ValueError, "WQ", lambda: aiter.gemm_a8w8(x[:, :128], w, x_scale, w_scale)),
        (ValueError, "x_scale", lambda: aiter.gemm_a8w8_blockscale(x, w, x_scale, w_scale)),
        (ValueError, "w_scale", lambda: aiter.gemm_a8w8(x, w, x_scale, w_scale[:32])),
        (ValueError, "dtype", lambda: aiter.gemm_a8w8(x, w, x_scale, w_scale, dtype=torch.float32)),
    ):
        with pytest.raises(error, match=f"^{name}: "):
            call()
