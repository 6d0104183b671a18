"""The order of gate and up rows in preshuffled MX weights."""

import enum

__all__ = ["GateMode"]


class GateMode(str, enum.Enum):  # noqa: UP042 - a StrEnum would print differently from AITER's
    SEPARATED = "separated"
    INTERLEAVE = "interleave"
    MOCK_GATE_ONLY = "mock_gate_only"
    GATE_ONLY = "gate_only"
