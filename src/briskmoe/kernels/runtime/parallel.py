"""Compiles many kernels on all cores. Triton's front end is Python, so threads would wait for the GIL.

The work goes to a new interpreter that forks the compilers. `multiprocessing` from the caller would import
its main module again, and is not allowed in the daemon processes that serving engines run in.
"""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import wait

import triton

from briskmoe.kernels.runtime import usable_cores
from briskmoe.kernels.runtime.compiler import Variant, build_launcher, cache_lock
from briskmoe.kernels.runtime.launch import Launch, find_prebuilt
from briskmoe.kernels.runtime.workers import COMPILE_SECONDS, Pool

_MOST_COMPILERS = 16
_logger = logging.getLogger("briskmoe")


def load_together(launches: Iterable[Launch]) -> int:
    """Makes all ready on the current GPU, and returns the number of distinct kernels."""
    launches = list(launches)
    needed = {launch.variant.key: launch.variant for launch in launches if not launch.is_loaded}
    if missing := [each for each in needed.values() if not (find_prebuilt(each) or each.is_cached())]:
        with cache_lock("pool"):  # or else each rank would start a pool of its own
            if missing := [each for each in missing if not each.is_cached()]:
                _compile(missing)
    for launch in launches:  # one that failed compiles again here, and raises its error
        launch.load()
    return len({launch.variant.key for launch in launches})


def _compile(variants: list[Variant]) -> None:
    processes = min(len(variants), usable_cores(), _MOST_COMPILERS)
    message = "briskmoe is compiling %d kernels for %s in %d processes; they are kept in %s"
    _logger.warning(message, len(variants), variants[0].arch, processes, triton.knobs.cache.dir)
    if processes > 1:
        variants.sort(key=lambda variant: variant.audit is None)  # the audited ones take longest
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "BRISKMOE_PREBUILT": "",
        }
        work = pickle.dumps((variants, processes))
        subprocess.run([sys.executable, "-m", __name__], input=work, env=environment, capture_output=True)


def _fill_cache(variant: Variant) -> None:
    build_launcher(variant.compile())


if __name__ == "__main__":
    variants, processes = pickle.load(sys.stdin.buffer)
    variants[0].is_cached()  # imports the kernels and hashes Triton once, before the fork
    with Pool(processes, COMPILE_SECONDS, start_method="fork") as pool:
        wait([pool.submit(_fill_cache, variant) for variant in variants])
