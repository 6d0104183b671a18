"""`briskmoe bench --peers` calls vLLM's kernels as their signatures allow. The kernels need a GPU."""

from unittest import mock

import pytest
import torch

from briskmoe.plans.shape import Shape
from briskmoe.tools.bench.job import Job
from briskmoe.tools.bench.peers import PEERS
from briskmoe.tools.synthetic import random_weights

MOE, UTILS = "vllm.model_executor.layers.fused_moe", "vllm.model_executor.layers.quantization.utils"
NEED_A_GPU = {
    f"{MOE}.fused_moe.fused_experts": None,
    f"{MOE}.experts.cutlass_moe.run_cutlass_moe_fp8": None,
    f"{MOE}.experts.marlin_moe.fused_marlin_moe": None,
    f"{MOE}.oracle.int_wna16._process_awq_weights_marlin": [torch.empty(1)] * 8,
    f"{MOE}.oracle.int_wna16._process_weights_marlin": [torch.empty(1)] * 8,
    f"{UTILS}.marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin": [torch.empty(1)] * 4,
    f"{UTILS}.marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin": [torch.empty(1)] * 6,
    f"{UTILS}.marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin": [torch.empty(1)] * 6,
    f"{UTILS}.marlin_utils.marlin_make_workspace_new": None,
    "vllm._custom_ops.scaled_fp8_quant": (None, None),
}


@pytest.mark.parametrize(
    ("name", "format"),
    [(name, each) for name, peer in PEERS.items() if "vllm:" in peer.function for each in peer.formats],
)
def test_the_calls_fit_this_release(name, format, request):
    stand_ins = []
    for function, result in NEED_A_GPU.items():
        patch = mock.patch(function, autospec=True, return_value=result)
        stand_ins.append(patch.start())
        request.addfinalizer(patch.stop)
    sizes = dict(hidden=256, intermediate=128, experts=2, top_k=2, precision="a8")
    sizes["expert_ranks"] = 1 + PEERS[name].takes_expert_map
    shape = Shape("int4_group", zero_points=True, **sizes) if format == "awq" else Shape(format, **sizes)
    job = Job(shape, random_weights(shape, "cpu"))
    assert PEERS[name].serves(job)
    runs = PEERS[name].prepare(job)(3)
    for run in runs:
        run(*job.batch(3, 0))
    assert sum(kernel.call_count for kernel in stand_ins[:3]) == len(runs) > 0
