import importlib.util

import pytest

if not importlib.util.find_spec("sglang"):  # .ci/sglang installs it
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session", autouse=True)
def engine(tmp_path_factory):
    from support.stand_ins import sglang_cpu

    sglang_cpu.start(tmp_path_factory.mktemp("sglang"))
