"""`dequantize` returns exactly the values that were given."""

import pytest
import torch

from briskmoe import Experts
from support.layers import FN, FNUZ, STORAGES, random_model
from support.oracles import oracle
from support.public import experts_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def exact(stack):
    return torch.stack([oracle.matrix(stack, expert) for expert in range(len(stack.codes))]).float()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("hidden", "inter", "gated"), [(256, 128, True), (160, 224, True), (96, 160, False)])
@pytest.mark.parametrize("storage", STORAGES)
def test_values_are_exact(storage, hidden, inter, gated, device):
    model = random_model(storage, 3, hidden, inter, gated=gated)
    w1, w2 = experts_of(model, device=device).dequantize()
    assert w1.dtype == w2.dtype == torch.float32
    assert torch.equal(w1.cpu(), exact(model.up)) and torch.equal(w2.cpu(), exact(model.down))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [FN, FNUZ])
def test_every_finite_fp8_code(dtype, device):
    codes = torch.arange(1024).to(torch.uint8).view(1, 32, 32)
    codes[codes.view(dtype).float().isnan()] = 0
    codes, scale = codes.view(dtype), torch.ones(1)
    w1, _ = Experts.from_quantized(codes, codes, scale, scale, "fp8_tensor", device=device).dequantize()
    assert torch.equal(w1.cpu(), codes.float()) and w1.max() == torch.finfo(dtype).max


def test_every_mx_exponent():
    codes = torch.full((8, 32, 16), 0x92, dtype=torch.uint8)  # 1 in even columns, -0.5 in odd ones
    scale = torch.arange(256).clamp_max(254).to(torch.uint8).view(8, 32, 1)
    w1, _ = Experts.from_quantized(codes, codes, scale, scale, "mxfp4").dequantize()
    assert torch.equal(w1.double(), torch.tensor([1, -0.5] * 16) * 2 ** (scale.double() - 127))


def test_torch_dtypes_for_fp4_and_e8m0():
    model = random_model("mxfp4", 2, 64, 32)
    codes = (stack.codes.view(torch.float4_e2m1fn_x2) for stack in (model.up, model.down))
    scales = (stack.scale.view(torch.float8_e8m0fnu) for stack in (model.up, model.down))
    assert torch.equal(Experts.from_quantized(*codes, *scales, "mxfp4").dequantize()[0], exact(model.up))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 64), (3, 64, 1)])
def test_each_shape_and_dtype_of_scale(shape, dtype):
    codes = random_model("fp8_channel", 3, 64, 64, gated=False).up.codes
    scale = torch.linspace(0.1, 2, torch.Size(shape).numel()).view(shape).to(dtype)
    format = "fp8_channel" if 64 in shape else "fp8_tensor"
    for got in Experts.from_quantized(codes, codes, scale, scale, format).dequantize():
        assert torch.equal(got, codes.float() * scale.view(3, -1, 1))


@pytest.mark.parametrize("storage", STORAGES)
def test_nothing_is_shared_with_the_caller(storage):
    model = random_model(storage, 2, 128, 128)
    experts, want = experts_of(model), exact(model.up)
    for tensor in (*filter(torch.is_tensor, vars(model.up).values()), experts.dequantize()[0]):
        tensor.view(torch.uint8).zero_()
    assert torch.equal(experts.dequantize()[0], want)
