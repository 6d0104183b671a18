"""`is_shuffled` is honoured or refused, never ignored. These tests need no outside data."""

import pytest
import torch

from briskmoe.compat import aiter
from briskmoe.compat.aiter import QuantType
from support.layers import random_activations, seeded

FP8 = torch.float8_e4m3fn
X, ROUTING = random_activations(4, 256), (torch.full((4, 2), 0.5), torch.tensor([[0, 1]] * 4))


def mx(quantize, **options):
    def codes_and_scale(w):
        codes, scale = quantize(w, **options)
        return codes, aiter.e8m0_shuffle(scale)

    return QuantType.per_1x32, codes_and_scale


SCHEMES = {
    "bf16": (QuantType.No, lambda w: (w, None)),
    "fp8_tensor": (QuantType.per_Tensor, lambda w: (w.to(FP8), torch.ones(2, 1))),
    "fp8_channel": (QuantType.per_Token, lambda w: aiter.pertoken_quant(w, quant_dtype=FP8)),
    "fp8_block": (QuantType.per_128x128, lambda w: (w.to(FP8), torch.ones(2, 2, w.shape[2] // 128))),
    "mxfp8": mx(aiter.per_1x32_f8_scale_f8_quant, scale_type=torch.float8_e8m0fnu),
    "mxfp4": mx(aiter.per_1x32_f4_quant),
}


def layer_of(scheme):
    """A call that takes w1 and w2, and those two, plain."""
    quant_type, quantize = SCHEMES[scheme]
    floats = (torch.randn(2, 256, columns, **seeded(columns)).bfloat16() / 16 for columns in (256, 128))
    (w1, w1_scale), (w2, w2_scale) = map(quantize, floats)
    scales = dict(quant_type=quant_type, w1_scale=w1_scale, w2_scale=w2_scale)
    return lambda w1, w2, **options: aiter.fused_moe(X, w1, w2, *ROUTING, **scales, **options), w1, w2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_marked_as_plain_are_read_as_plain(scheme, compiled):
    call, w1, w2 = layer_of(scheme)
    want = call(aiter.shuffle_weight(w1), aiter.shuffle_weight(w2))
    w1.is_shuffled = w2.is_shuffled = False
    torch.compiler.reset()
    call = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    assert torch.equal(call(w1, w2), want)


@pytest.mark.parametrize("wrap", [lambda w: w.data, lambda w: w[:], lambda w: torch.nn.Parameter(w, False)])
def test_shuffled_mxfp4_is_known_without_its_mark(wrap):
    call, w1, w2 = layer_of("mxfp4")
    assert torch.equal(call(wrap(aiter.shuffle_weight(w1)), wrap(aiter.shuffle_weight(w2))), call(w1, w2))


@pytest.mark.parametrize(("scheme", "other"), [("bf16", True), ("bf16", None), ("mxfp4", True)])
def test_marks_that_differ_are_refused(scheme, other):
    call, w1, w2 = layer_of(scheme)
    w1.is_shuffled, w2.is_shuffled = False, other
    with pytest.raises(ValueError, match=r"^is_shuffled: .*the same on both"):
        call(w1, w2)


def test_layouts_that_are_never_plain_refuse_the_mark():
    call, w1, w2 = layer_of("mxfp4")
    words = torch.zeros(2, 256, 32, dtype=torch.int32)
    w1.is_shuffled = w2.is_shuffled = words.is_shuffled = False
    with pytest.raises(ValueError, match="no plain layout"):
        call(w1, w2, gate_mode="interleave")
    with pytest.raises(ValueError, match="no plain layout"):
        aiter.to_experts(words, words, quant_type=QuantType.per_Token)
    with pytest.raises(ValueError, match=r"^shared_w1: .*is_shuffled"):
        call(w1, w2, shared_w1=w1)


@pytest.mark.parametrize(("gemm", "mark"), [(aiter.gemm_a8w8, True), (aiter.gemm_a8w8_bpreshuffle, False)])
def test_gemms_refuse_the_other_layout(gemm, mark):
    weight = torch.zeros(32, 256, dtype=FP8)
    weight.is_shuffled = mark
    with pytest.raises(ValueError, match=r"^WQ: .*is_shuffled"):
        gemm(X.to(FP8), weight, torch.ones(4, 1), torch.ones(32, 1))
