"""The formats, and which of them share a property."""

FP8_FORMATS = ("fp8_tensor", "fp8_channel", "fp8_block", "mxfp8")
FP4_FORMATS = ("mxfp4", "nvfp4")
INT4_FORMATS = ("int4_group", "int4_channel")
MX_FORMATS = ("mxfp8", "mxfp4")
FORMATS = ("unquantized", *FP8_FORMATS, *FP4_FORMATS, *INT4_FORMATS)
# Their products can take FP8 activations.
A8_FORMATS = (*FP8_FORMATS, "mxfp4", *INT4_FORMATS)

PRECISIONS = ("a16", "a8", "a4")

MX_GROUP = 32
NVFP4_GROUP = 16
BLOCK_SIZES = (32, 64, 128)
DEFAULT_BLOCK = 128


def values_per_code(format: str) -> int:
    return 2 if format in (*FP4_FORMATS, *INT4_FORMATS) else 1


def default_precision(format: str) -> str:
    return "a8" if format in FP8_FORMATS else "a16"


def served_precision(format: str, precision: str) -> str:
    """`precision`, raised to the lowest that products of `format` can take."""
    if format not in A8_FORMATS:
        return "a16"
    return "a8" if precision == "a4" and format != "mxfp4" else precision
