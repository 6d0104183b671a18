"""The host time of a 1-token `fused_moe` call outside a CUDA graph."""

import argparse
import functools
import statistics
import time

import torch

import briskmoe
from workloads import WORKLOADS, random_batch, random_layer

CALLS, ROUNDS = 50, 41  # few enough calls at once that the launch queue never fills


def host_microseconds(call):
    rounds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append(time.perf_counter() - began)
    return 1e6 * statistics.median(rounds) / CALLS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["qwen3.5-fp8", "glm5-mxfp4"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    one = torch.ones(1, device="cuda")
    print(f"{torch.cuda.get_device_name()}; torch.neg takes {host_microseconds(one.neg):.1f} µs on this host")
    for name in args.workloads:
        layer = random_layer(WORKLOADS[name])
        stored = layer.w1, layer.w2, layer.w1_scale, layer.w2_scale
        experts = briskmoe.Experts.from_quantized(*stored, format=layer.shape.format)
        x, weights, ids = random_batch(layer.shape, 1)
        call = functools.partial(briskmoe.fused_moe, x, experts, weights, ids, "a8")
        print(f"{name}: {host_microseconds(call):.1f} µs")


if __name__ == "__main__":
    main()
