"""The one process pool: that of `warm_up`, `briskmoe prebuild` and `briskmoe tune`."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys
from briskmoe.kernels.runtime.workers import Pool

pool = Pool(2, 300, sys.argv[1])
jobs = [pool.submit(os._exit, 3), pool.submit(int, "x"), *(pool.submit(abs, -n) for n in range(3))]
print(*(job.exception() or job.result() for job in jobs), sep="\\n", flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_a_crash_fails_one_job_and_workers_end_with_their_parent(start_method, child_env):
    # The output's pipe stays open for as long as a worker lives.
    command = [sys.executable, "-c", SCRIPT, start_method]
    done = subprocess.run(command, env=child_env, capture_output=True, text=True, timeout=300)
    died, raised, *results = done.stdout.splitlines()
    assert "exit code 3" in died and raised.startswith("ValueError") and results == ["0", "1", "2"]
