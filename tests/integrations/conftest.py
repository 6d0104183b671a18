import pytest

from briskmoe.calls import dispatch, unpacking
from briskmoe.kernels import packing
from support.tuning_helpers import layouts_of


@pytest.fixture
def hoppers_layout(monkeypatch):
    """It pads and adds tensors, unlike the CPU's own. Only the exact GEMM reads it on a CPU."""
    monkeypatch.setattr(packing, "layout_for", layouts_of("sm_90"))
    monkeypatch.setattr(dispatch, "CpuGemm", unpacking.exact_gemm)
