"""Runs examples/perplexity.py, with its arguments, on experts that round as Hopper's prefill does at a8.

The library's CPU path leaves activations unrounded. This shows what a8 costs without a GPU.
"""

import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

from briskmoe import Experts
from briskmoe.formats import reference
from briskmoe.integrations.transformers import _backend

EXAMPLE = Path(__file__).parents[1] / "examples" / "perplexity.py"
NATIVE_AT_A8 = ["fp8_channel", "fp8_block", "mxfp8", "mxfp4"]


def rounded_moe(x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """FP8 with a scale for each row into both GEMMs, bf16 out of both, and a float32 sum."""
    layer, to_fp8 = experts._layer, reference.rounding_to("a8", torch.float8_e4m3fn)
    if layer.up.bias is not None or layer.down.bias is not None or layer.spec.weight_on_input:
        raise SystemExit("got experts with a bias or a weight on their input; expected neither")
    w1, w2 = experts.dequantize()
    up = reference.Projection(reference.multiply_by(w1.__getitem__), None, to_fp8)
    down = reference.Projection(
        reference.multiply_by(w2.__getitem__), None, lambda x: to_fp8(x.bfloat16().float())
    )
    # Each slot goes in as a token of its own, so that its result can be rounded before the sum.
    rows, slot_ids = x.repeat_interleave(ids.shape[1], 0), ids.reshape(-1, 1)
    model = dict(activation=experts.activation, gated=experts.gated, weight_on_input=False)
    results = reference.moe(rows, torch.ones_like(slot_ids), slot_ids, up, down, **model).bfloat16()
    return (results.float().view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


if __name__ == "__main__":
    sys.argv[1:1] = ["--formats", *NATIVE_AT_A8]  # a later --formats wins
    with mock.patch.object(_backend, "fused_moe", rounded_moe):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
