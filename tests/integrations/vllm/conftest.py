"""These tests go through vLLM's own layers, loaders and process groups, on a CPU. .ci/vllm runs them."""

import importlib.util
import logging

import pytest
import torch
import torch.distributed as dist

from support.ranks import LOOPBACK

# They would make vLLM ignore a GPU, which test_vllm_engine.py needs.
IS_RUNNABLE = importlib.util.find_spec("vllm") and not torch.cuda.is_available()
if IS_RUNNABLE:
    from support import vllm_layers
else:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session", autouse=True)
def started(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        store = tmp_path_factory.mktemp("group") / "store"
        dist.init_process_group("gloo", store.as_uri(), world_size=1, rank=0)
        vllm_layers.start()
        yield
    dist.destroy_process_group()


@pytest.fixture
def logged(caplog):
    """Gives the messages that reached vLLM's log from briskmoe so far, but for its warning about the CPU."""
    from vllm import logger as vllm_logger

    logger = logging.getLogger("vllm.briskmoe")
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(caplog.handler)
    for cache in (vllm_logger._print_info_once, vllm_logger._print_warning_once):
        cache.cache_clear()
    yield lambda: [
        record.getMessage()
        for record in dict.fromkeys(caplog.records)
        if "briskmoe" in record.name and "on a CPU" not in record.getMessage()
    ]
    logger.removeHandler(caplog.handler)


@pytest.fixture
def unforced_on(monkeypatch):
    """As a user starts it, on a GPU of that architecture. The tensors stay on the CPU."""

    def pretend(arch):
        monkeypatch.delenv("BRISKMOE_FORCE")
        monkeypatch.setattr("briskmoe.integrations.vllm._selection.architecture_of", lambda device: arch)

    return pretend
