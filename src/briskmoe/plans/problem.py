"""Everything that the choice of a plan depends on."""

from dataclasses import dataclass

from briskmoe.kernels.specs import LayerSpec, StackSpec


@dataclass(frozen=True)
class MoeProblem:
    layer: LayerSpec
    top_k: int
    bucket: int
    precision: str  # the lowest that the activations may be given
    path: str | None = None  # forced by the caller
    atomic: bool = False  # the caller allows sums in no fixed order


@dataclass(frozen=True)
class DenseProblem:
    stack: StackSpec
    bucket: int
    precision: str
    path: str | None = None
