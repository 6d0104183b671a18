"""A call, without its tensors' values."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from briskmoe.specs.layer import LayerSpec

DIRECT = "direct"  # each slot reads its expert, straight from the ids
SMALL_BATCH = "small_batch"  # each distinct expert is read once; kernels find the groups themselves
GROUPED = "grouped"  # slots are sorted by expert first
PATHS = (DIRECT, SMALL_BATCH, GROUPED)
BATCHED = "batched"  # the path of `batched_moe`, whose bucket counts the rows that one expert expects

BUCKETS = tuple(1 << power for power in range(16))  # batches of one bucket share their kernels


def bucket_of(tokens: int) -> int:
    """The smallest bucket that holds `tokens`; the largest also serves longer batches."""
    return BUCKETS[-1] if tokens > BUCKETS[-1] else 1 << (tokens - 1).bit_length() if tokens else 1


@dataclass(frozen=True)
class RoutingRule:
    """How logits become ids and weights.

    Groups are ranked by their best score, or with a correction bias by the sum of their best two.
    The bias decides the choice only; the weights are made from the scores without it.
    """

    top_k: int
    scoring: str = "softmax"  # or sigmoid, sqrtsoftplus
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0
    shared_experts: int = 0  # appended to every row as ids E, E + 1, ...
    shared_weight: float = 1.0


class BlockSpec(NamedTuple):
    """What `moe_block` adds to a call of its routed experts."""

    rule: RoutingRule
    experts: int  # that the router scores
    dtypes: tuple[torch.dtype | None, ...]  # of the `RouterTensors`
    shared: LayerSpec | None = None
    shared_precision: str = "a16"


class CallSpec(NamedTuple):
    """All that is fixed about a call. It keys planning, replay, warm-up and prebuilding."""

    # From the tensors.
    bucket: int = 1
    top_k: int = 1
    x_dtype: torch.dtype = torch.bfloat16
    ids_dtype: torch.dtype = torch.int32
    map_dtype: torch.dtype | None = None
    global_experts: int = 0  # the length of the expert map
    row_count: bool = False
    scale_groups: int = 0  # x is FP8, with this many scales in a row
    # From the options.
    out_dtype: torch.dtype = torch.bfloat16
    precision: str = "a16"  # the lowest that the activations may be given
    path: str | None = None  # forced by the caller
    atomic: bool = False  # the caller allows sums in no fixed order
    invariant: bool = False  # a row's bits may not depend on the batch
    block: BlockSpec | None = None

    @property
    def slots(self) -> int:
        return self.bucket * self.top_k

    def of_shared_expert(self) -> "CallSpec":
        """The call with which a block runs its shared expert apart."""
        assert self.block
        options = call_options(self.out_dtype, self.block.shared_precision, None, False, self.invariant)
        return options._replace(bucket=self.bucket, x_dtype=self.x_dtype)

    def ranks(self, experts: int) -> int:
        """How many ranks share the model's experts, if this one holds `experts`."""
        return max(round(self.global_experts / experts), 1)

    def slots_per_expert(self, experts: int) -> float:
        """On average. Under expert parallelism, most slots go to other ranks."""
        return self.bucket if self.path == BATCHED else self.slots / (experts * self.ranks(experts))


@functools.cache
def call_options(
    out_dtype: torch.dtype, precision: str, path: str | None, atomic: bool, invariant: bool
) -> CallSpec:
    """Cached, because every call makes one."""
    return CallSpec(out_dtype=out_dtype, precision=precision, path=path, atomic=atomic, invariant=invariant)
