"""A layer's weights, without their values."""

from dataclasses import dataclass, field

import torch

from briskmoe.activation import Activation
from briskmoe.checks.sizes import cdiv
from briskmoe.formats.format import Format


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Axis:
    """An index is written in digits of these sizes, highest first, and each digit has its stride."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def digits(self) -> int:
        return len(self.sizes)

    @property
    def span(self) -> int:
        return sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides))


@dataclass(frozen=True)
class Strides:
    """Of one tensor, in its items. A row is counted within its half: gate, or up."""

    dtype: str
    expert: int
    half: int
    row: Axis
    column: Axis


@dataclass(frozen=True)
class Addressing:
    """Where the items of a stack's tensors lie. Zero points lie as the group scales do."""

    codes: Strides  # a column is a byte if it holds two values
    row_scale: Strides | None
    group_scale: Strides | None  # by block of `group_rows` rows, and by group
    bias: Strides | None
    # If not 0, INT4 is two's complement, and each 8 nibbles are a transposed matrix with this many rows.
    nibble_rows: int = 0


@dataclass(frozen=True)
class StackSpec:
    """A packed stack of matrices. A weight is code × group scale × row scale."""

    format: Format
    element: str
    experts: int
    rows: int
    columns: int
    gated: bool
    layout: str  # its name in `kernels.layouts`
    group: int = 0  # columns that share a scale; 0 if the scale is constant along a row
    group_rows: int = 1  # rows that share a group's scale
    scale_dtype: str = ""  # of the group scales
    zero_points: bool = False
    bias_dtype: str = ""
    folds_to_fp8: bool = False  # the layout's FP8 GEMM can take these values
    addressing: Addressing | None = None  # of borrowed weights

    @property
    def where(self) -> Addressing:
        """`addressing`, or else that of the row-major layout."""

        def strides(rows: int, columns: int, alternate: bool = False) -> Strides:
            half, row = (columns, self.halves * columns) if alternate else (rows * columns, columns)
            axes = Axis((rows,), (row,)), Axis((columns,), (1,))
            return Strides("", self.halves * rows * columns, half, *axes)

        if self.addressing:
            return self.addressing
        codes = strides(self.outputs, self.columns // self.format.values_per_code, alternate=True)
        groups = cdiv(self.outputs, self.group_rows), cdiv(self.columns, self.group or self.columns)
        return Addressing(codes, strides(self.outputs, 1), strides(*groups), strides(self.outputs, 1))

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def is_borrowed(self) -> bool:
        return self.addressing is not None

    @property
    def must_scale_weights(self) -> bool:
        """Whether scaling an MMA's sum would not do: it mixes several groups, or they have zero points."""
        return self.zero_points or 0 < self.group < 32 or (self.is_borrowed and self.group > 0)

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
    stacks: tuple[StackSpec, ...]  # up and down, or the single matrix of a dense layer
    activation: Activation = field(default_factory=Activation)
    weight_on_input: bool = False
    static_scales: bool = False

    def __hash__(self) -> int:
        return self.stacks[0].rows * self.stacks[0].columns  # every call hashes it, so not all fields

    @property
    def up(self) -> StackSpec:
        return self.stacks[0]

    @property
    def down(self) -> StackSpec:
        return self.stacks[-1]

    @property
    def is_dense(self) -> bool:
        return len(self.stacks) == 1
