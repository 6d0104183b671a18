"""Takes the gate and the top-k of short batches from the blocks of SGLang that are known to route plainly."""

import functools
import sys
from typing import Any

import sglang
import torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.model_executor.forward_context import get_forward_context, has_forward_context
from sglang.srt.runtime_context import get_exec

from briskmoe.integrations.engines.declining import NotServed, check_obstacles, reason_of
from briskmoe.integrations.engines.dense import Read
from briskmoe.integrations.engines.routing import MOST_TOKENS, Gate
from briskmoe.integrations.engines.shared_expert import BlockWithShared, check_plain
from briskmoe.integrations.sglang._logging import log_once

RELEASE = ".".join(sglang.__version__.split(".")[:2])
# No check would show what another release has added to the steps that are replaced.
TESTED_RELEASES = ["1.0"]
# Each block's gate, and the method that does nothing but call it, the top-k and the experts.
_BLOCKS = {
    "GptOssSparseMoeBlock": ("router", "forward_normal"),
    "Qwen2MoeSparseMoeBlock": ("gate", "_forward_router_experts"),  # also Qwen3-Next's and Qwen3.5's
    "Qwen3MoeSparseMoeBlock": ("gate", "forward_normal"),
}


def take_routing(block: Any) -> Gate | None:
    """Call this once, after the first load of `block.experts`."""
    try:
        gate = _gate_of(block)
    except NotServed as reason:
        log_once(f"briskmoe leaves routing to SGLang: {reason}")
        return None
    gate.warm_up(block.experts.params_dtype, padding=torch.int32)
    step = _BLOCKS[type(block).__name__][1]
    setattr(block, step, functools.partial(_forward, getattr(block, step), block.experts.quant_method, gate))
    log_once("briskmoe runs the gate and the top-k of short batches")
    return gate


def take_shared_expert(method: Any, read: Read) -> None:
    """Of a block that we route for. Call this once its weights are laid out too."""
    block, mlp = method.block, getattr(method.block, "shared_expert", None)
    if method.gate is None or mlp is None:
        return
    try:
        check_plain(mlp, ["Qwen2MoeMLP"])
        check_obstacles({"SGLang's own kernel runs the whole block": block._use_mega_moe})
        ours = method.current_runner().hold_shared(
            method.gate.with_shared(block.shared_expert_gate), mlp, read
        )
        reduce = sys.modules[type(block).__module__].reduce_moe_output if block.reduce_results else None
    except Exception as error:  # whatever is amiss, SGLang can still run it
        log_once(f"briskmoe leaves the shared expert to SGLang: {reason_of(error)}")
        return
    block.forward = functools.partial(_forward_with_shared, block.forward, method, ours, reduce)
    log_once("briskmoe runs the shared expert of short batches")


def _gate_of(block: Any) -> Gate:
    name, settings = type(block).__name__, get_exec()
    check_obstacles(
        {
            f"SGLang {RELEASE} is untested": RELEASE not in TESTED_RELEASES,
            f"the block is a {name}": name not in _BLOCKS,
        }
    )
    layer, config, linear = block.experts, block.topk.topk_config, getattr(block, _BLOCKS[name][0])
    check_obstacles(
        {
            "rows travel between ranks": not get_moe_a2a_backend().is_none(),
            "experts are moved or routing is simulated": (
                topk.is_expert_remapping_enabled()
                or settings.moe.ep_dispatch_algorithm in ("fake", "lp")
                or topk.routing_simulation_enabled()
            ),
            "the routed experts are recorded": (
                settings.moe.expert_distribution_recorder_mode
                or settings.features.enable_return_routed_experts
            ),
            "shared experts are fused into the routed ones": layer.moe_runner_config.top_k != config.top_k
            or config.num_shared_topk_slots,
            # A row must get the same bits from short batches as from long ones, which SGLang routes.
            "deterministic inference is on": settings.deterministic.enable_deterministic_inference,
            "the gate is quantized": (
                type(linear.quant_method) is not UnquantizedLinearMethod
                or not Gate.can_read(linear, (layer.num_experts, layer.hidden_size))
            ),
        }
    )
    return Gate(linear, dict(top_k=config.top_k, renormalize=bool(config.renormalize)))


def _forward(theirs: Any, method: Any, gate: Gate, x: torch.Tensor, **options: Any) -> torch.Tensor:
    if torch.compiler.is_compiling() or not 0 < len(x) <= MOST_TOKENS or any(options.values()):
        return theirs(x, **options)
    if _from_context("moe_dp_real_rows") is not None:  # every rank's part of the batch has its own padding
        return theirs(x, **options)
    return method.current_runner().run_block(x, gate.router, _from_context("moe_num_token_non_padded"))


def _forward_with_shared(
    theirs: Any,
    method: Any,
    ours: BlockWithShared,
    reduce: Any,
    hidden_states: torch.Tensor,
    forward_batch: Any = None,
    defer_finalize: bool = False,
) -> Any:
    x = hidden_states
    is_theirs = torch.compiler.is_compiling() or defer_finalize or not ours.serves(x)
    if is_theirs or _from_context("moe_dp_real_rows") is not None:
        return theirs(x, forward_batch, defer_finalize)
    result = method.current_runner().run_with_shared(x, ours, _from_context("moe_num_token_non_padded"))
    return result if reduce is None else reduce(result)


def _from_context(name: str) -> torch.Tensor | None:
    get = getattr(get_forward_context(), name) if has_forward_context() else None
    return None if get is None else get()
