"""Compiles candidates on every core while one worker times those that are ready."""

import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from briskmoe.kernels.runtime.workers import COMPILE_SECONDS, Pool, Worker, WorkerError, WorkerLost, describe
from briskmoe.plans.choice import suggested_plans
from briskmoe.plans.shape import BLOCK, INVARIANT, MOE, Shape
from briskmoe.plans.table_file import Row
from briskmoe.specs import Plan, Target
from briskmoe.tools.calls import LayerCall
from briskmoe.tools.synthetic import call_of, meta_layer
from briskmoe.tools.tuning import benchmark, search

SET_UP_SECONDS = 120
CLEAR_GAIN = 0.99  # a smaller gain is noise, and the rules' choice stays
MOST_CRASHES = 3  # for one kind of plan in one layer; each costs a new process


@dataclass(frozen=True)
class Limits:
    compilers: int
    candidates: int = 16  # timed for each shape and bucket
    seconds: float = math.inf  # for the whole run
    hang_seconds: float = 10  # after which a kernel is taken to hang


class Rejected(NamedTuple):
    shape: Shape
    bucket: int
    plan: str
    reason: str


class Untuned(NamedTuple):
    shape: Shape
    bucket: int
    reason: str


class Timed(NamedTuple):
    shape: Shape
    bucket: int
    plan: str
    us: float


Event = Row | Timed | Rejected | Untuned


@dataclass(eq=False)
class _Task:
    """One shape at one bucket."""

    shape: Shape
    bucket: int
    ranked: tuple[Plan, ...]
    shortlist: list[Plan]
    times: dict[Plan, float] = field(default_factory=dict)
    join: Plan | None = None


def compile_before(call: LayerCall, key: str, deadline: float) -> bool:
    """Leaves the kernel in Triton's cache, where the timing worker finds it. False if it is too late."""
    from briskmoe.kernels.runtime.compiler import build_launcher

    if time.monotonic() > deadline:
        return False
    compiled = next(each.variant for each in call.launches() if each.variant.key == key).compile()
    with contextlib.suppress(Exception):  # the timing worker then tries for itself, and says what is wrong
        build_launcher(compiled)
    return True


def layer_of(shape: Shape) -> Shape:
    """Shapes that differ only in what a call permits share their weights, kernels and times."""
    precision = shape.precision * (shape.kind == BLOCK)  # its shared expert's plan depends on it
    return replace(
        shape, precision=precision, atomic=False, kind=MOE if shape.kind == INVARIANT else shape.kind
    )


