"""An engine's shared expert inside the launches of `moe_block`, read from the engine's own MLP."""

from collections.abc import Iterable
from typing import Any

import torch

from briskmoe import Experts
from briskmoe.calls import dispatch, ops
from briskmoe.calls.block import block_spec, run_block
from briskmoe.calls.borrowed_linear import SCHEDULE
from briskmoe.integrations.engines.declining import NotServed, check_obstacles
from briskmoe.integrations.engines.dense import Borrowed, Read
from briskmoe.integrations.engines.routing import MOST_TOKENS, Gate
from briskmoe.kernels.operands import Block
from briskmoe.plans.choice import choose
from briskmoe.specs import BUCKETS, CallSpec, LayerSpec, Target, bucket_of
from briskmoe.warming import load_calls

SHORT_BUCKETS = [each for each in BUCKETS if each <= MOST_TOKENS]


def is_held(experts: LayerSpec, call: CallSpec, target: Target) -> bool:
    """Whether the routed experts' launches run the shared one. If not, the engine can overlap it."""
    block = choose(experts, call, target).plan.block
    return block is not None and block.shared is None


def check_plain(mlp: Any, known: Iterable[str]) -> None:
    """`known` names the classes whose `forward` is down(act_fn(gate_up(x)))."""
    if type(mlp).forward.__qualname__.removesuffix(".forward") not in known:
        raise NotServed(f"it is a {type(mlp).__name__}")
    up, down = mlp.gate_up_proj, mlp.down_proj
    check_obstacles(
        {
            f"its activation is a {type(mlp.act_fn).__name__}": type(mlp.act_fn).__name__ != "SiluAndMul",
            "its gate and up are apart": up is None,
            "it has a bias": any(each is not None and each.bias is not None for each in (up, down)),
            "it sums over ranks itself": down.reduce_results,
        }
    )


class BlockWithShared:
    """Gives shared + routed, before any sum over ranks. `gate` has the shared expert's gate and any scale."""

    def __init__(self, gate: Gate, experts: Experts, mlp: Any, read: Read) -> None:
        self._gate, self._experts = gate, experts
        self._shared = Borrowed(read, mlp.gate_up_proj, mlp.down_proj)
        self._buckets = SHORT_BUCKETS
        if self._shared.layer().spec.up.columns != experts.hidden_size:
            raise NotServed("it has other inputs than the routed experts")

    def warm_up(self, dtype: torch.dtype, expert_map: torch.Tensor | None, padding: torch.dtype) -> None:
        """Also settles which batches it serves."""
        experts, device = self._experts._layer, self._experts.device
        block, options = self._call(dtype, None)
        assert block.shared and options.block
        if (target := dispatch.target_for(device)) is None:
            return
        if reason := SCHEDULE.why_not_weights(block.shared.spec):
            raise NotServed(f"{SCHEDULE.name} cannot read it: {reason}")
        call = options._replace(x_dtype=dtype, top_k=options.block.rule.top_k)
        if expert_map is not None:
            call = call._replace(map_dtype=expert_map.dtype, global_experts=len(expert_map))
        calls = [call._replace(bucket=bucket) for bucket in SHORT_BUCKETS]
        held = tuple(each for each in calls if is_held(experts.spec, each, target))
        if not held:
            raise NotServed("the routed experts' kernels cannot hold it")
        self._buckets = [each.bucket for each in held]
        self._gate.warm_up(dtype, padding)
        load_calls(experts, block.shared, held, device)

    def serves(self, x: torch.Tensor) -> bool:
        return len(x) > 0 and bucket_of(len(x)) in self._buckets

    def __call__(
        self,
        x: torch.Tensor,
        expert_map: torch.Tensor | None,
        padding: torch.Tensor | None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return run_block(x, *self._call(x.dtype, padding), expert_map, out)[0]

    def _call(self, dtype: torch.dtype, padding: torch.Tensor | None) -> tuple[Block, CallSpec]:
        router, shared = self._gate.router, self._shared.layer()
        tensors = router._tensors(padding)
        spec = block_spec(tensors, ops.rule_from(router._rule), shared.spec, "a16")
        options = CallSpec(out_dtype=dtype, precision=self._experts.precision, block=spec)
        return Block(self._experts._layer, tensors, shared), options
