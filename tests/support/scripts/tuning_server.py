"""Serves one layer at many batch sizes, and prints how many kernels that compiled.

Run as `python -m support.scripts.tuning_server [warm] [short]`. Without a GPU, the idle driver serves.
"""

import json
import sys
import warnings

import torch
import triton

import briskmoe
from briskmoe.plans.shape import Shape
from briskmoe.tools import synthetic
from support.stand_ins import idle_driver

# With every expert chosen, all long batches have one tile size, so there are few kernels to build.
LAYER = Shape("fp8_channel", 256, 128, experts=8, top_k=8)
TOKENS = (1, 2, 3, 8, 15, 16, 17, 33, 100, 256, 300, 1000, 1025, 4096, 4097, 10_000, 40_000)


def serve(warm, token_counts):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        idle_driver.install()
    layer = synthetic.random_weights(LAYER, device)
    on_cpu = briskmoe.Experts.from_quantized(**layer.state_dict(), format=LAYER.format, device="cpu")
    if warm:
        briskmoe.warm_up(layer, LAYER.top_k, ids_dtype=torch.int32)
    compiled, errors = [], []
    triton.knobs.compilation.listener = lambda src, **details: compiled.append(src.name)
    for tokens in token_counts:
        x, weights, ids = synthetic.random_batch(LAYER, tokens + 1, device)
        batch = x[1:], weights[1:], ids[1:]  # the routing tensors start off a 16-byte boundary
        result = briskmoe.fused_moe(batch[0], layer, *batch[1:])
        if device == "cuda":
            x, weights, ids = (tensor[-64:].cpu() for tensor in batch)
            exact = briskmoe.fused_moe(x.float(), on_cpu, weights, ids)
            errors.append(float((result[-64:].cpu() - exact).norm() / exact.norm()))
    return {"compiled": compiled, "errors": errors}


if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        report = serve("warm" in sys.argv, TOKENS[:1] if "short" in sys.argv else TOKENS)
    print(json.dumps(report | {"warnings": [str(warning.message) for warning in caught]}))
