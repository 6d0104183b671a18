"""Child processes for work that may crash or hang: compiling a kernel, or running a new one."""

import contextlib
import itertools
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

Result = TypeVar("Result")
LONGEST_MESSAGE = 600
COMPILE_SECONDS = 300  # after which the compiler is taken to hang


class WorkerError(RuntimeError):
    """The job raised an exception."""


class WorkerLost(WorkerError):
    """The job killed its process, or ran out of time."""


def describe(error: BaseException) -> str:
    """One line for an exception. Triton puts the reason last, behind a listing of the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).split())
    if len(text) > LONGEST_MESSAGE:
        text = f"{text[: LONGEST_MESSAGE // 3]} ... {text[-LONGEST_MESSAGE * 2 // 3 :]}"
    return f"{type(error).__name__}: {text}"


class Worker:
    """One process that keeps its state between jobs, and is replaced when it is lost."""

    def __init__(self, *, start_method: str = "forkserver", niceness: int = 0) -> None:
        self._context: Any = multiprocessing.get_context(start_method)
        self._context.set_forkserver_preload(["briskmoe.kernels.runtime.compiler"])  # opens no GPU
        self._niceness = niceness
        self._running: tuple[Any, Connection] | None = None

    def start(self) -> tuple[Any, Connection]:
        if self._running is None:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, self._niceness), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
        return self._running

    def call(self, job: Callable[..., Result], *args: Any, timeout: float) -> Result:
        process, pipe = self.start()
        try:
            pipe.send((job, args))
            if not pipe.poll(timeout):
                self.stop()
                raise WorkerLost(f"no answer within {timeout:g} s")
            succeeded, answer = pipe.recv()
        except (EOFError, OSError):
            self.stop()
            raise WorkerLost(f"the process died (exit code {process.exitcode})") from None
        if not succeeded:
            raise WorkerError(answer)
        return answer

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].join(10)


def _serve(pipe: Connection, niceness: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    os.nice(niceness)
    parent: Any = multiprocessing.parent_process()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
        while parent.sentinel not in wait([pipe, parent.sentinel]):  # after a fork, the pipe never closes
            job, args = pipe.recv()
            try:
                answer = True, job(*args)
            except Exception as error:
                answer = False, describe(error)
            pipe.send(answer)


class Pool:
    """Runs jobs on several workers, lowest priority number first. A crash fails only its own job."""

    def __init__(self, size: int, timeout: float, start_method: str = "forkserver") -> None:
        self._timeout = timeout
        self._order = itertools.count()
        self._queue: queue.PriorityQueue[tuple[float, int, Any]] = queue.PriorityQueue()
        self._workers = [Worker(start_method=start_method, niceness=5) for _ in range(size)]
        if start_method == "fork":  # before there are threads, whose locks a fork would copy
            for worker in self._workers:
                worker.start()
        for worker in self._workers:
            threading.Thread(target=self._feed, args=(worker,), daemon=True).start()

    def submit(self, job: Callable[..., Result], *args: Any, priority: float = 0) -> Future[Result]:
        future: Future[Result] = Future()
        self._queue.put((priority, next(self._order), (future, job, args)))
        return future

    def _feed(self, worker: Worker) -> None:
        while entry := self._queue.get()[2]:
            future, job, args = entry
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(worker.call(job, *args, timeout=self._timeout))
                except Exception as error:
                    future.set_exception(error)
        worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for _ in self._workers:
            self._queue.put((-float("inf"), next(self._order), None))
        for worker in self._workers:
            worker.stop()
