"""Each scheme, prepared as AITER's test prepares it, against float64. These tests need no outside data."""

import pytest
import torch
import torch.nn.functional as F

from briskmoe.compat import aiter
from briskmoe.compat.aiter import QuantType
from support.layers import random_activations, seeded
from support.oracles.aiter_calls import DEVICES

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 3, 512, 256, 32


def exact_weights(rows, columns, peak):
    """Values that a quantizer keeps, if each group's largest is `peak` times its row's power of two."""
    levels = torch.randint(-4, 5, (EXPERTS, rows, columns), **seeded(columns)).float()
    levels[..., ::32] = peak
    return (levels * 2.0 ** torch.randint(-8, -5, (EXPERTS, rows, 1), **seeded(rows))).bfloat16()


def fp8(view, scale_shape):
    def prepare(w, is_w1):
        groups = view(w)
        scale = groups.float().abs().amax((2, 4), keepdim=True) / 448
        return aiter.shuffle_weight((groups / scale).to(FP8).view(w.shape)), scale.view(scale_shape(w))

    return prepare


def fp8_rows(w, is_w1):
    codes, scale = aiter.pertoken_quant(w, quant_dtype=FP8)
    return aiter.shuffle_weight(codes), scale


def int4_rows(w, is_w1):
    codes, scale = aiter.pertoken_quant(w, quant_dtype=torch.int8, dtypeMax=7)
    words = aiter.convert_int8_to_uint32_int4(aiter.shuffle_weight(codes, use_int4=True))
    return aiter.rearrange_4bit_elements(words), scale


def int4_groups(w, is_w1):
    codes, scale = aiter.per_1x32_i4_quant(w)
    packed = aiter.pack_int8_to_packed_int4(aiter.shuffle_weight(codes))
    return packed.view(*w.shape[:2], -1).view(torch.int4), aiter.shuffle_scale_for_int4(scale).flatten()


def mxfp4(w, is_w1):
    codes, scale = aiter.per_1x32_f4_quant(w)
    return aiter.shuffle_weight(codes), aiter.e8m0_shuffle(scale)


def interleaved(quantize, **options):
    def prepare(w, is_w1):
        codes, scale = quantize(w, **options)
        return aiter.shuffle_weight_a16w4(codes, 16, is_w1), aiter.shuffle_scale_a16w4(scale, EXPERTS, is_w1)

    return prepare


PER_TENSOR = fp8(lambda w: w.view(EXPERTS, 1, w.shape[1], 1, -1), lambda w: (EXPERTS, 1))
PER_BLOCK = fp8(
    lambda w: w.view(EXPERTS, -1, 128, w.shape[2] // 128, 128), lambda w: (EXPERTS, w.shape[1] // 128, -1)
)
MXFP8 = interleaved(aiter.per_1x32_f8_scale_f8_quant, scale_type=E8M0)
SCHEMES = {  # by AITER's -q: the type, the preparation, the gate's mode, and the bound on a GPU
    0: (QuantType.No, lambda w, is_w1: (aiter.shuffle_weight(w), None), "separated", 0.01),
    1: (QuantType.per_Tensor, PER_TENSOR, "separated", 0.06),
    2: (QuantType.per_Token, fp8_rows, "separated", 0.06),
    3: (QuantType.per_Token, int4_rows, "separated", 0.06),
    4: (QuantType.per_1x32, mxfp4, "separated", 0.3),
    5: (QuantType.per_128x128, PER_BLOCK, "separated", 0.06),
    6: (QuantType.per_1x32, interleaved(aiter.per_1x32_f4_quant), "interleave", 0.01),
    8: (QuantType.per_1x32, int4_groups, "separated", 0.01),
    9: (QuantType.per_1x32, MXFP8, "interleave", 0.06),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_layer(scheme, device):
    quant_type, prepare, gate_mode, bound = SCHEMES[scheme]
    peak = 6 if scheme in (4, 6) else 7
    w1, w2 = exact_weights(2 * INTERMEDIATE, HIDDEN, peak), exact_weights(HIDDEN, INTERMEDIATE, peak)
    x, logits = random_activations(TOKENS, HIDDEN), torch.randn(TOKENS, EXPERTS, **seeded(0))
    weights, ids = logits.double().softmax(1).topk(2)
    gate, up = torch.einsum("th,enh->ten", x.double(), w1.double()).chunk(2, -1)
    of_each_expert = torch.einsum("tei,ehi->teh", F.silu(gate) * up, w2.double())
    want = (of_each_expert[torch.arange(TOKENS)[:, None], ids] * weights[..., None]).sum(1)

    x, (w1, w1_scale), (w2, w2_scale) = (
        x.to(device),
        prepare(w1.to(device), True),
        prepare(w2.to(device), False),
    )
    model = dict(quant_type=quant_type, w1_scale=w1_scale, w2_scale=w2_scale, gate_mode=gate_mode)
    got = aiter.fused_moe(x, w1, w2, *aiter.fused_topk(x, logits.to(device), 2, False), **model).cpu()
    assert (got - want).norm() <= (0.01 if device == "cpu" else bound) * want.norm()
