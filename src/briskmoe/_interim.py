"""TEMPORARY: lets the CPU path run until kernels.packing and plans.candidates exist."""

import dataclasses
import importlib.util
import sys
import types

from briskmoe import kernels
from briskmoe.formats.stack import WeightStack
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.specs import StackSpec


def pack(s, layout, bias=None, device=None):
    four = s.codes.element_size() == 1 and not s.codes.is_floating_point()
    e, n, k = s.codes.shape
    element = str(s.codes.dtype).rpartition("_")[2]
    spec = StackSpec(s.format, element, e, n, k * (1 + four), s.gated, layout, s.block)
    row, group = (s.scale, None) if s.format == "fp8_tensor" else (s.global_scale, s.scale)
    if row is not None:
        row = row.float().expand(e, 1 + s.gated)
    parts = s.codes, row, group, s.zero_point, bias
    return spec, PackedStack(*(t if t is None else t.to(device, copy=True).contiguous() for t in parts))


def unpack(spec, packed, experts=slice(None)):
    codes, row, group, zero, _ = (t if t is None else t[experts] for t in packed)
    if spec.format == "fp8_tensor":
        row, group = None, row
    return WeightStack(spec.format, codes, group, zero, row, spec.group, spec.gated)


if not importlib.util.find_spec("briskmoe.kernels.packing"):
    kernels.packing = sys.modules["briskmoe.kernels.packing"] = types.ModuleType("packing")
    vars(kernels.packing).update(pack=pack, unpack=unpack, layout_for=lambda stack, arch: "rows")
if not importlib.util.find_spec("briskmoe.plans.candidates"):
    sys.modules["briskmoe.plans.candidates"] = types.SimpleNamespace(candidates=lambda *_: ())
