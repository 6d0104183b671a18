"""The orders in which weights lie in memory. Every packed tensor has the experts as its first axis."""

from typing import Protocol

from briskmoe.kernels.layouts import fragments, mfma, row_major
from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import Feature, StackSpec


class Layout(Protocol):
    NAME: str

    def accepts(self, spec: StackSpec, features: Feature) -> bool: ...
    def pack(self, spec: StackSpec, plain: PackedStack) -> PackedStack: ...
    def unpack(self, spec: StackSpec, packed: PackedStack) -> PackedStack: ...
    def folds_to_fp8(self, spec: StackSpec, plain: PackedStack) -> bool: ...


_IN_ORDER: tuple[Layout, ...] = fragments, mfma, row_major  # a layer takes the first that accepts it
LAYOUTS = {layout.NAME: layout for layout in _IN_ORDER}
