"""Gives vLLM its CUTLASS kernels for FP8 linear layers on a CPU, with the GEMM itself in PyTorch."""

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum


def scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    assert a.dtype == b.dtype == torch.float8_e4m3fn and a.stride(1) == b.stride(0) == 1
    assert scale_a.dtype == scale_b.dtype == torch.float32

    def scaled(codes, scale):
        """Of [rows, K], with a scale for all, for each row, or for each 128 columns of 1 or 128 rows."""
        if scale.numel() in (1, len(codes)):
            return codes.float() * scale.reshape(-1, 1)
        scale = scale if len(scale) == len(codes) else scale.repeat_interleave(128, 0)
        return codes.float() * scale.repeat_interleave(128, 1)

    product = scaled(a, scale_a) @ scaled(b.T, scale_b.T if scale_b.dim() == 2 else scale_b).T
    return (product if bias is None else product + bias).to(out_dtype)


def quantize_by_tensor(values, scale):
    assert scale.numel() == 1
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def install(monkeypatch):
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", quantize_by_tensor)
    monkeypatch.setattr(_custom_ops, "cutlass_scaled_mm", scaled_mm)
    for table in (linear._POSSIBLE_FP8_KERNELS, linear._POSSIBLE_FP8_BLOCK_KERNELS):
        (kernel,) = (each for each in table[PlatformEnum.CUDA] if each.__name__.startswith("Cutlass"))
        monkeypatch.setattr(kernel, "is_supported", classmethod(lambda *unused: (True, None)))
        monkeypatch.setitem(table, PlatformEnum.CPU, [kernel])
