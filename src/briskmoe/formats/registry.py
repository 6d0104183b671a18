"""Every format. docs/formats.md gives their tensors."""

from collections.abc import Callable

from briskmoe.checks.arguments import check_choice, either
from briskmoe.formats import groups
from briskmoe.formats.format import PRECISIONS, Format

_FP8, _FLOATS = ("e4m3fn", "e4m3fnuz"), ("float32", "bfloat16", "float16")

# fmt: off
FORMATS = {format.name: format for format in (
    Format("unquantized", ("bf16", "fp16"), "none", ("",), lambda w, how, gated: (w,), precisions=("a16",)),
    Format("fp8_tensor", _FP8, "matrix", _FLOATS,
           lambda w, how, gated: groups.quantize_fp8_matrices(w, how.fp8), ("fp8_dtype",)),
    Format("fp8_channel", _FP8, "row", _FLOATS,
           lambda w, how, gated: groups.quantize_fp8(w, how.fp8), ("fp8_dtype",)),
    Format("fp8_block", _FP8, "block", (*_FLOATS, "uint8"),
           lambda w, how, gated: groups.quantize_fp8_blocks(w.float(), how.fp8, how.block, gated),
           ("fp8_dtype", "block_size"), group=groups.DEFAULT_BLOCK),
    Format("mxfp8", _FP8, "group", ("uint8",),
           lambda w, how, gated: groups.quantize_mxfp8(w, how.fp8, how.scale_rounding or "up"),
           ("fp8_dtype", "scale_rounding"), group=groups.MX_GROUP),
    Format("mxfp4", ("e2m1",), "group", ("uint8",),
           lambda w, how, gated: groups.quantize_mxfp4(w, how.scale_rounding or "up"),
           ("scale_rounding",), PRECISIONS, groups.MX_GROUP),
    Format("nvfp4", ("e2m1",), "group", ("float8_e4m3fn",), lambda w, how, gated: groups.quantize_nvfp4(w),
           precisions=("a16",), group=groups.NVFP4_GROUP, has_global_scale=True),
    Format("int4_group", ("int4",), "group", ("bfloat16", "float16", "float32"),
           lambda w, how, gated: groups.quantize_int4_groups(w, how.group_size or 32, how.zero_points),
           ("group_size", "zero_points"), group=32),
    Format("int4_channel", ("int4",), "row", _FLOATS,
           lambda w, how, gated: groups.quantize_int4_rows(w, how.truncate), ("truncate",)),
    Format("int8_group", ("int8",), "group", ("bfloat16", "float16", "float32"),
           lambda w, how, gated: groups.quantize_int8(w, how.group_size or 32, how.zero_points),
           ("group_size", "zero_points"), ("a16",), group=32),
    Format("int8_channel", ("int8",), "row", _FLOATS,
           lambda w, how, gated: groups.quantize_int8(w.float()), precisions=("a16",)),
)}
# fmt: on
LINEAR_FORMATS = ("fp8_channel", "fp8_block")


def format_named(name: str) -> Format:
    check_choice("format", name, FORMATS)
    return FORMATS[name]


def check_applies(name: str, given: bool, format: Format, applies: Callable[[Format], object]) -> None:
    """Refuses an option that would otherwise be dropped."""
    if given and not applies(format):
        formats = either([each for each in FORMATS.values() if applies(each)])
        raise ValueError(f"{name}: got it with format {format}; expected it only with {formats}")
