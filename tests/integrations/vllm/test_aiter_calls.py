import pytest

from support.oracles.aiter_call_sites import check_call_sites
from support.stand_ins.vllm_cpu import OLD


@pytest.mark.skipif(OLD, reason="the drop-in follows the calls of vLLM 0.35")
def test_the_aiter_drop_in_takes_or_refuses_each_moe_call():
    assert {"fused_moe", "topk_gating", "get_hip_quant"} <= check_call_sites("vllm")