class Tuner:
    def __init__(self, target: Target, device: str, limits: Limits) -> None:
        self._target, self._device, self._limits = target, device, limits
        self._worker = Worker()
        self._prepared: Shape | None = None  # the layer that the worker holds
        self._pool: Pool
        self._largest, self._deadline = 0, math.inf  # of the layer that is being timed
        self._kernels: dict[str, Future[bool]] = {}
        self._needs: dict[tuple[Shape, int, Plan], list[Future[bool]]] = {}
        self._results: dict[tuple[Shape, int, Plan], float | None] = {}
        self._crashes: dict[object, list[Plan]] = defaultdict(list)

    def tune(self, work: Mapping[Shape, set[int]]) -> Generator[Event, None, None]:
        """Yields a Row or an Untuned for each shape and bucket, as soon as it is settled."""
        end = time.monotonic() + self._limits.seconds
        layers: dict[Shape, list[_Task]] = defaultdict(list)
        for shape, buckets in work.items():
            for bucket in sorted(buckets):
                try:
                    layers[layer_of(shape)].append(self._task(shape, bucket))
                except ValueError as error:
                    yield Untuned(shape, bucket, str(error))
        layers = {layer: tasks for layer, tasks in layers.items() if tasks}
        if not layers:
            return
        try:
            with Pool(self._limits.compilers, COMPILE_SECONDS) as self._pool:
                # Starting the first worker takes seconds, which must not all come out of the first turn.
                self._pool.submit(os.getpid).result()
                start = time.monotonic()
                # A layer is timed while the next one compiles, so there is one turn more than layers.
                turn = max(end - start, 0) / (len(layers) + 1)
                for index, tasks in enumerate(layers.values()):
                    self._submit(tasks, index, start + turn * (index + 1))
                self._open_device()
                for index, tasks in enumerate(layers.values()):
                    yield from self._tune_layer(tasks, start + turn * (index + 2), turn)
        finally:
            self._worker.stop()

    def _task(self, shape: Shape, bucket: int) -> _Task:
        layer = meta_layer(layer_of(shape), self._target.arch).spec
        ranked = suggested_plans(layer, call_of(shape, bucket, self._target.arch), self._target)
        return _Task(shape, bucket, ranked, search.shortlist(ranked, self._limits.candidates))

    def _submit(self, tasks: list[_Task], index: int, deadline: float) -> None:
        """Better-ranked plans go first, so that a deadline drops the least promising of every bucket."""
        for rank in range(self._limits.candidates):
            for task in tasks:
                for plan in task.shortlist[rank : rank + 1]:
                    self._compile(task, plan, index, deadline if rank else math.inf)

    def _compile(self, task: _Task, plan: Plan, priority: int, deadline: float) -> None:
        layer = layer_of(task.shape)
        if (entry := (layer, task.bucket, plan)) not in self._needs:
            call = LayerCall(layer, call_of(layer, task.bucket, self._target.arch), plan, self._target)
            try:
                keys = [launch.variant.key for launch in call.launches()]
            except Exception as error:
                self._needs[entry] = [Future()]
                self._needs[entry][0].set_exception(WorkerError(describe(error)))
                return
            for key in keys:
                # Kernels such as the sort are shared between layers, whose deadlines differ.
                if (name := f"{layer!r} {key}") not in self._kernels:
                    job = compile_before, call, key, deadline
                    self._kernels[name] = self._pool.submit(*job, priority=priority)
            self._needs[entry] = [self._kernels[f"{layer!r} {key}"] for key in keys]

    def _open_device(self) -> None:
        try:
            self._worker.call(benchmark.open_device, self._device, timeout=SET_UP_SECONDS)
        except WorkerError:
            # Some import has opened the GPU in the process that workers are forked from.
            self._worker.stop()
            self._worker = Worker(start_method="spawn")
            self._worker.call(benchmark.open_device, self._device, timeout=SET_UP_SECONDS)

    def _tune_layer(self, tasks: list[_Task], deadline: float, turn: float) -> Iterator[Event]:
        self._largest, self._deadline = max(task.bucket for task in tasks), deadline
        try:
            self._set_up(layer_of(tasks[0].shape))
        except WorkerError as error:  # as when the layer does not fit; no plan is to blame
            self._discard_worker()
            for task in tasks:
                yield Untuned(task.shape, task.bucket, f"the layer cannot be set up: {error}")
            return
        if deadline < math.inf:  # waiting here keeps the compiler's delays out of the buckets' shares
            kernels = [
                kernel for each in tasks for plan in each.shortlist for kernel in self._kernels_of(each, plan)
            ]
            wait(kernels, max(deadline - 0.75 * turn - time.monotonic(), 0))
        waiting: list[_Task] = []
        for done, task in enumerate(tasks):
            now = time.monotonic()
            yield from self._first_round(task, now + (deadline - now) / (len(tasks) - done))
            waiting.append(task)
            last = done == len(tasks) - 1
            for ready in [
                each for each in waiting if last or not each.join or self._is_compiled(each, each.join)
            ]:
                waiting.remove(ready)
                yield from self._last_round(ready)

    def _first_round(self, task: _Task, share_ends: float) -> Iterator[Event]:
        for plan in task.shortlist:
            if task.times and time.monotonic() > share_ends:
                break
            is_late = task.times and share_ends < math.inf and not self._is_compiled(task, plan)
            if not is_late and not search.is_hopeless(plan, task.times):
                yield from self._measure(task, plan)
        task.join = search.best_join(task.ranked, task.times) if task.times else None
        if task.join:
            self._compile(task, task.join, -1, self._deadline)

    def _kernels_of(self, task: _Task, plan: Plan) -> list[Future[bool]]:
        return self._needs[layer_of(task.shape), task.bucket, plan]

    def _is_compiled(self, task: _Task, plan: Plan) -> bool:
        return all(kernel.done() for kernel in self._kernels_of(task, plan))

    def _last_round(self, task: _Task) -> Iterator[Event]:
        if task.join:
            patience = min(max(self._deadline - time.monotonic(), 0), COMPILE_SECONDS)
            wait(self._kernels_of(task, task.join), patience)
            if self._is_compiled(task, task.join):
                yield from self._measure(task, task.join)
        times, first = task.times, task.ranked[0]
        if times and (best := min(times, key=times.__getitem__)) != first:
            # The least of many noisy times is too low, so the two that are compared run once more.
            for plan in (first, best):
                if plan in times:
                    yield from self._measure(task, plan, again=True)
        if not times:
            yield Untuned(task.shape, task.bucket, "every candidate was rejected")
            return
        best = min(times, key=lambda plan: times[plan] * (CLEAR_GAIN if plan == first else 1))
        found = task.shape, task.bucket, best.name, times[best], times.get(first)
        yield Row(self._target.arch, self._target.card, *found)

    def _measure(self, task: _Task, plan: Plan, *, again: bool = False) -> Iterator[Event]:
        entry = layer_of(task.shape), task.bucket, plan
        if again or entry not in self._results:
            try:
                self._results[entry] = self._time(*entry)
            except WorkerError as error:
                self._results[entry] = None
                yield Rejected(task.shape, task.bucket, plan.name, str(error))
            if us := self._results[entry]:
                yield Timed(task.shape, task.bucket, plan.name, us)
        if us := self._results[entry]:
            task.times[plan] = us
        else:
            task.times.pop(plan, None)

    def _time(self, layer: Shape, bucket: int, plan: Plan) -> float | None:
        """None if time ran out before the plan was compiled."""
        crashed = self._crashes[layer, search.kind(plan)]
        if plan in crashed or len(crashed) >= MOST_CRASHES:
            raise WorkerError("not run, because it or several plans like it crashed")
        try:
            if not all(kernel.result() for kernel in self._needs[layer, bucket, plan]):
                return None
        except WorkerError as error:
            raise WorkerError(f"does not compile: {error}") from None
        try:
            self._set_up(layer)
            return self._worker.call(benchmark.time_plan, bucket, plan, timeout=self._limits.hang_seconds)
        except WorkerError as error:
            if isinstance(error, WorkerLost) or not str(error).startswith(benchmark.HARMLESS_ERRORS):
                self._discard_worker()
                crashed.append(plan)
            raise

    def _set_up(self, layer: Shape) -> None:
        if self._prepared != layer:
            where = layer, self._largest, self._target, self._device
            self._worker.call(benchmark.set_up, *where, timeout=SET_UP_SECONDS)
            self._prepared = layer

    def _discard_worker(self) -> None:
        """After a fault, every later call in that process would fail."""
        self._worker.stop()
        self._prepared = None
