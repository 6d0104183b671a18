"""A stand-in for DeepEP's transport under SGLang's real dispatcher. It has DeepEP's layouts and checks.

It plays one of two ranks, with two experts, which alone has tokens: so it receives its own share of them.
"""

import contextlib
from unittest import mock

import torch

from briskmoe.formats import groups

LOCAL, GROUP = 2, 128


def quantize(x, packs_scales):
    """Scales lie column by column. On Blackwell they are E8M0 bytes, four to an int32."""
    if packs_scales:
        codes, scales = groups.quantize_mxfp8(x, group=GROUP)
        scales = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4)).view(torch.int32)
    else:
        codes, scales = groups.quantize_fp8(x, group=GROUP)
    return codes, scales.mT.contiguous().mT


class Buffer:
    group_size = 2

    def __init__(self, rank, packs_scales):
        self.first, self.packs_scales, self.sent = rank * LOCAL, packs_scales, set()

    def get_dispatch_layout(self, topk_idx, num_experts, **streams):
        assert topk_idx.dtype == torch.int64
        return [None] * 5

    def dispatch(self, x, topk_idx, topk_weights, **layout):
        assert topk_weights.dtype == torch.float32
        is_local = (topk_idx >= self.first) & (topk_idx < self.first + LOCAL)
        rows = is_local.any(1)
        self.sent.add(("normal", x[0].dtype))
        received = tuple(each[rows] for each in x) if isinstance(x, tuple) else x[rows]
        ids, weights = torch.where(is_local, topk_idx - self.first, -1), topk_weights * is_local
        return received, ids[rows], weights[rows], [0] * LOCAL, rows, mock.Mock()

    def combine(self, x, handle, **streams):
        assert x.dtype == torch.bfloat16 and x.is_contiguous() and x.shape[:-1] == (handle.sum(),)
        return x.new_zeros(len(handle), x.shape[1]).index_put((handle,), x), None, mock.Mock()

    def low_latency_dispatch(self, x, topk_idx, most_tokens, num_experts, use_fp8, **options):
        assert x.dtype == torch.bfloat16 and topk_idx.dtype == torch.int64 and len(x) <= most_tokens
        slots = [(topk_idx == self.first + expert).nonzero(as_tuple=True) for expert in range(LOCAL)]
        received = x.new_full((LOCAL, most_tokens * self.group_size, x.shape[1]), torch.nan)
        for expert, (tokens, _) in enumerate(slots):
            received[expert, : len(tokens)] = x[tokens]
        counts = torch.tensor([len(tokens) for tokens, _ in slots], dtype=torch.int32)
        sent = quantize(received, self.packs_scales) if use_fp8 else received
        self.sent.add(("low_latency", sent[0].dtype))
        return sent, counts, (slots, received.shape), mock.Mock(), mock.Mock()

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **streams):
        slots, shape = handle
        assert x.dtype == torch.bfloat16 and x.is_contiguous() and x.shape == shape
        total = torch.zeros(len(topk_idx), x.shape[2])
        for expert, (tokens, columns) in enumerate(slots):
            total[tokens] += x[expert, : len(tokens)] * topk_weights[tokens, columns, None]
        return total.bfloat16(), mock.Mock(), mock.Mock()


@contextlib.contextmanager
def installed(monkeypatch, mode, rank, packs_scales):
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.token_dispatcher import deepep
    from sglang.srt.layers.moe.utils import DeepEPMode, MoeA2ABackend
    from sglang.srt.runtime_context import get_flags

    buffer = Buffer(rank, packs_scales)
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)  # the dispatcher insists
    monkeypatch.setattr(layer, "_get_deepep_comm_group", lambda backend: None)
    monkeypatch.setattr(deepep.DeepEPBuffer, "get_deepep_buffer", lambda *sizes, **options: buffer)
    monkeypatch.setattr(deepep.DeepEPBuffer, "clean_buffer", lambda: None)
    for name, value in {
        "use_deepep": True,
        "Buffer": mock.Mock(),
        "sglang_per_token_group_quant_fp8": lambda x, group, **layout: quantize(x, packs_scales),
    }.items():
        monkeypatch.setattr(deepep, name, value, raising=False)
    with get_flags().moe.override(a2a_backend=MoeA2ABackend.DEEPEP, deepep_mode=DeepEPMode(mode)):
        yield buffer
