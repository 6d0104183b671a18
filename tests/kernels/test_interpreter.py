"""Every kernel test on a CPU rests on the mended interpreter, so it is tested too."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="kernels run on the GPU")


@triton.jit
def convert(source, target, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


@triton.jit
def scaled_products(a, b, scale, out, steps):
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(steps):
        left, right = tl.load(a + row * 32 + column), tl.load(b + row * 32 + column)
        total = tl.dot(left * 3.0, right.T, total)
        total = tl.dot_scaled(
            left.to(tl.float8e4nv), tl.load(scale + row), "e4m3", right.T, None, "bf16", total
        )
    tl.store(out + row * 16 + row.T, tl.sum(total[:, :, None], 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_casts_round_as_torch_does(dtype):
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 3, 4096)
    narrow, back = torch.empty(4096, dtype=dtype), torch.empty(4096)
    convert[(1,)](values, narrow, 4096)
    convert[(1,)](narrow, back, 4096)
    assert torch.equal(back, values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float())


def test_products_of_narrow_types():
    a, b = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    scale, out = torch.arange(120, 136, dtype=torch.uint8), torch.empty(16, 16)
    scaled_products[(1,)](a, b, scale, out, 2)
    left = (a * 3).float() + a.to(torch.float8_e4m3fn).float() * 2.0 ** (scale[:, None] - 127.0)
    torch.testing.assert_close(out, 2 * left @ b.float().T, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("short", ["source", "target"])
def test_an_access_past_a_tensor_is_caught(short):
    tensors = {name: torch.zeros(64)[: 31 if name == short else 32] for name in ("source", "target")}
    with pytest.raises(Exception, match="not inside one tensor argument"):
        convert[(1,)](*tensors.values(), 32)
