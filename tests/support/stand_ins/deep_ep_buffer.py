"""Stands in for DeepEP's buffer on the first of two ranks, when the second sends nothing and answers zeros.

It hands over DeepEP's layouts, with NaN wherever DeepEP leaves memory unwritten.
"""

from types import SimpleNamespace

import torch

RANKS, GROUP = 2, 128
DONE = SimpleNamespace(event=None)


def check(tensor, dtype, dimensions):
    assert (tensor.dtype, tensor.dim(), tensor.is_contiguous()) == (dtype, dimensions, True)


class Buffer:
    capture = None
    get_dispatch_config = get_combine_config = staticmethod(lambda ranks: None)

    def get_dispatch_layout(self, topk_idx, num_experts, **unused):
        check(topk_idx, torch.int64, 2)
        self.local_experts = num_experts // RANKS
        return None, None, None, None, DONE

    def dispatch(self, x, topk_idx, topk_weights, **unused):
        """Only the rows that have an expert here, with -1 for their other slots."""
        check(x, torch.bfloat16, 2)
        check(topk_weights, torch.float32, 2)
        assert x.shape[1] % 256 == 0
        ids = topk_idx.where(topk_idx < self.local_experts, -1)
        sent = (ids >= 0).any(1)
        counts = [int((ids == expert).sum()) for expert in range(self.local_experts)]
        return x[sent], ids[sent], topk_weights[sent], counts, sent, DONE

    def combine(self, x, handle, **unused):
        check(x, torch.bfloat16, 2)
        combined = x.new_zeros(len(handle), x.shape[1])
        combined[handle] = x
        return combined, None, DONE

    def low_latency_dispatch(self, x, topk_idx, max_tokens, num_experts, use_fp8, **unused):
        check(x, torch.bfloat16, 2)
        check(topk_idx, torch.int64, 2)
        assert len(x) <= max_tokens
        slots = [(topk_idx == expert).nonzero(as_tuple=True) for expert in range(num_experts // RANKS)]
        rows = x.new_full((len(slots), RANKS * max_tokens, x.shape[1]), torch.nan)
        for expert, (tokens, _) in enumerate(slots):
            rows[expert, : len(tokens)] = x[tokens]
        counts = torch.tensor([len(tokens) for tokens, _ in slots], dtype=torch.int32)
        self.sent_fp8 = use_fp8
        if use_fp8:
            groups = rows.float().unflatten(2, (-1, GROUP))
            scales = groups.abs().amax(3).clamp_min(1e-4) / 448
            rows = (groups / scales[..., None]).flatten(2).to(torch.float8_e4m3fn), scales.mT.contiguous().mT
        return rows, counts, (slots, RANKS * max_tokens), DONE, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, out, **unused):
        slots, capacity = handle
        check(x, torch.bfloat16, 3)
        assert x.shape[:2] == (len(slots), capacity)
        total = torch.zeros(out.shape)
        for expert, (tokens, choices) in enumerate(slots):
            total[tokens] += x[expert, : len(tokens)] * topk_weights[tokens, choices, None]
        return out.copy_(total), DONE, lambda: None
