"""Checks of the arguments that `fused_moe`, `linear` and `explain` share. They never read a value."""

import torch

from briskmoe.checks.arguments import (
    FLOATS,
    FP8,
    HALVES,
    INDICES,
    MAX_TOP_K,
    WIDTH_STEP,
    check_choice,
    check_flag,
    check_integer,
    check_shape,
    check_tensor,
    shape_error,
)
from briskmoe.formats.check import E8M0
from briskmoe.formats.format import PRECISIONS
from briskmoe.kernels.operands import Batch
from briskmoe.specs import GROUPED, PATHS, CallSpec, LayerSpec, bucket_of

PADDINGS = (torch.bool, torch.int32)
_USUAL_ROWS = 32  # of one expert, in a decode step
_GPU_INPUTS = (*HALVES, *FP8)
_CPU_INPUTS = (*FLOATS, *FP8)


def check_plan_options(precision: str | None, default: str, path: str | None) -> str:
    """Returns the precision of the call."""
    precision = default if precision is None else precision
    if precision not in PRECISIONS:
        check_choice("precision", precision, (*PRECISIONS, None))
    if path is not None:
        check_choice("path", path, (*PATHS, None))
    return precision


def check_order(deterministic: bool, batch_invariant: bool, path: str | None) -> None:
    if deterministic is True and batch_invariant is False:
        return
    check_flag("deterministic", deterministic)
    check_flag("batch_invariant", batch_invariant)
    if batch_invariant and not deterministic:
        raise ValueError("deterministic: got False with batch_invariant=True; expected True")
    if batch_invariant and path not in (None, GROUPED):
        raise ValueError(f"path: got {path!r} with batch_invariant=True; expected None or {GROUPED!r}")


def expected_bucket(expected_rows: int | None) -> int:
    """The bucket of a batched call. It only picks the tiles, so any counts are served."""
    return bucket_of(
        _USUAL_ROWS if expected_rows is None else check_integer("expected_rows", expected_rows, 0)
    )


def check_input(x: torch.Tensor, device: torch.device) -> None:
    is_usual = isinstance(x, torch.Tensor) and x.dtype in HALVES and x.layout is torch.strided
    if not is_usual:
        check_tensor("x", x, _GPU_INPUTS if device.type == "cuda" else _CPU_INPUTS)
    if x.device != device:
        raise ValueError(f"x: got a tensor on {x.device}; expected it on {device}, where the weights are")


def check_input_scale(x: torch.Tensor, x_scale: torch.Tensor | None) -> None:
    if x.dtype not in FP8:
        if x_scale is not None:
            raise ValueError(f"x_scale: got a scale for x of {x.dtype}; expected it only with FP8 x")
        return
    scale = check_tensor("x_scale", x_scale, (*FLOATS, *E8M0), x.device)
    rows, columns = x.shape[:-1], x.shape[-1]
    if scale.dim() < 2:
        fits = scale.numel() == 1 or scale.shape == rows
    else:
        groups = scale.shape[-1]
        fits = scale.shape[:-1] in (rows, (1,)) and groups > 0 and columns % (groups * WIDTH_STEP) == 0
    if not fits:
        leading = "".join(f"{size}, " for size in rows)
        expected = f"one value, or [{leading}G] for G equal groups of a multiple of {WIDTH_STEP} columns"
        raise shape_error("x_scale", scale, expected)


def check_output(x: torch.Tensor, out: torch.Tensor | None, columns: int) -> torch.dtype:
    """Returns the dtype of the result: that of `x`, or for FP8 `x` that of `out`, else bf16."""
    quantized = x.dtype in FP8
    if out is None:
        return torch.bfloat16 if quantized else x.dtype
    check_tensor("out", out, (HALVES if x.is_cuda else FLOATS) if quantized else (x.dtype,), x.device)
    shape = (*x.shape[:-1], columns)
    if out.shape != shape:
        raise shape_error("out", out, str(list(shape)))
    if not out.is_contiguous() and any(
        step == 0 and size > 1 for step, size in zip(out.stride(), shape, strict=True)
    ):
        raise ValueError(f"out: got strides {out.stride()}; expected memory of its own for each element")
    return out.dtype


def check_routing(batch: Batch, tokens: int, device: torch.device) -> None:
    _, weights, ids, _, _, expert_map, row_count, _ = batch
    check_tensor("weights", weights, FLOATS, device)
    shape = check_tensor("ids", ids, INDICES, device).shape
    if len(shape) != 2 or shape[0] != tokens or shape[1] > MAX_TOP_K:
        raise shape_error("ids", ids, f"[{tokens}, k] with k at most {MAX_TOP_K}")
    if weights.shape != shape:
        raise shape_error("weights", weights, f"{list(shape)}, like ids")
    check_expert_map(expert_map, device)
    if row_count is not None and check_tensor("row_count", row_count, INDICES, device).numel() != 1:
        raise shape_error("row_count", row_count, "one value")


def check_padding(padding: torch.Tensor | None, rows: torch.Tensor) -> None:
    if padding is not None:
        is_marks = check_tensor("padding", padding, PADDINGS, rows.device).dtype is torch.bool
        check_shape("padding", padding, *([rows.shape[:1]] if is_marks else [(), (1,)]))


def check_expert_map(expert_map: torch.Tensor | None, device: torch.device) -> None:
    if expert_map is not None:
        check_tensor("expert_map", expert_map, INDICES, device)
        if expert_map.dim() != 1 or expert_map.numel() == 0:
            raise shape_error("expert_map", expert_map, "one entry for each global expert")


def with_fp8_input(call: CallSpec, layer: LayerSpec, groups: int) -> CallSpec:
    """`call`, for FP8 x with `groups` scales in a row; unchanged for 0."""
    if groups and layer.up.columns % (WIDTH_STEP * groups):
        raise ValueError(
            f"x_scale_groups: got {groups}; "
            f"expected groups of the {layer.up.columns} columns that are a multiple of {WIDTH_STEP} wide"
        )
    return call._replace(x_dtype=layer.up.fp8, scale_groups=groups) if groups else call
