"""Makes vLLM's GPU wheel run on a CPU. Import this before the rest of vLLM."""

import os
from unittest import mock

import torch

# vLLM reads these while it is being imported. They also keep it from looking beyond this machine.
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}

from vllm.platforms import current_platform

type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)  # asks for triton-cpu
type(current_platform).supported_quantization = []  # any
torch.accelerator.empty_cache = lambda: None  # as vLLM's CPU worker does

from vllm.model_executor.layers import utils as layer_utils  # noqa: E402
from vllm.model_executor.layers.fused_moe import config as moe_config  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts import cpu_moe, marlin_moe, triton_moe  # noqa: E402
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, unquantized  # noqa: E402
from vllm.model_executor.layers.fused_moe.router import router_factory  # noqa: E402

# It refuses experts without a gate unless it is on a GPU.
moe_config.current_platform = mock.Mock(wraps=current_platform, is_xpu=lambda: True)

# As on a GPU: the routers are those of the models' rules, and linear layers keep their weights.
router_factory.current_platform = mock.Mock(wraps=current_platform, is_cpu=lambda: False)
layer_utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: vars(layer).update(
    cpu_linear=torch.nn.functional.linear
)

# vLLM's methods cannot be built without a kernel of their own. On Hopper they can find these.
for oracle, backends, names in (
    (unquantized, unquantized.UnquantizedMoeBackend, ["TRITON"]),
    (fp8, fp8.Fp8MoeBackend, ["TRITON", "VLLM_CUTLASS", "BATCHED_VLLM_CUTLASS"]),
    (int_wna16, int_wna16.WNA16MoEBackend, ["MARLIN", "TRITON"]),
):
    chosen = [backends[name] for name in names if name in backends.__members__]
    oracle._get_priority_backends = lambda *unused, chosen=chosen: [*chosen]
for kernel in (marlin_moe.MarlinExperts, triton_moe.TritonExperts, cpu_moe.CPUExpertsMxfp4):
    kernel.is_supported_config = staticmethod(lambda *unused: (True, None))
