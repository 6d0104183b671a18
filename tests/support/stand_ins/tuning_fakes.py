"""Jobs that stand in for the compiler and the GPU in the tuner's real worker processes.

A plan's time is the sum of its stages' costs. `faults` says how a plan fails instead.
"""

import contextlib
import os
import time
import zlib
from functools import partial
from unittest import mock

from briskmoe.tools.tuning import benchmark, tuner
from briskmoe.tools.tuning.benchmark import WrongResult

TOO_MANY_EXPERTS = 1000


def cost(plan):
    stages = (("up", plan.up), ("down", plan.down))
    return 100 + sum(zlib.crc32(f"{role}{plan.path}{stage}".encode()) % 1000 / 50 for role, stage in stages)


@contextlib.contextmanager
def fake_jobs(faults=None, compile_seconds=0):
    with (
        mock.patch.object(tuner, "compile_before", partial(_compile, faults or {}, compile_seconds)),
        mock.patch.multiple(benchmark, set_up=_set_up, time_plan=partial(_time, faults or {})),
    ):
        yield


def _compile(faults, seconds, call, key, deadline):
    if time.monotonic() > deadline:
        return False
    if faults.get(call.plan.name) == "compiler crash":
        os._exit(11)
    time.sleep(seconds)
    return True


def _set_up(shape, largest_bucket, target, device):
    if shape.experts == TOO_MANY_EXPERTS:
        raise MemoryError("out of memory")
    os.environ["LAYER_IS_SET_UP"] = "1"


def _time(faults, bucket, plan):
    assert os.environ["LAYER_IS_SET_UP"]
    match faults.get(plan.name):
        case "wrong":
            raise WrongResult("a row is off by 1")
        case "fault":
            del os.environ["LAYER_IS_SET_UP"]  # as on a GPU, nothing works in this process afterwards
            raise RuntimeError("an illegal memory access was encountered")
        case "crash":
            os._exit(11)
        case "hang":
            time.sleep(600)
    return cost(plan)
