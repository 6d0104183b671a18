import pytest
import torch

from briskmoe.kernels.runtime import usable_cores
from support.tuning_helpers import run_helper


def test_processes_share_compiled_kernels_whatever_they_compiled_before(child_env):
    """Else the tuner's timing process compiles again, and takes that for a kernel that hangs."""
    forward = run_helper("cache_keys", "1", "2048", env=child_env)
    assert forward == run_helper("cache_keys", "2048", "1", env=child_env)
    assert len(set(forward.values())) == len(forward) > 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="takes the place of the driver")
def test_warm_up_compiles_once_mends_the_cache_and_follows_tritons_settings(child_env, tmp_path):
    report = run_helper("warm_ups", tmp_path, env=child_env, silent=True)
    cold, again, audited, cached, *damaged, warming_ranks, calling_ranks = report.values()
    assert cold["kernels"] == again["kernels"] == 2
    assert len(cold["logged"]) == 1 and "compiling 2 kernels" in cold["logged"][0]
    assert not cold["compiled"] or usable_cores() == 1, "the compilers' processes left the work undone"
    assert not again["compiled"] and not again["logged"] and again["seconds"] < 0.01
    assert audited["compiled"] == ["_pipelined"] and not cached["compiled"] and not cached["logged"]
    assert [each["compiled"] for each in damaged] == [["_combine"]] * 3
    assert len(warming_ranks["logged"]) == 1 or usable_cores() == 1, "more than one rank started compilers"
    assert calling_ranks["compiled"] == ["_combine"]
    assert any(tmp_path.glob("dump/*/*.ptx")) and not any(tmp_path.glob("cache/*/*.ptx"))
