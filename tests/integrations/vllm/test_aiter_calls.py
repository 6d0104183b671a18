from support.oracles.aiter_call_sites import check_call_sites


def test_the_aiter_drop_in_takes_or_refuses_each_moe_call():
    assert {"fused_moe", "topk_gating", "get_hip_quant"} <= check_call_sites("vllm")
