"""The producer's copies of borrowed weights, which may lie in any order of aligned runs of 16 bytes.

A lane gets the columns that `mma/in_place.py` gives it. So a unit of a fragment holds runs of only one half,
and the first half's units come first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.nvidia.dequantize import late_scale
from briskmoe.kernels.nvidia.mma.in_place import run_distance
from briskmoe.kernels.nvidia.registers import index_along
from briskmoe.kernels.nvidia.work_tile import WorkTile
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.ops.addressing import offset_of_column, offset_of_row, row_offsets
from briskmoe.kernels.runtime.gluon_names import load_gathered
from briskmoe.specs import Gemm


@gluon.constexpr_function
def _codes_layout(units: int, gemm: Gemm) -> gl.BlockedLayout:
    """A warp takes whole sectors: adjacent runs of a row, and for shuffled weights also adjacent rows."""
    at_once = 2 if gemm.stack.gated else units
    return gl.BlockedLayout([1, 1, 4], [4 // at_once, at_once, 8], [1, 1, 4], [2, 1, 0])


@gluon.constexpr_function
def _scales_layout(groups: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 1], [2, 8 // groups, 2 * groups], [4 // groups, groups, 1], [2, 1, 0])


@gluon.jit
def _rows_of(
    tile: WorkTile, frag: gl.tensor, g: gl.tensor, half: gl.tensor, TENSOR: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """Their offsets, as a sum whose last term is a constant, and which of them exist."""
    first, strip = G.tile.block_n * tile.block, frag // 2 * 32
    own = row_offsets(tile.expert, first + 4 * g + frag % 2 * 2 + half, TENSOR, G)
    return own, offset_of_row(strip, TENSOR, G), strip < G.stack.rows - first


@gluon.jit
def copy_codes(
    into: gl.shared_memory_descriptor, stack: PackedStack, tile: WorkTile, step: gl.tensor, G: gl.constexpr
) -> None:
    UNITS: gl.constexpr = into.shape[1]
    LAYOUT: gl.constexpr = _codes_layout(UNITS, G)
    frag, unit, word = index_along(0, 16, LAYOUT), index_along(1, UNITS, LAYOUT), index_along(2, 128, LAYOUT)
    own, strip, exists = _rows_of(tile, frag, word // 16, unit // (UNITS // 2), "codes", G)
    run = (step * (UNITS // 2) + unit % (UNITS // 2)) * 4 + word // 4 % 4
    start = (stack.codes + own).to(gl.pointer_type(gl.int32)) + run * run_distance(G.stack)
    address = start + strip // (2 if G.stack.bits == 16 else 4) + word % 4
    address = gl.max_contiguous(gl.multiple_of(address, [16, 16, 16]), [1, 1, 4])
    load_gathered(into, address, exists if G.stack.rows % G.tile.block_n else None)


@gluon.jit
def load_scales(stack: PackedStack, tile: WorkTile, step: gl.tensor, G: gl.constexpr) -> gl.tensor:
    """As float32 [fragment, g, (group, half)]. Most types are too small for `cp.async`."""
    GROUPS: gl.constexpr = 128 // G.stack.group
    LAYOUT: gl.constexpr = _scales_layout(GROUPS)
    frag, g, item = index_along(0, 16, LAYOUT), index_along(1, 8, LAYOUT), index_along(2, 2 * GROUPS, LAYOUT)
    own, strip, exists = _rows_of(tile, frag, g, item % 2, "group_scale", G)
    column = offset_of_column(step * GROUPS + item // 2, "group_scale", G)
    return late_scale(gl.load(stack.group_scale + own + column + strip, exists, 0))
