"""The row-major layout. The codes of gate and up alternate row by row; all else keeps its given order."""

from briskmoe.kernels.operands import PackedStack
from briskmoe.specs import Feature, StackSpec

NAME = "rows"


def accepts(spec: StackSpec, features: Feature) -> bool:
    return True


def folds_to_fp8(spec: StackSpec, plain: PackedStack) -> bool:
    return False


def pack(spec: StackSpec, plain: PackedStack) -> PackedStack:
    if not spec.gated:
        return plain
    return plain._replace(codes=plain.codes.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2))


def unpack(spec: StackSpec, packed: PackedStack) -> PackedStack:
    if not spec.gated:
        return packed
    return packed._replace(codes=packed.codes.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2))
