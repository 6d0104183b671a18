"""`from_float` against other people's quantizers, and on awkward values."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from briskmoe import Experts
from briskmoe.formats import chunks, groups, quantize
from briskmoe.formats.elements import decode_e2m1
from briskmoe.formats.registry import FORMATS
from support.layers import FN, FNUZ, seeded
from support.oracles import goldens, oracle
from support.public import as_bytes, assert_same_bits


def quantized(matrix, format, **options):
    """The stored tensors of one matrix, as w1 of a layer without a gate."""
    w1 = F.pad(matrix, (0, 0, 0, -len(matrix) % 32))[None]
    state = Experts.from_float(w1, w1.mT, format, **options).state_dict()
    return {name: tensor[0, : len(matrix)] for name, tensor in state.items() if name.startswith("w1")}


def random_weights(dtype=torch.bfloat16, experts=3):
    w1, w2 = torch.randn(experts, 192, 160, **seeded(0)), torch.randn(experts, 160, 96, **seeded(1))
    return w1.to(dtype), w2.to(dtype)


GOLDENS = {
    "fp8_tensor": dict(format="fp8_tensor"),
    "fp8_tensor_fnuz": dict(format="fp8_tensor", fp8_dtype=FNUZ),
    "fp8_token": dict(format="fp8_channel"),
    "fp8_token_fnuz": dict(format="fp8_channel", fp8_dtype=FNUZ),
    "int4_1x32": dict(format="int4_group", group_size=32),
    "int4_token": dict(format="int4_channel", truncate=True),
    "mxfp4": dict(format="mxfp4"),
    "mxfp8": dict(format="mxfp8"),
}


@pytest.mark.parametrize("name", GOLDENS)
def test_weights_match_aiter_bit_for_bit(test_data, name):
    tensors, _ = goldens.read(test_data, f"quant_{name}")
    codes, scale = tensors["quantized"], tensors["scale"]
    got = quantized(tensors["input"], **GOLDENS[name])
    assert_same_bits(got["w1"], goldens.nibbles_of(codes) if "int4" in name else codes)
    assert_same_bits(got["w1_scale"], scale.T if name == "int4_1x32" else scale)


@pytest.mark.parametrize(("ending", "dtype"), [("", FN), ("_fnuz", FNUZ)])
@pytest.mark.parametrize(("name", "group"), [("1x128", 128), ("token", None)])
def test_activations_match_aiter_bit_for_bit(test_data, name, group, ending, dtype):
    tensors, _ = goldens.read(test_data, f"quant_fp8_{name}{ending}")
    codes, scale = groups.quantize_fp8(tensors["input"], dtype, group)
    assert_same_bits(codes, tensors["quantized"])
    assert_same_bits(scale, tensors["scale"])


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        ("quark_mxfp4", dict(format="mxfp4", scale_rounding="even")),
        ("ct_MXFP8", dict(format="mxfp8", scale_rounding="even")),
        ("modelopt_nvfp4", dict(format="nvfp4")),
    ],
)
def test_weights_match_a_checkpoint_bit_for_bit(test_data, folder, options):
    source, target = (
        load_file(test_data / "checkpoints" / name / "model.safetensors") for name in ("bf16", folder)
    )
    names = [name for name in source if ".experts." in name and name.endswith("down_proj.weight")]
    assert names
    for name in names:
        got = quantized(source[name], **options)
        assert_same_bits(got["w1_scale"], target[f"{name}_scale"])
        if folder.startswith("quark"):  # it drops the sign of a zero
            assert torch.equal(decode_e2m1(got["w1"]), decode_e2m1(target[name]))
        else:
            assert_same_bits(got["w1"], target[name])


@pytest.mark.parametrize(
    ("format", "rounding", "mode"),
    [("mxfp4", "even", "EVEN"), ("mxfp4", "up", "RCEIL"), ("mxfp8", "up", "RCEIL")],
)
def test_mx_rounding_matches_torchao(format, rounding, mode):
    element = FN if format == "mxfp8" else torch.float4_e2m1fn_x2
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    matrix = (torch.randn(64, 256, **seeded(0)) * 2.0 ** torch.arange(-32, 32)[:, None]).bfloat16()
    scale, codes = mx.to_mx(matrix, element, 32, getattr(mx.ScaleCalculationMode, mode))
    got = quantized(matrix, format, scale_rounding=rounding)
    assert torch.equal(got["w1_scale"], as_bytes(scale))
    assert torch.equal(as_bytes(got["w1"]), as_bytes(codes))


# What rounding to nearest costs on normal values, with a tenth to spare.
COSTS = [
    (dict(format="fp8_tensor"), 0.03),
    (dict(format="fp8_channel"), 0.03),
    (dict(format="fp8_block"), 0.03),
    (dict(format="fp8_block", block_size=32, fp8_dtype=FNUZ), 0.03),
    (dict(format="mxfp8"), 0.03),
    (dict(format="mxfp8", fp8_dtype=FNUZ, scale_rounding="even"), 0.03),
    (dict(format="mxfp4"), 0.13),
    (dict(format="nvfp4"), 0.105),
    (dict(format="int4_group"), 0.11),
    (dict(format="int4_group", zero_points=True), 0.09),
    (dict(format="int4_channel"), 0.135),
    (dict(format="int8_group"), 0.006),
    (dict(format="int8_group", zero_points=True), 0.0055),
    (dict(format="int8_channel"), 0.0075),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("options", "cost"), COSTS, ids=str)
def test_error_is_that_of_the_format(options, cost, dtype):
    weights = random_weights(dtype)
    for got, want in zip(Experts.from_float(*weights, **options).dequantize(), weights):
        assert oracle.relative_error(got, want) < cost


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [options for options, _ in COSTS], ids=str)
def test_zeros_and_extremes_stay_finite(options, dtype):
    w1, w2 = random_weights(dtype)
    w1[0], w1[1, 0], w1[1, 1, :32] = 0, 0, 0
    w1[2, 0, :2] = torch.tensor([1, -1]) * torch.finfo(dtype).max / 2
    w2[0] = torch.finfo(dtype).smallest_normal
    got1, got2 = Experts.from_float(w1, w2, **options).dequantize()
    assert got1.isfinite().all() and got2.isfinite().all()
    assert not got1[w1 == 0].any()
    torch.testing.assert_close(got1[2, 0, :2], w1[2, 0, :2].float(), rtol=0.15, atol=0)


def test_gate_and_up_each_start_a_block():
    w1, w2 = random_weights()
    w1[:, :96] *= 1000  # with one run of blocks, the first 32 rows of up would share the gate's scale
    scale = Experts.from_float(w1, w2, "fp8_block").state_dict()["w1_scale"]
    blocks = [[part.abs().amax((1, 2)) for part in half.split(128, 2)] for half in w1.float().chunk(2, 1)]
    assert torch.equal(scale, torch.stack([torch.stack(row, 1) for row in blocks], 1) / 448)


def test_group_size_sets_the_scales():
    state = Experts.from_float(
        torch.ones(1, 256, 384), torch.ones(1, 384, 128), "int4_group", group_size=128
    ).state_dict()
    assert (state["w1_scale"].shape, state["w2_scale"].shape) == ((1, 256, 3), (1, 384, 1))


@pytest.mark.parametrize("format", FORMATS)
def test_experts_are_quantized_a_few_at_a_time_to_the_same_bits(format, monkeypatch):
    weights = random_weights(experts=5)
    whole = Experts.from_float(*weights, format).state_dict()
    seen, original = [], quantize.check_finite
    monkeypatch.setattr(chunks, "_CHUNK_VALUES", 2 * weights[0][0].numel())
    monkeypatch.setattr(
        quantize, "check_finite", lambda name, part: seen.append(len(part)) or original(name, part)
    )
    for name, tensor in Experts.from_float(*weights, format).state_dict().items():
        assert_same_bits(tensor, whole[name])
    assert seen == [2, 2, 1, 4, 1]


@pytest.mark.parametrize("format", FORMATS)
def test_strided_parameters_are_read_and_left_alone(format):
    w1, w2 = random_weights(torch.float32)
    views = [torch.nn.Parameter(weight.mT.contiguous()).mT for weight in (w1, w2)]
    got = Experts.from_float(*views, format).dequantize()
    assert all(map(torch.equal, got, Experts.from_float(w1, w2, format).dequantize()))
    assert all(map(torch.equal, views, (w1, w2))) and not got[0].requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("options", [options for options, _ in COSTS], ids=str)
def test_a_gpu_quantizes_to_the_same_bits(options):
    weights = random_weights()
    want = Experts.from_float(*weights, **options).state_dict()
    for name, tensor in Experts.from_float(*weights, **options, device="cuda").state_dict().items():
        assert_same_bits(tensor, want[name])
