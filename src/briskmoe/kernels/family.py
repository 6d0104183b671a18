"""What a family of kernels offers. Nothing here imports Triton before `build`."""

from collections.abc import Callable, Hashable, Mapping
from typing import Protocol, runtime_checkable

import torch

from briskmoe.kernels.operands import Batch, Layer, PackedStack
from briskmoe.specs import CallSpec, LayerSpec, Plan, RoutingRule, StackSpec, Target

Schedule = Callable[[Layer, Batch], None]  # fills `batch.out`, which has at least one row

# The routed layer, a shared expert, a batch of 16-bit rows, the shared expert's factor for each row,
# and two int32 that the router sets to 0.
BlockSchedule = Callable[[Layer, Layer, Batch, torch.Tensor | None, torch.Tensor], None]

RouterGemm = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, Target], torch.Tensor]
TopK = Callable[..., None]


class Layout(Protocol):
    """An order of the weights in memory. Every packed tensor has the experts as its first axis."""

    NAME: str

    def accepts(self, spec: StackSpec, arch: str | None) -> bool: ...
    def pack(self, spec: StackSpec, plain: PackedStack) -> PackedStack: ...
    def unpack(self, spec: StackSpec, packed: PackedStack) -> PackedStack: ...
    def folds_to_fp8(self, spec: StackSpec, plain: PackedStack) -> bool: ...


class Family(Protocol):
    NAME: str
    SCHEDULES: Mapping[str, str]  # the path of each

    @property
    def layout(self) -> Layout: ...

    def why_not(self, layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> str | None:
        """Hard limits only. Users' tables may name any plan that passes, so these can only widen."""

    def candidates(self, layer: LayerSpec, call: CallSpec, target: Target) -> list[Plan]:
        """Suggestions on `call.path`, best first. None, for a layer that is another family's."""

    def ranked_paths(self, layer: LayerSpec, call: CallSpec) -> tuple[str, ...]:
        """For a MoE layer of this family, best first."""

    def arithmetic(self, plan: Plan) -> Hashable:
        """Plans for which this is equal give a row the same bits, in any batch."""

    def bytes_per_token(self, layer: LayerSpec, call: CallSpec, plan: Plan) -> int:
        """Of scratch memory, at most."""

    def build(self, layer: LayerSpec, call: CallSpec, plan: Plan, target: Target) -> Schedule: ...


@runtime_checkable
class BlockFamily(Protocol):
    """What a family adds if it has kernels of its own for `moe_block`."""

    def build_with_shared(
        self, layer: LayerSpec, shared: LayerSpec, call: CallSpec, plan: Plan, target: Target
    ) -> BlockSchedule | None:
        """The plan's launches with a shared expert in them, if it has such. They follow the router's."""

    def router_gemm(self, x: torch.Tensor, weight: torch.Tensor, target: Target) -> RouterGemm | None:
        """A faster `common.router_gemm.router_logits` for these operands, if it has one."""

    def top_k(self, rule: RoutingRule, experts: int, tokens: int, target: Target) -> TopK | None:
        """A faster `common.router.run_route` for this routing, if it has one."""
