"""AITER's integer enums. Unlike an IntEnum, they print as its tables spell them: `QuantType.per_Token`."""

import enum

__all__ = ["ActivationType", "QuantType"]


class QuantType(int, enum.Enum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


class ActivationType(int, enum.Enum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3
    Relu2 = 5
