"""What the library knows of a number format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from briskmoe.checks.sizes import cdiv

PRECISIONS = ("a16", "a8", "a4")  # of the activations that enter a GEMM
# 4-bit elements come two to a byte.
ELEMENT_DTYPES = {
    "bf16": (torch.bfloat16,),
    "fp16": (torch.float16,),
    "e4m3fn": (torch.float8_e4m3fn,),
    "e4m3fnuz": (torch.float8_e4m3fnuz,),
    "e2m1": (torch.uint8, torch.float4_e2m1fn_x2),
    "int4": (torch.uint8,),
    "int8": (torch.int8,),
}
ELEMENT_BITS = {"bf16": 16, "fp16": 16, "e4m3fn": 8, "e4m3fnuz": 8, "e2m1": 4, "int4": 4, "int8": 8}


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A weight is its element × the scale of its matrix, row, block or group of columns."""

    name: str
    elements: tuple[str, ...]  # the first is the usual one
    scaling: Literal["none", "matrix", "row", "block", "group"]
    scale_dtypes: tuple[str, ...]  # the first is the usual one; uint8 holds E8M0
    # From [E, N, K] floats, a `Recipe` and whether they are gated, to the first tensors of a `WeightStack`.
    quantize: Callable[[torch.Tensor, Any, bool], tuple[torch.Tensor | None, ...]]
    options: tuple[str, ...] = ()  # the fields of `Recipe` that apply
    precisions: tuple[str, ...] = ("a16", "a8")
    group: int = 0  # the columns of a group or the side of a block; only a default if an option sets it
    has_global_scale: bool = False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        from briskmoe.formats.registry import format_named

        return format_named, (self.name,)

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.elements[0]]

    @property
    def values_per_code(self) -> int:
        return 2 if self.bits == 4 else 1

    @property
    def is_integer(self) -> bool:
        return self.elements[0].startswith("int")

    @property
    def is_mx(self) -> bool:
        return self.scale_dtypes == ("uint8",)

    @property
    def has_blocks(self) -> bool:
        return self.scaling == "block"

    @property
    def group_is_free(self) -> bool:
        return "group_size" in self.options or "block_size" in self.options

    @property
    def default_precision(self) -> str:
        return self.served_precision("a8") if self.bits == 8 else "a16"

    def served_precision(self, precision: str) -> str:
        """`precision`, raised to the lowest that this format's GEMMs can take."""
        return precision if precision in self.precisions else self.precisions[-1]

    def element_of(self, dtype: torch.dtype) -> str:
        for element in self.elements:
            if dtype in ELEMENT_DTYPES[element]:
                return element
        raise TypeError(f"codes: got dtype {dtype}; expected {' or '.join(self.elements)} for {self.name}")

    def scale_shape(self, rows: int, columns: int, gated: bool, group: int) -> tuple[int, ...]:
        """Of one matrix. Gate and up each start a block, and last blocks may be ragged."""
        halves = 2 if gated else 1
        if self.has_blocks:
            return halves * cdiv(rows // halves, group), cdiv(columns, group)
        return (halves,) if self.scaling == "matrix" else (rows, columns // group if group else 1)
