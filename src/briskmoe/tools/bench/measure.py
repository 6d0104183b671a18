"""Times one layer in briskmoe and in its peers, and checks what the timed calls computed."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from briskmoe.kernels.runtime.workers import describe
from briskmoe.specs import bucket_of
from briskmoe.tools.bench.job import Arguments, Job, Run, Variants
from briskmoe.tools.bench.peers import PEERS, PYTORCH
from briskmoe.tools.timing import Ceilings, calls_per_round, time_by_clock, time_calls
from briskmoe.tools.tuning.benchmark import ERROR_BOUNDS


@dataclass(frozen=True)
class PeerResult:
    """Of its fastest variant, or only why one raised or was wrong."""

    microseconds: float | None = None
    error: float | None = None
    scratch_bytes: int | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Row:
    tokens: int
    path: str
    plan: str
    origin: str
    microseconds: float
    gigabytes_per_second: float
    teraflops: float
    share_of_limit: float
    error: float  # relative L2, against float32 on the dequantized weights
    error_bound: float
    scratch_bytes: int | None
    peers: dict[str, PeerResult]
    kernel_microseconds: dict[str, float] | None = None

    @property
    def is_right(self) -> bool:
        return self.error <= self.error_bound

    @property
    def speed_up(self) -> float | None:
        """Over the fastest peer. There is none if anyone failed."""
        times = [peer.microseconds for peer in self.peers.values() if peer.microseconds]
        is_complete = times and len(times) == len(self.peers) and self.is_right
        return min(times) / self.microseconds if is_complete else None


def measure(
    job: Job, token_counts: Sequence[int], ceilings: Ceilings, peers: Sequence[str], by_kernel: bool = False
) -> Iterator[Row]:
    """One row for each token count."""
    on_gpu = job.device.type != "cpu"
    plans = [job.explain(tokens=tokens) for tokens in token_counts]  # refuses a path before anything is timed
    if on_gpu:
        _compile_ahead(job, token_counts)
    prepared: dict[str, Variants] = {}
    may_use_fp8 = job.shape.precision != "a16" and "a8" in job.spec.up.format.precisions
    for tokens, plan in zip(token_counts, plans):
        torch.manual_seed(tokens)
        batches = [job.batch(tokens, index) for index in range(calls_per_round(tokens) if on_gpu else 1)]
        timing, error_of = time_calls(job.run, batches, job.device), job.judge(batches[-1])
        moved, flops = map(statistics.fmean, zip(*map(job.work, batches)))
        microseconds = timing.microseconds
        results = {name: _time_peer(name, job, prepared, batches, error_of) for name in peers}
        yield Row(
            *(tokens, plan.path, plan.plan, plan.origin, microseconds),
            gigabytes_per_second=moved / microseconds / 1e3,
            teraflops=flops / microseconds / 1e6,
            share_of_limit=ceilings.floor_microseconds(moved, flops, fp8=may_use_fp8) / microseconds,
            error=error_of(timing.outputs),
            error_bound=max(ERROR_BOUNDS[each] for each in plan.precisions) * (1 if tokens >= 32 else 2),
            scratch_bytes=_scratch_bytes(job.run, batches[0]),
            peers={name: result for name, result in results.items() if result},
            kernel_microseconds=_kernel_times(job.run, batches) if on_gpu and by_kernel else None,
        )


def _time_peer(
    name: str,
    job: Job,
    prepared: dict[str, Variants],
    batches: Sequence[Arguments],
    error_of: Callable[[list[torch.Tensor]], float],
) -> PeerResult | None:
    """None if it has no variant for this token count."""
    results = []
    try:
        if name not in prepared:
            prepared[name] = PEERS[name].prepare(job)
        for run in prepared[name](len(batches[0][0])):
            if name == PYTORCH:  # its loop waits for the device, so no graph can hold it
                timing = time_by_clock(run, batches[-1:], job.device)
            else:
                timing = time_calls(run, batches, job.device)
            if not (error := error_of(timing.outputs)) <= 2 * ERROR_BOUNDS[PEERS[name].precision]:
                return PeerResult(failure=f"its result is off by {error:.3g}")
            results.append((timing.microseconds, error, _scratch_bytes(run, batches[-1])))
    except Exception as error:  # whatever another library raises, the others are still timed
        return PeerResult(failure=describe(error))
    return PeerResult(*min(results)) if results else None


def _scratch_bytes(run: Run, batch: Arguments) -> int | None:
    """The most GPU memory that a call holds beside its result."""
    if not (x := batch[0]).is_cuda:
        return None
    torch.cuda.reset_peak_memory_stats(x.device)
    _result, stats = run(*batch), torch.cuda.memory_stats(x.device)
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


def _compile_ahead(job: Job, token_counts: Sequence[int]) -> None:
    """Left to the calls, kernels would compile one by one."""
    from briskmoe.kernels.runtime.launch import recording
    from briskmoe.kernels.runtime.parallel import load_together

    with recording() as launches:
        for tokens in token_counts:
            job.run(*job.batch(bucket_of(tokens) // 2 + 1, 0))  # the shortest batch with the same kernels
    load_together(launches)


def _kernel_times(run: Run, batches: Sequence[Arguments]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for batch in batches:
            run(*batch)
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.start)
    per_call = len(kernels) // len(batches)
    # By position, since one kernel may serve several stages.
    return {
        f"{place + 1} {kernels[place].name[:40]}": statistics.median(
            event.time_range.elapsed_us() for event in kernels[place::per_call]
        )
        for place in range(per_call)
    }
