from support.tuning_helpers import run_helper


def test_processes_share_compiled_kernels_whatever_they_compiled_before(child_env):
    """Else the tuner's timing process compiles again, and takes that for a kernel that hangs."""
    forward = run_helper("cache_keys", "1", "2048", env=child_env)
    assert forward == run_helper("cache_keys", "2048", "1", env=child_env)
    assert len(set(forward.values())) == len(forward) > 5
