"""The tensors that kernels work on."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from briskmoe.specs import BATCHED, BlockSpec, CallSpec, LayerSpec, bucket_of


class PackedStack(NamedTuple):
    """The tensors of one `StackSpec`. Its layout says how they are ordered."""

    codes: torch.Tensor
    row_scale: torch.Tensor | None
    group_scale: torch.Tensor | None
    zero_point: torch.Tensor | None
    bias: torch.Tensor | None  # [E, N], as given


WEIGHTS = "stack.codes", "stack.row_scale", "stack.group_scale", "stack.zero_point"  # packing aligns these


class Layer(NamedTuple):
    spec: LayerSpec
    stacks: tuple[PackedStack, ...]
    input_scale: torch.Tensor | None = None  # static activation scales, float32 [1]
    intermediate_scale: torch.Tensor | None = None

    @property
    def up(self) -> PackedStack:
        return self.stacks[0]

    @property
    def down(self) -> PackedStack:
        return self.stacks[-1]

    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        return sum(self.stacks, ()) + self[2:]  # type: ignore[arg-type, return-value]


class RouterTensors(NamedTuple):
    weight: torch.Tensor  # [E, H]
    bias: torch.Tensor | None  # [E], added to the scores for the choice
    logit_bias: torch.Tensor | None  # [E]
    shared_gate: torch.Tensor | None  # [H]
    padding: torch.Tensor | None = None  # of the call: bool [T], or the first row that pads as int32 [1]

    @classmethod
    def of_spec(cls, block: BlockSpec, hidden: int) -> "RouterTensors":
        """On the meta device."""
        sizes = [block.experts, hidden], [block.experts], [block.experts], [hidden], [1]
        pairs = zip(block.dtypes, sizes)
        return cls(*(dtype and torch.empty(size, dtype=dtype, device="meta") for dtype, size in pairs))  # type: ignore[arg-type]


class Block(NamedTuple):
    """Takes the place of a `Layer` in `moe_block`, whose kernels fill the batch's weights and ids."""

    experts: Layer
    router: RouterTensors
    shared: Layer | None

    @property
    def spec(self) -> LayerSpec:
        return self.experts.spec

    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        return self.experts.tensors() + self.router + (self.shared.tensors() if self.shared else ())


class SharedExpert(NamedTuple):
    """For a launcher that holds one."""

    layer: Layer
    gate: torch.Tensor | None  # float32 [T, 1], the factor of each result
    counters: torch.Tensor  # int32 [2], at 0


class Batch(NamedTuple):
    """One call's tensors. Kernels get them contiguous, with `x` and `out` aligned to 16 bytes."""

    x: torch.Tensor  # [T, H]: bf16, fp16, or FP8 with `x_scale`
    weights: Any  # [T, k] float32; None for a dense layer, as are the ids
    ids: Any  # [T, k] int32 or int64
    out: Any  # [T, H] bf16 or fp16; does not overlap the inputs
    x_scale: torch.Tensor | None = None  # float32 [T, G]; G divides H into equal groups
    expert_map: torch.Tensor | None = None  # int32 or int64 [global experts]
    row_count: torch.Tensor | None = None  # int32 [1]; later rows come out as zeros
    # int32 [E], in place of the routing. x and out are then [E × capacity, H], x_scale [E, capacity, G].
    counts: torch.Tensor | None = None

    def traits(self) -> tuple[Any, ...]:
        """The fields of a `CallSpec` that come from the tensors, with the tokens in place of their bucket."""
        x, _, ids, _, x_scale, expert_map, row_count, _ = self
        top_k, ids_dtype = (1, torch.int32) if ids is None else (ids.shape[1], ids.dtype)
        mapping = (None, 0) if expert_map is None else (expert_map.dtype, expert_map.shape[0])
        groups = 0 if x_scale is None else x_scale.shape[-1]
        return x.shape[0], top_k, x.dtype, ids_dtype, *mapping, row_count is not None, groups

    def spec(self, options: CallSpec) -> CallSpec:
        """`options`, with the traits filled in."""
        tokens, *others = self.traits()
        bucket = bucket_of(tokens) if self.counts is None else options.bucket
        return CallSpec._make((bucket, *others, *options[1 + len(others) :]))

    def routing(self, first_token: int = 0) -> "Routing":
        mapped = 0 if self.expert_map is None else self.expert_map.shape[0]
        return Routing(
            self.ids, self.weights, self.expert_map, self.row_count, self.ids.numel(), mapped, first_token
        )

    @classmethod
    def of_spec(cls, layer: LayerSpec, call: CallSpec, tokens: int) -> "Batch":
        """The inverse of `spec`, on the meta device."""

        def meta(exists: object, dtype: torch.dtype | None, *size: int) -> Any:
            return torch.empty(size, dtype=dtype, device="meta") if exists else None

        is_batched = call.path == BATCHED
        is_routed, rows = (
            not (layer.is_dense or is_batched),
            (layer.up.experts, tokens) if is_batched else (tokens,),
        )
        return cls(
            meta(True, call.x_dtype, math.prod(rows), layer.up.columns),
            meta(is_routed, torch.float32, tokens, call.top_k),
            meta(is_routed, call.ids_dtype, tokens, call.top_k),
            meta(True, call.out_dtype, math.prod(rows), layer.down.rows),
            meta(call.scale_groups, torch.float32, *rows, call.scale_groups),
            meta(call.map_dtype, call.map_dtype, call.global_experts),
            meta(call.row_count, torch.int32, 1),
            meta(is_batched, torch.int32, layer.up.experts),
        )


Launcher = Callable[..., None]  # of a `Layer` or a `Block`, and a `Batch` of at least one row

# From a tuple of all the fields, in half the time of `Batch(...)`. A short call makes two.
batch_of: Callable[[tuple[Any, ...]], Batch] = functools.partial(tuple.__new__, Batch)


class Routing(NamedTuple):
    """A slot is one choice of one token: number token × k + choice."""

    ids: torch.Tensor
    weights: torch.Tensor
    expert_map: torch.Tensor | None
    row_count: torch.Tensor | None
    slots: int
    mapped: int  # length of `expert_map`
    first_token: int  # of this chunk, in the batch that `row_count` counts


class Order(NamedTuple):
    """The slots that have an expert, sorted by it and cut into tiles."""

    slot_of: Any  # [position]; None for expert-major input, as are the two other tensors of the sort
    position_of: Any  # [slot]
    tiles: torch.Tensor  # [tile, 4]: expert, first position, slots, unused
    tile_count: torch.Tensor  # followed by the number of slots in them, and by a counter that is at 0
    counts: Any  # [block of slots, expert]: the sort's own, held while later kernels overlap it


class Activations(NamedTuple):
    """Rows of 16-bit values, of FP8 with float32 scales, or of MXFP4 with e8m0 scales."""

    data: torch.Tensor
    scales: torch.Tensor | None = None


def on_meta(operands: Any) -> Any:
    """The same nest of tuples, with each tensor's shape and dtype but none of its memory."""
    if isinstance(operands, tuple):
        return getattr(operands, "_make", tuple)(map(on_meta, operands))
    if not torch.is_tensor(operands):
        return operands
    return torch.empty(operands.shape, dtype=operands.dtype, device="meta")
