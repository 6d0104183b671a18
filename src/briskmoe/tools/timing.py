"""Times calls as a server makes them: from a CUDA graph, with weights that are not in the cache."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from briskmoe.checks.sizes import cdiv

_FLUSH_BYTES = 512 << 20  # twice the largest last-level cache of a supported GPU


@dataclass(frozen=True)
class Timing:
    microseconds: float  # of one call
    outputs: list[Any]  # what each call returned in the last timed round


@dataclass(frozen=True)
class Ceilings:
    """What a device was measured to do at best, each second."""

    bytes: float  # read and written by a copy
    flops_16bit: float
    flops_fp8: float  # equal to the 16-bit rate where PyTorch has no FP8 GEMM

    def floor_microseconds(self, moved_bytes: float, flops: float, *, fp8: bool) -> float:
        return 1e6 * max(moved_bytes / self.bytes, flops / (self.flops_fp8 if fp8 else self.flops_16bit))


def calls_per_round(tokens: int) -> int:
    """How many calls make a round long enough that launching the graph does not count."""
    return 32 if tokens <= 32 else 8 if tokens <= 512 else 2


def cold_copies(nbytes: int) -> int:
    """Without routing to keep a matrix out of the cache, calls take turns at this many copies."""
    return min(calls_per_round(1), cdiv(_FLUSH_BYTES, nbytes))


def time_by_clock(run: Callable[..., Any], batches: Sequence[Sequence[Any]], device: torch.device) -> Timing:
    """The median wall-clock time of a call, over up to 7 rounds or about a second, after an untimed round."""
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < 8 and sum(seconds[1:]) < 1):
        began = time.perf_counter()
        outputs = [run(*batch) for batch in batches]
        torch.get_device_module(device).synchronize(device)
        seconds.append(time.perf_counter() - began)
    return Timing(1e6 * statistics.median(seconds[1:]) / len(batches), outputs)


def time_calls(
    run: Callable[..., Any], batches: Sequence[Sequence[Any]], device: torch.device | str, *, rounds: int = 7
) -> Timing:
    """The median time of `run(*batch)`, over rounds that call it once for each batch.

    The cache is flushed before each round, not between its calls: give each batch routing (or weights)
    of its own. One untimed call comes first, so that nothing compiles in the graph. A CPU is timed by the
    wall clock.
    """
    device = torch.device(device)
    if device.type == "cpu":
        return time_by_clock(run, batches, device)
    run(*batches[0])
    with torch.cuda.device(device):
        flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [run(*batch) for batch in batches]
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(rounds)]
        for start, end in spans:
            flush.max()  # a read leaves no dirty lines; it also keeps the GPU busy while the graph launches
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in spans)
    return Timing(1e3 * milliseconds / len(batches), outputs)


def measure_ceilings(device: torch.device | str, fp8: torch.dtype | None = None) -> Ceilings:
    """Times a large copy and large GEMMs. `fp8` is the encoding that the device multiplies."""
    device = torch.device(device)
    on_cpu = device.type == "cpu"
    side, elements = (1024, 1 << 25) if on_cpu else (8192, 1 << 28)

    def rate(work: int, job: Callable[[], Any]) -> float:
        return 1e6 * work / time_calls(job, [()] * (1 if on_cpu else 4), device).microseconds

    source = torch.randn(elements, device=device)
    copy = torch.empty_like(source)
    copy_rate = rate(2 * source.nbytes, lambda: torch.neg(source, out=copy))
    # The CPU path multiplies in float32.
    a, b = torch.randn(2, side, side, device=device, dtype=torch.float32 if on_cpu else torch.bfloat16)
    wide_rate = rate(2 * side**3, lambda: a @ b.T)
    if fp8 is None:
        return Ceilings(copy_rate, wide_rate, wide_rate)
    a8, b8, one = a.to(fp8), b.to(fp8), torch.ones((), device=device)
    fp8_rate = rate(2 * side**3, lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype))
    return Ceilings(copy_rate, wide_rate, fp8_rate)
