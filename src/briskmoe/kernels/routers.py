"""The kernels that can route a block. Nothing here imports Triton."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from briskmoe.specs import BlockPlan, BlockSpec, CallSpec, Feature, Target, interpreting

MOST_SPLIT_TOKENS = 128  # in longer batches the GEMM does not split K
MOST_PARTS = 32  # of K, in any of them
_MOST_SHORT_TOKENS = 64


class RouterKernel(NamedTuple):
    run: str  # module:function
    features: Feature = Feature.NONE
    serves: Callable[[BlockSpec, CallSpec], bool] = lambda block, call: True


def _is_short(call: CallSpec) -> bool:
    return call.bucket <= _MOST_SHORT_TOKENS and not call.invariant and not interpreting()


def _streams(block: BlockSpec, call: CallSpec) -> bool:
    return _is_short(call) and call.x_dtype == torch.bfloat16 and block.dtypes[0] != torch.float16


def _has_a_thread_for_each_expert(block: BlockSpec, call: CallSpec) -> bool:
    rule = block.rule
    # A softmax needs two more reductions across warps, which take all that is gained.
    fits = (
        rule.scoring != "softmax"
        and 64 < block.experts <= 512
        and rule.top_k <= 16
        and not rule.shared_experts
    )
    return _is_short(call) and fits and (rule.top_groups == rule.groups or block.experts == 32 * rule.groups)


# The first of each kind that serves a call is the fastest.
GEMMS = {
    "mma.router_gemm": RouterKernel(
        "briskmoe.kernels.nvidia.mma.router_gemm:router_logits", Feature.MMA, _streams
    ),
    "portable.router_gemm": RouterKernel("briskmoe.kernels.ops.router_gemm:router_logits"),
}
TOP_KS = {
    "mma.top_k": RouterKernel(
        "briskmoe.kernels.nvidia.mma.top_k:run_route", Feature.MMA, _has_a_thread_for_each_expert
    ),
    "portable.top_k": RouterKernel("briskmoe.kernels.ops.top_k:run_route"),
}


def router_plan(block: BlockSpec, call: CallSpec, target: Target) -> BlockPlan:
    gemm, top_k = (
        next(name for name, each in kind.items() if target.has(each.features) and each.serves(block, call))
        for kind in (GEMMS, TOP_KS)
    )
    return BlockPlan(gemm, top_k)
