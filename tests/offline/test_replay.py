import pytest
import torch

from support.tuning_helpers import run_helper


@pytest.mark.skipif(torch.cuda.is_available(), reason="takes the place of the driver")
def test_a_replay_asks_the_driver_for_the_same_launches(child_env):
    worked_out, replayed = run_helper("replayed_calls", env=child_env)
    for name, (sizes, launches) in replayed.items():
        assert launches == worked_out[name][1]
        assert all(size >= needed for size, needed in zip(sizes, worked_out[name][0], strict=True))
        assert {"x", "ids", "operand 0"} <= {value for launch in launches[:3] for value in launch[2]}
        assert "result" in launches[-1][2]
