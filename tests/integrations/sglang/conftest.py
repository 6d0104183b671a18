import importlib.util
import logging
from pathlib import Path

import pytest
import torch

if not importlib.util.find_spec("sglang"):  # .ci/sglang installs it
    collect_ignore_glob = ["*"]
elif torch.cuda.is_available():  # the other files keep their tensors on the CPU
    collect_ignore = [path for path in Path(__file__).parent.glob("test_*.py") if path.stem != "test_graphs"]


@pytest.fixture(scope="session", autouse=True)
def engine(tmp_path_factory):
    from support.stand_ins import sglang_cpu

    sglang_cpu.start(tmp_path_factory.mktemp("sglang"))


@pytest.fixture(autouse=True)
def self_check(monkeypatch):
    """Left out on a CPU, for which SGLang has few kernels. test_future_release.py has it."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("briskmoe.integrations.engines.self_check.check", lambda *unused: None)


@pytest.fixture
def reasons(caplog):
    """Gives what briskmoe has logged so far, but for its warning about the CPU."""
    from briskmoe.integrations.sglang._logging import log_once

    log_once.cache_clear()
    caplog.set_level(logging.INFO, "briskmoe.sglang")
    return lambda: [
        record.message
        for record in caplog.records
        if record.name == "briskmoe.sglang" and "on a CPU" not in record.message
    ]


@pytest.fixture
def unforced_on(monkeypatch):
    """As a user starts it, on a GPU of that architecture. The tensors stay on the CPU."""

    def pretend(arch):
        monkeypatch.delenv("BRISKMOE_FORCE")
        monkeypatch.setattr("briskmoe.integrations.sglang._selection.architecture_of", lambda device: arch)

    return pretend
