"""Weights that were not packed into fragments: row-major, strided or shuffled.

A lane loads runs of 16 adjacent bytes, and a quad's lanes load four runs in a row. So a lane has other
columns than in a packed fragment, and the activations are read to match.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.layouts import strided
from briskmoe.kernels.nvidia import ptx
from briskmoe.kernels.nvidia.mma import limits
from briskmoe.kernels.operands import PackedStack
from briskmoe.kernels.ops.addressing import offset_of_column, offset_of_row, row_offsets
from briskmoe.specs import StackSpec

run_columns = gluon.constexpr_function(limits.run_columns)
run_distance = gluon.constexpr_function(limits.run_distance)


@gluon.constexpr_function
def first_column(stack: StackSpec, group: int) -> int:
    """Of the eight that lane 0 gives to the `group`-th 32 columns of a step's MMAs."""
    runs, within = divmod(8 * group, run_columns(stack))
    return 4 * run_columns(stack) * runs + within


@gluon.jit
def paired_like_weights(words: gl.tuple, G: gl.constexpr) -> gl.tuple:
    """Four pairs of activations at a time. Nibbles in their given order decode as columns j and j + 4."""
    if run_columns(G.stack) == 32:
        given, words = words, ()
        for at in gl.static_range(len(given)):
            low, high = given[at // 4 * 4 + at // 2 % 2], given[at // 4 * 4 + at // 2 % 2 + 2]
            words += (ptx.pick_bytes(low, high, 0x7632 if at % 2 else 0x5410),)
    return words


@gluon.constexpr_function
def _half_distance(stack: StackSpec, tensor: str, rows_apart: int) -> int:
    """In items, from a lane's row in the first half of a fragment to its row in the second."""
    strides, sharing = getattr(stack.where, tensor), stack.group_rows if tensor == "group_scale" else 1
    return strides.half if stack.gated else rows_apart // sharing * strides.row.strides[-1]


@gluon.constexpr_function
def _fills_sectors(stack: StackSpec, words: int, rows_apart: int) -> bool:
    """Whether a warp's load takes all of each 32 bytes that it touches. If not, L1 must keep the rest."""
    return words == 4 and (stack.layout != strided.SHUFFLED or rows_apart > 1)


@gluon.jit
def load_codes(
    stack: PackedStack,
    expert: gl.tensor,
    row: gl.tensor,
    step: gl.tuple,
    lane: gl.tensor,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
    ROWS_APART: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """Some of the words that a lane has in a step of each of its rows. The two rows' words alternate."""
    RUNS: gl.constexpr = G.stack.bits  # in a step
    AT_ONCE: gl.constexpr = min(COUNT, 4)
    # A load takes 64 bytes of each row. Memory gives a tenth less for such requests than for whole lines.
    HINT: gl.constexpr = ptx.ONCE_BY_LINES if _fills_sectors(G.stack, AT_ONCE, ROWS_APART) else ptx.CACHED
    start, words = step[0] * RUNS + lane % 4, ()
    upper = stack.codes + row_offsets(expert, row * G.stack.halves, "codes", G)
    rows = upper, upper + _half_distance(G.stack, "codes", ROWS_APART)
    for first in gl.static_range(FIRST, FIRST + COUNT, AT_ONCE):
        distance = step[1] * RUNS + first // 4 * 4
        if G.stack.columns % 128:
            distance = gl.minimum(distance, G.stack.columns // run_columns(G.stack) - 1 - start)
        halves = ()
        for half in gl.static_range(2):
            address = rows[half].to(gl.pointer_type(gl.int32)) + start * run_distance(G.stack)
            halves += (
                ptx.load_words(address + (distance * run_distance(G.stack) + first % 4), None, AT_ONCE, HINT),
            )
        for index in gl.static_range(AT_ONCE):
            words += (halves[0][index], halves[1][index])
    return words


@gluon.jit
def load_scales(
    stack: PackedStack,
    expert: gl.tensor,
    row: gl.tensor,
    step: gl.tuple,
    lane: gl.tensor,
    ROWS_APART: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """In a step, all of a lane's columns have one scale in each row."""
    group = step[0] + step[1]
    if G.stack.group < 128:
        group = gl.minimum(4 * group + lane % 4, G.stack.columns // 32 - 1)
    upper = stack.group_scale + row_offsets(expert, row * G.stack.halves, "group_scale", G)
    upper += offset_of_column(group, "group_scale", G)
    return gl.load(upper), gl.load(upper + _half_distance(G.stack, "group_scale", ROWS_APART))


@gluon.jit
def prefetch_rows(
    stack: PackedStack,
    row: gl.tensor,
    part: gl.tensor,
    lane: gl.tensor,
    ROWS_APART: gl.constexpr,
    G: gl.constexpr,
) -> None:
    """Brings the first round of a row-major fragment into L2. More would hold up the preceding kernel."""
    SIZE: gl.constexpr = min(G.stack.columns, 128 * G.tile.stages * G.tile.split_k) * G.stack.bits // 8
    is_mine = (lane // 4 % G.tile.split_k == part) & (lane % 4 < 2)
    offset = offset_of_row(row + lane % 2 * ROWS_APART, "codes", G)
    ptx.prefetch_bytes(stack.codes + offset, SIZE, is_mine)
