"""Without a GPU, kernels run in Triton's interpreter. With one, a fault in a test spares the others."""

import importlib.util
import os
import sys
import traceback
import unittest
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
GPU_TEST_SECONDS = 240
MOST_WORKERS = 8  # for `-n auto`; each takes 1 to 3 GB
ROOT = Path(__file__).parent.parent

if not importlib.util.find_spec("triton"):
    collect_ignore = ["kernels"]
elif os.environ.get("BRISKMOE_SIMULATE"):
    from support.stand_ins import simulated

    simulated.install()
elif not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it while it is being imported
    from support.stand_ins import interpreter

    interpreter.mend()
elif arch := os.environ.get("BRISKMOE_AS_CARD"):
    from support.stand_ins import other_cards

    other_cards.install(arch)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def test_data():
    """The folder of golden vectors, checkpoints and tables that are kept outside the repository."""
    folder = Path(os.environ.get("BRISKMOE_TEST_DATA") or ROOT.parent / "shared")
    if not (folder / "golden").is_dir():
        pytest.skip(f"no test data in {folder}; set BRISKMOE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def child_env():
    """The environment for a child process that imports this briskmoe and really compiles kernels."""
    package = Path(importlib.util.find_spec("briskmoe").submodule_search_locations[0])
    paths = [str(package.parent.resolve()), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return env | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(scope="session")
def granite_folder():
    """Granite 3.1 1B, downloaded if need be."""
    from support.oracles.granite import MODEL

    try:
        return pytest.importorskip("huggingface_hub").snapshot_download(MODEL)
    except Exception as error:  # the errors of its HTTP client have no base class but this
        pytest.skip(f"cannot download {MODEL}: {type(error).__name__}")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    from briskmoe.kernels.runtime import usable_cores

    return min(usable_cores(), MOST_WORKERS)


def pytest_configure(config):
    if HAS_GPU and getattr(config.option, "maxworkerrestart", "no xdist") is None:
        config.option.maxworkerrestart = "100"  # one faulty kernel can end many workers


def pytest_collection_modifyitems(config, items):
    is_bare = not (config.option.file_or_dir or config.option.markexpr or config.option.keyword)
    for item in items:
        if is_bare and item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="slow; `pytest -m slow` runs it"))
        if not item.get_closest_marker("gpu"):
            continue
        if not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif not item.get_closest_marker("timeout"):
            # A signal cannot interrupt a wait for a kernel that hangs.
            item.add_marker(pytest.mark.timeout(GPU_TEST_SECONDS, method="thread"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
    except unittest.SkipTest as skip:
        sys.last_traceback = None  # pytest's copy. The frames hold the test's tensors
        raise skip.with_traceback(None) from None
    except BaseException as error:
        if "one_at_a_time" in item.fixturenames:  # a failure would hold them past its turn
            traceback.clear_frames(error.__traceback__)
        raise
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # blames a fault on the test whose kernel caused it
        torch.cuda.empty_cache()  # the other workers share this GPU
    return result


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """After a device fault every later call fails, so the process ends once the failure is reported."""
    if not (report.failed and torch.cuda.is_initialized()):
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # xdist starts another worker for the remaining tests
        pytest.exit(f"{report.nodeid} broke the GPU context; with `-n 1` the other tests still run", 1)
