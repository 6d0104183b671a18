"""Warms a layer up under several of Triton's settings, and prints as JSON what each time compiled and logged.

Run as `python -m support.scripts.warm_ups FOLDER`, in a process that has no GPU and does not interpret.
"""

import json
import logging
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
import triton

import briskmoe
from briskmoe.kernels.runtime.launch import _resident, recording
from briskmoe.kernels.runtime.parallel import load_together
from briskmoe.plans.shape import Shape
from briskmoe.tools import synthetic
from support.stand_ins import idle_driver

LAYER = Shape("fp8_channel", 128, 128, experts=8, top_k=2)
compiled, logged = [], []


def observed(job):
    compiled.clear()
    logged.clear()
    start = time.process_time()
    kernels = job()
    return dict(kernels=kernels, compiled=[*compiled], logged=[*logged], seconds=time.process_time() - start)


def warm_up():
    layer = synthetic.random_weights(LAYER, "cpu")
    return observed(lambda: briskmoe.warm_up(layer, 2, max_tokens=1, ids_dtype=torch.int32))


def load_again(launches):
    _resident.clear()
    return observed(lambda: load_together(launches))


def on_eight_ranks(job, cache):
    """All that they compiled and logged, starting together from an empty cache."""
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    _resident.clear()
    context = multiprocessing.get_context("fork")
    reports, barrier = context.Queue(), context.Barrier(8)
    for _ in range(8):
        context.Process(target=lambda: (barrier.wait(), reports.put(observed(job)))).start()
    ranks = [reports.get(timeout=300) for _ in range(8)]
    return {name: [each for rank in ranks for each in rank[name]] for name in ("compiled", "logged")}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ |= {"TRITON_STORE_BINARY_ONLY": "1", "TRITON_KERNEL_DUMP": "1"}
    os.environ |= {"TRITON_CACHE_DIR": str(folder / "cache"), "TRITON_DUMP_DIR": str(folder / "dump")}
    idle_driver.install()
    triton.knobs.compilation.listener = lambda src, cache_hit, **_: cache_hit or compiled.append(src.name)
    logging.getLogger("briskmoe").addFilter(lambda record: logged.append(record.getMessage()))
    report = {"cold": warm_up(), "another layer": warm_up()}
    del os.environ["TRITON_KERNEL_DUMP"]  # Triton 3.8's own dump prints a warning, and the audit must not

    layer, batch = synthetic.random_weights(LAYER, "cpu"), synthetic.random_batch(LAYER, 8192, "cpu")
    with recording() as launches:
        briskmoe.fused_moe(batch[0], layer, *batch[1:])
    audited = next(launch for launch in launches if launch.kernel.audit)
    report |= {"audited": load_again([audited]), "cached": load_again([audited])}
    load_again(launches[-1:])
    for pattern in ("_combine.cubin", "_combine.json", "__grp___combine.json"):
        (path,) = folder.glob(f"cache/*/{pattern}")
        path.write_bytes(path.read_bytes()[:40])
        report[f"damaged {pattern}"] = load_again(launches[-1:])
    small = [launch for launch in launches if not launch.kernel.audit][-2:]
    report["ranks that warm up"] = on_eight_ranks(lambda: load_together(small), folder / "together")
    report["ranks that call"] = on_eight_ranks(lambda: bool(launches[-1].load()), folder / "lazy")
    print(json.dumps(report))
