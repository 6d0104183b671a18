"""The host time of a 1-token `fused_moe` call outside a CUDA graph."""

import argparse
import functools
import statistics
import time

import torch

import briskmoe
from briskmoe.tools.synthetic import random_batch, random_weights
from briskmoe.tools.tuning.presets import HEADLINE, PRESETS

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
    parser.add_argument("--preset", nargs="+", choices=HEADLINE, default=["qwen3.5-fp8", "glm5-mxfp4"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    one = torch.ones(1, device="cuda")
    print(f"{torch.cuda.get_device_name()}; torch.neg takes {host_microseconds(one.neg):.1f} µs on this host")
    for name in args.preset:
        shape = PRESETS[name][-1]
        experts, (x, weights, ids) = random_weights(shape, "cuda"), random_batch(shape, 1, "cuda")
        call = functools.partial(briskmoe.fused_moe, x, experts, weights, ids, "a8")
        print(f"{name}: {host_microseconds(call):.1f} µs")


if __name__ == "__main__":
    main()
