"""What kernels are compiled for: hashable descriptions that hold no tensors."""

from dataclasses import dataclass

import torch

from briskmoe.activation import Activation

ROWS = "rows"  # row-major, read by the portable kernels
FRAGMENTS = "fragments"  # tensor-core register order, read by the Hopper kernels

DIRECT = "direct"  # each slot reads its expert, straight from the ids
SMALL_BATCH = "small_batch"  # each distinct expert is read once; kernels find the groups themselves
GROUPED = "grouped"  # slots are sorted by expert first
PATHS = (DIRECT, SMALL_BATCH, GROUPED)

# The others, e2m1 and int4, come two to a byte.
ELEMENT_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
}

BUCKETS = tuple(1 << power for power in range(16))  # batches of one bucket share their kernels


def bucket_of(tokens: int) -> int:
    """The smallest bucket that holds `tokens`; the largest also serves longer batches."""
    return min(1 << max(tokens - 1, 0).bit_length(), BUCKETS[-1])


def bits_of(element: str) -> int:
    return 8 * ELEMENT_DTYPES[element].itemsize if element in ELEMENT_DTYPES else 4


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class StackSpec:
    """A packed stack of matrices. A weight is code × group scale × row scale."""

    format: str
    element: str  # bf16, fp16, e4m3fn, e4m3fnuz, e2m1 or int4
    experts: int
    rows: int
    columns: int
    gated: bool
    layout: str
    group: int = 0  # columns that share a scale; 0 if the scale is constant along a row
    group_rows: int = 1  # rows that share a group's scale
    scale_dtype: str = ""  # of the group scales
    zero_points: bool = False
    bias_dtype: str = ""
    folds_to_fp8: bool = False  # the layout's FP8 product can take these values

    @property
    def bits(self) -> int:
        return bits_of(self.element)

    @property
    def fp8(self) -> torch.dtype:
        """The encoding of FP8 activations that go with these weights."""
        return torch.float8_e4m3fnuz if self.element == "e4m3fnuz" else torch.float8_e4m3fn

    @property
    def outputs(self) -> int:
        """Columns of the result, after gate and up have been merged."""
        return self.rows // 2 if self.gated else self.rows


@dataclass(frozen=True)
class LayerSpec:
    up: StackSpec
    down: StackSpec
    activation: Activation
    weight_on_input: bool = False
    static_scales: bool = False

    def __hash__(self) -> int:
        return self.up.rows * self.up.columns + self.up.experts  # every call hashes it, so not all fields


@dataclass(frozen=True)
class Tile:
    """How one matrix product is cut into programs."""

    rows: int  # of the weights
    tokens: int
    depth: int  # columns of the weights in one step
    warps: int
    stages: int  # steps in flight
    split: int = 1  # ways in which the columns are divided

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.tokens}x{self.depth}w{self.warps}s{self.stages}k{self.split}"


PYTORCH_TILE = Tile(0, 0, 0, 0, 0)  # the product is left to torch._scaled_mm


@dataclass(frozen=True)
class Stage:
    precision: str  # of the activations that enter the product: a16, a8 or a4
    tile: Tile

    @property
    def name(self) -> str:
        return f"{self.precision}-{self.tile.name}"


@dataclass(frozen=True)
class Plan:
    """The kernels that serve a call. A dense product has no `down`."""

    path: str
    up: Stage
    down: Stage | None = None
    atomic: bool = False  # the down stage adds into the output, in no fixed order

    @property
    def name(self) -> str:
        """Identifies the plan in tuned tables."""
        stages = (stage.name for stage in (self.up, self.down) if stage)
        return "/".join([self.path, *stages, *["atomic"] * self.atomic])


@dataclass(frozen=True)
class Product:
    """One stage of a plan, as its kernel is compiled."""

    role: str  # up, down or dense
    stack: StackSpec
    path: str
    precision: str
    tile: Tile
    dependent: bool  # starts before the preceding kernel has ended
    top_k: int = 1
    capacity: int = 0  # slots that a small batch may have
    activation: Activation | None = None
    weighted: bool = False  # applies the routing weight
    input_group: int = 0  # columns that share the scale of FP8 activations; 0 for a whole row
    output_precision: str = "a16"
    band: int = 0  # rows of each expert that one launch multiplies; 0 for all


@dataclass(frozen=True)
class RoutingRule:
    """How logits become ids and weights.

    Groups are ranked by their best score, or with a correction bias by the sum of their best two.
    The bias decides the choice only; the weights are made from the scores without it.
    """

    top_k: int
    scoring: str = "softmax"  # or sigmoid
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0
    shared_experts: int = 0  # appended to every row as ids E, E + 1, ...
    shared_weight: float = 1.0
