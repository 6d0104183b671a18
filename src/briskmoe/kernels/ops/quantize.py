"""Activations into the precision and column order that a GEMM reads."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.operands import Activations, Layer, Order
from briskmoe.kernels.ops.elements import (
    decode_e8m0,
    decode_fp8,
    encode_fp8,
    fp8_scale,
    largest_bits,
    mx_exponent,
    scale_groups,
    store_mxfp4,
    store_mxfp4_words,
)
from briskmoe.kernels.ops.slots import await_inputs
from briskmoe.kernels.runtime.launch import Kernel, launch, named
from briskmoe.specs import Plan, Target

_PROGRAMS_PER_SM = 8  # for expert-major input, whose programs loop over the rows that exist


@dataclass(frozen=True)
class _Conversion:
    columns: int
    precision: str
    mma_run: int
    source_group: int  # columns that share a scale of FP8 input
    is_fnuz: bool
    keeps_scale: bool
    dependent: bool
    via_fp16: bool
    beside_sort: bool = False

    @property
    def width(self) -> int:
        return min(int(triton.next_power_of_2(self.columns)), 8192)

    @property
    def height(self) -> int:
        return max(4096 // self.width, 1)


def empty_activations(
    like: torch.Tensor, rows: int, columns: int, precision: str, target: Target, groups: int = 1
) -> Activations:
    if precision == "a16":
        return Activations(like.new_empty((rows, columns), dtype=torch.bfloat16))
    if precision == "a8":
        scales = like.new_empty((rows, groups), dtype=torch.float32)
        return Activations(like.new_empty((rows, columns), dtype=target.fp8), scales)
    exponents = like.new_empty((rows, columns // 32), dtype=torch.uint8)
    return Activations(like.new_empty((rows, columns // 2), dtype=torch.uint8), exponents)


def _empty_like(source: Activations, precision: str, mma_run: int, target: Target) -> Activations:
    stored = "a8" if precision == "a4" and mma_run else precision  # see `store_mxfp4_words`
    return empty_activations(source.data, len(source.data), source.data.shape[1], stored, target)


def static_scales(layer: Layer, plan: Plan, target: Target) -> list[torch.Tensor | None]:
    """The static scale of each GEMM's input, where it has one and is rounded to FP8.

    Scales are calibrated for the weights' encoding. An e4m3fnuz code is worth half of the e4m3fn code with
    the same bits, so where the GPU has only the former, twice the scale gives the same values.
    """
    is_halved = (layer.spec.up.fp8, target.fp8) == (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    return [
        None if scale is None or stage.precision != "a8" else 2 * scale if is_halved else scale
        for scale, stage in zip((layer.input_scale, layer.intermediate_scale), plan.stages)
    ]


def prepare(
    source: Activations,
    precision: str,
    target: Target,
    fixed_scale: torch.Tensor | None = None,
    *,
    mma_run: int = 0,
    filled: torch.Tensor | None = None,
) -> Activations:
    """Rows from `filled[0]` on are skipped. The last launch must not have written that number.

    With `mma_run`, the columns come in the order of an MMA whose lanes have that many adjacent weights.
    """
    out = _empty_like(source, precision, mma_run, target)
    _launch(source, out, fixed_scale, filled, _conversion(source, precision, target, mma_run), target)
    return out


def prepare_beside_sort(
    sort: Callable[[], Order],
    source: Activations,
    precision: str,
    target: Target,
    fixed_scale: torch.Tensor | None,
    mma_run: int,
) -> tuple[Order, Activations]:
    """Launches `sort`, then `prepare`, which does not wait for it."""
    # Allocated first, so that the sort's wait covers this memory's last user, which may be another thread.
    out = _empty_like(source, precision, mma_run, target)
    order = sort()
    how = replace(_conversion(source, precision, target, mma_run), beside_sort=target.dependent_launch)
    _launch(source, out, fixed_scale, None, how, target)
    return order, out


def _launch(
    source: Activations,
    out: Activations,
    fixed_scale: torch.Tensor | None,
    filled: torch.Tensor | None,
    how: _Conversion,
    target: Target,
) -> None:
    (kernel, height), rows = _kernel(_convert, how, target), source.data.shape[0]
    fixed_scale = fixed_scale if how.precision == "a8" else None
    launch(kernel, (cdiv(rows, height), 1), _as_bytes(source), out, fixed_scale, rows, filled)


def _as_bytes(source: Activations) -> Activations:
    return source if source.scales is None else source._replace(data=source.data.view(torch.uint8))


def prepare_counted(
    source: Activations,
    counts: torch.Tensor,
    precision: str,
    target: Target,
    fixed_scale: torch.Tensor | None,
    mma_run: int,
) -> Activations:
    """As `prepare`, for the first `counts` rows of each expert. Scales are [E, capacity, G]."""
    rows, experts, scales = len(source.data), counts.shape[0], source.scales
    how = _conversion(source, precision, target, mma_run)
    kernel, height = _kernel(_convert_counted, how, target)
    out = _empty_like(source, precision, mma_run, target)
    source, strides = _as_bytes(source), (0, 0, 0) if scales is None else scales.stride()
    grid = min(cdiv(rows // experts, height), cdiv(_PROGRAMS_PER_SM * target.sm_count, experts)), experts
    launch(
        kernel,
        grid,
        source,
        out,
        fixed_scale if precision == "a8" else None,
        counts,
        rows // experts,
        *strides,
    )
    return out


def _conversion(source: Activations, precision: str, target: Target, mma_run: int) -> _Conversion:
    (x, scales), columns, dependent = source, source.data.shape[1], target.dependent_launch
    group = 0 if scales is None else columns // scales.shape[-1]
    traits = x.dtype == torch.float8_e4m3fnuz, group == columns and x.dtype == target.fp8
    return _Conversion(columns, precision, mma_run, group, *traits, dependent, target.arch == "sm_89")


@functools.cache
def _kernel(function: triton.JITFunction, how: _Conversion, target: Target) -> tuple[Kernel, int]:
    warps = 8 if how.width > 4096 else 4
    return Kernel(function, how, target, warps, aligned=("source.data", "out.data")), how.height


@triton.jit
def _read(source: Activations, rows: tl.tuple, first: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    row, is_row, first_scale, scale_step = rows
    column = first + tl.arange(0, C.width)[None, :]
    inside = is_row[:, None] & (column < C.columns)
    values = tl.load(source.data + row[:, None] * C.columns + column, inside, 0)
    if source.scales is not None:
        SPAN: tl.constexpr = min(C.source_group & -C.source_group, C.width)  # a power of two, unlike a group
        start = first + tl.arange(0, C.width // SPAN)[None, :] * SPAN
        address = source.scales + first_scale[:, None] + start // C.source_group * scale_step
        is_nan = values == 0x80 if C.is_fnuz else values & 0x7F == 0x7F
        values = tl.where(is_nan, float("nan"), decode_fp8(values, C.is_fnuz))
        values = scale_groups(values, tl.load(address, is_row[:, None] & (start < C.columns), 0.0))
    return values.to(tl.float32)


@triton.jit
def _in_mma_order(values: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A lane's adjacent weights meet these columns of the MMA."""
    RUN: tl.constexpr = C.mma_run
    if RUN == 32:  # nibbles in their given order decode as columns j and j + 4
        runs = tl.permute(tl.reshape(values, [values.numel // 128, 4, 4, 2, 4]), (0, 2, 4, 1, 3))
    else:
        runs = tl.reshape(values, [values.numel // (4 * RUN), 4, RUN // 2, 2])
        runs = tl.permute(runs, (0, 3, 1, 2)) if C.precision == "a8" else tl.permute(runs, (0, 2, 1, 3))
    return tl.reshape(runs, values.shape)


@triton.jit(repr=named("quantize"))
def _convert(
    source: Activations,
    out: Activations,
    fixed_scale: tl.tensor,
    rows: tl.tensor,
    filled: tl.tensor,
    C: tl.constexpr,
) -> None:
    if filled is not None:
        rows = tl.load(filled)
        if tl.program_id(0) * C.height >= tl.maximum(rows, 1):  # one program stays, to wait
            return
    if C.beside_sort:
        gdc_launch_dependents()
    else:
        await_inputs(C.dependent)
    row = (tl.program_id(0) * C.height + tl.arange(0, C.height)).to(tl.int64)
    GROUPS: tl.constexpr = C.columns // max(C.source_group, 1)
    _convert_rows(source, out, fixed_scale, (row, row < rows, row * GROUPS, 1), C)
    if C.beside_sort:
        # The next kernel waits for this one only, and needs the sort too.
        if tl.program_id(0) == tl.num_programs(0) - 1:
            gdc_wait()


@triton.jit(repr=named("quantize_batched"))
def _convert_counted(
    source: Activations,
    out: Activations,
    fixed_scale: tl.tensor,
    counts: tl.tensor,
    capacity: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    group_stride: tl.tensor,
    C: tl.constexpr,
) -> None:
    await_inputs(C.dependent)
    expert = tl.program_id(1).to(tl.int64)
    count = tl.minimum(tl.load(counts + expert), capacity)
    for first in range(tl.program_id(0) * C.height, count, tl.num_programs(0) * C.height):
        member = (first + tl.arange(0, C.height)).to(tl.int64)
        first_scale = expert * expert_stride + member * row_stride
        rows = (expert * capacity + member, member < count, first_scale, group_stride)
        _convert_rows(source, out, fixed_scale, rows, C)


@triton.jit
def _convert_rows(
    source: Activations, out: Activations, fixed_scale: tl.tensor, rows: tl.tuple, C: tl.constexpr
) -> None:
    """`rows` holds their numbers, their mask, where their scales start, and the step between scales."""
    HEIGHT: tl.constexpr = C.height
    WIDTH: tl.constexpr = C.width
    COLUMNS: tl.constexpr = C.columns
    row, is_row = rows[0], rows[1]
    TYPE: tl.constexpr = out.data.dtype.element_ty  # type: ignore[attr-defined]
    if C.precision == "a8":
        scale = tl.zeros([HEIGHT], tl.float32)
        if C.keeps_scale:
            scale = tl.load(source.scales + rows[2], is_row, 1.0)
            scale = tl.where(scale == 0, 1.0, scale)
        elif fixed_scale is not None:
            scale += tl.load(fixed_scale)
        else:
            for first in tl.static_range(0, COLUMNS, WIDTH):
                scale = tl.maximum(scale, tl.max(tl.abs(_read(source, rows, first, C)), 1))
            scale = fp8_scale(scale, TYPE)
        tl.store(out.scales + row, scale, is_row)
    elif C.precision == "a4" and C.mma_run:
        top = tl.full([HEIGHT], 1, tl.int32)
        for first in tl.static_range(0, COLUMNS, WIDTH):
            top = tl.maximum(top, mx_exponent(largest_bits(_read(source, rows, first, C), 1)))
        tl.store(out.scales + row, tl.where(top == 255, float("nan"), decode_e8m0(top)), is_row)
    for first in tl.static_range(0, COLUMNS, WIDTH):
        values = _read(source, rows, first, C)
        if C.precision == "a4" and C.mma_run:
            store_mxfp4_words(out, values, top, row, is_row, first, COLUMNS)
        elif C.precision == "a4":
            store_mxfp4(out, values, row, is_row, first, COLUMNS)
        else:
            values = encode_fp8(values, scale, TYPE, C.via_fp16) if C.precision == "a8" else values.to(TYPE)
            if C.mma_run:
                values = _in_mma_order(values, C)
            column = first + tl.arange(0, WIDTH)[None, :]
            tl.store(out.data + row[:, None] * COLUMNS + column, values, is_row[:, None] & (column < COLUMNS))
