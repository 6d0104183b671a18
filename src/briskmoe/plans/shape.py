"""A layer described without its tensors, as presets, shape lists and tuned tables name it."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch

from briskmoe.activation import Activation
from briskmoe.checks.arguments import MAX_EXPERTS, MAX_TOP_K, MAX_WIDTH
from briskmoe.formats.format import PRECISIONS
from briskmoe.formats.registry import FORMATS
from briskmoe.specs import BATCHED, CallSpec, LayerSpec

MOE, DENSE, INVARIANT, BLOCK = "moe", "dense", "invariant", "block"
# Calls are told apart by their kind: an earlier release refuses a new kind, but would ignore a new column.
KINDS = (MOE, DENSE, INVARIANT, BATCHED, BLOCK)


class ShapeKey(NamedTuple):
    """What a tuned plan depends on. Layers that differ only in other ways share their rows."""

    kind: str
    format: str
    group: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    gated: bool
    precision: str
    atomic: bool
    expert_ranks: int
    shared: int


class ShapeError(ValueError):
    """One field of a `Shape` is wrong."""

    def __init__(self, field: str, got: object, expected: str) -> None:
        super().__init__(f"{field}: got {got!r}, expected {expected}")
        self.field, self.expected = field, expected


@dataclass(frozen=True)
class Shape:
    """One GPU's share of a layer. Empty fields take the format's usual value.

    A dense GEMM has `hidden` inputs (K) and `intermediate` outputs (N). The kinds INVARIANT, BATCHED
    and BLOCK are a MoE layer as `batch_invariant=True`, `batched_moe` and `moe_block` call it.
    """

    format: str
    hidden: int
    intermediate: int
    experts: int = 1
    top_k: int = 1
    precision: str = ""
    kind: str = MOE
    group: int = 0  # integer groups: columns to a scale; fp8_block: the side of a block
    gated: bool = True
    atomic: bool = False
    expert_ranks: int = 1  # that share the experts behind an expert map; `experts` counts the local ones
    shared: int = 0  # the intermediate size of a block's shared expert, which has the same format
    # The rest changes which kernels are compiled, but not which table rows apply.
    activation: Activation = dataclasses.field(default_factory=Activation)
    element: str = ""
    scale_dtype: str = ""
    bias_dtype: str = ""
    zero_points: bool = False
    weight_on_input: bool = False
    static_scales: bool = False
    dtype: str = "bfloat16"  # of the activations

    def __post_init__(self) -> None:
        self._require("format", tuple(FORMATS))
        usual = FORMATS[self.format]
        filled = {
            "precision": self.precision or usual.default_precision,
            "group": (self.group or usual.group) if usual.group_is_free else 0,
            "element": self.element or usual.elements[0],
            "scale_dtype": self.scale_dtype or usual.scale_dtypes[0],
            "gated": self.gated and self.kind != DENSE,
        }
        for field, value in filled.items():
            object.__setattr__(self, field, value)
        self._require("kind", KINDS)
        self._require("precision", PRECISIONS)
        self._require("element", usual.elements)
        self._require("scale_dtype", usual.scale_dtypes)
        self._require("bias_dtype", ("", "float32", "bfloat16", "float16"))
        self._require("dtype", ("bfloat16", "float16"))
        if self.zero_points and "zero_points" not in usual.options:
            raise ShapeError("zero_points", 1, f"0 for {self.format}")
        if self.atomic and self.kind in (INVARIANT, BATCHED):
            raise ShapeError("atomic", 1, f"0 for the kind {self.kind}")
        if not 0 <= self.shared <= MAX_WIDTH * (self.kind == BLOCK):
            raise ShapeError("shared", self.shared, f"0 to {MAX_WIDTH} for the kind {BLOCK}, else 0")
        is_routed = self.kind in (MOE, INVARIANT, BLOCK)
        limits = {
            "hidden": MAX_WIDTH,
            "intermediate": MAX_WIDTH,
            "experts": 1 if self.kind == DENSE else MAX_EXPERTS,
            "top_k": MAX_TOP_K if is_routed else 1,
            "expert_ranks": MAX_EXPERTS if is_routed else 1,
        }
        for field, most in limits.items():
            if not 1 <= getattr(self, field) <= most:
                raise ShapeError(field, getattr(self, field), f"1 to {most}")
        if not 0 <= self.group <= MAX_WIDTH:
            raise ShapeError("group", self.group, f"1 to {MAX_WIDTH}")

    def _require(self, field: str, allowed: tuple[str, ...]) -> None:
        if getattr(self, field) not in allowed:
            raise ShapeError(field, getattr(self, field), f"one of {', '.join(map(repr, allowed))}")

    @property
    def key(self) -> ShapeKey:
        return ShapeKey(*(getattr(self, field) for field in ShapeKey._fields))

    @property
    def shared_expert(self) -> "Shape | None":
        if not self.shared:
            return None
        alone = dict(experts=1, top_k=1, expert_ranks=1, shared=0, kind=MOE, weight_on_input=False)
        return dataclasses.replace(self, intermediate=self.shared, **alone)  # type: ignore[arg-type]

    def as_kind(self, kind: str) -> "Shape":
        """The same experts under another kind of call, without the fields that mean nothing there."""
        routing = (1, 1) if kind == BATCHED else (self.top_k, self.expert_ranks)
        return dataclasses.replace(self, kind=kind, atomic=False, top_k=routing[0], expert_ranks=routing[1])

    def call(self, bucket: int) -> CallSpec:
        """The plainest call of such a layer. `synthetic.call_of` adds what a block needs."""
        dtype, atomic = getattr(torch, self.dtype), self.atomic and self.kind in (MOE, BLOCK)
        call = CallSpec(bucket, self.top_k, dtype, out_dtype=dtype, precision=self.precision, atomic=atomic)
        call = call._replace(invariant=self.kind == INVARIANT, path=BATCHED if self.kind == BATCHED else None)
        mapped = call._replace(map_dtype=torch.int32, global_experts=self.expert_ranks * self.experts)
        return mapped if self.expert_ranks > 1 else call

    def __str__(self) -> str:
        format = f"{self.format}({self.group})" if self.group else self.format
        if self.kind == DENSE:
            return f"{format} dense N={self.intermediate} K={self.hidden} {self.precision}"
        sizes = f"H={self.hidden} I={self.intermediate} E={self.experts}"
        sizes += "" if self.kind == BATCHED else f" k={self.top_k}"
        notes = (
            [self.kind] * (self.kind != MOE)
            + ["ungated"] * (not self.gated)
            + ["atomic"] * self.atomic
            + [f"EP{self.expert_ranks}"] * (self.expert_ranks > 1)
            + [f"shared I={self.shared}"] * bool(self.shared)
        )
        return " ".join([format, sizes, self.precision, *notes])


def key_of(layer: LayerSpec, call: CallSpec) -> ShapeKey:
    """The key under which tables hold plans for this call."""
    stack = layer.up
    kind = BATCHED if call.path == BATCHED else INVARIANT if call.invariant else BLOCK if call.block else MOE
    shared = call.block.shared if call.block and kind == BLOCK else None
    group = stack.group if stack.format.group_is_free else 0
    sizes = (stack.columns, stack.outputs, stack.experts, call.top_k)
    return ShapeKey(
        DENSE if layer.is_dense else kind,
        stack.format.name,
        group,
        *sizes,
        stack.gated,
        call.precision,
        call.atomic,
        call.ranks(stack.experts),
        shared.down.columns if shared else 0,
    )
