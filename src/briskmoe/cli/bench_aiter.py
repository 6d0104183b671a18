"""The flags of AITER's test_moe_2stage.py, as layers to time."""

import argparse
import itertools
from dataclasses import replace
from typing import Any

import torch

from briskmoe.activation import Activation
from briskmoe.plans.shape import Shape

TOKENS = (1, 3, 5, 16, 32, 64, 128, 256, 1024, 4096, 8192, 163840)
_SCHEMES = (
    ("unquantized", "a16"),
    ("fp8_tensor", "a8"),
    ("fp8_channel", "a8"),
    ("int4_channel", "a8"),
    ("mxfp4", "a4"),
    ("fp8_block", "a8"),
    ("mxfp4", "a16"),
    ("mxfp4", "a8"),
    ("int4_group", "a16"),
    ("mxfp8", "a8"),
)
_WITH_BIASES = (6, 7)
_FORCED_ACTIVATION = {6: "swiglu", 8: "silu"}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_WITHOUT_EFFECT = {
    "preshuffle": "-p changes nothing: this times packed weights, and benchmarks/calls.py the drop-in",
    "padding": "-hip changes nothing: padding is multiplied like other weights, so give -dim without it",
    "ref_dtype": "--ref-dtype changes nothing: the reference is always float32",
}


def _pair(text: str) -> tuple[int, int]:
    parts = [part.strip() for part in text.strip("() ").split(",")]
    if len(parts) != 2 or not all(part.isascii() and part.isdigit() and len(part) < 20 for part in parts):
        raise argparse.ArgumentTypeError(f"got {text[:40]!r}; expected two whole numbers, such as 4096,128")
    return int(parts[0]), int(parts[1])


def _truth(text: str) -> bool:
    yes, no = ("t", "true", "y", "yes", "1"), ("f", "false", "n", "no", "0")
    if text.lower() not in yes + no:
        raise argparse.ArgumentTypeError(f"got {text[:40]!r}; expected t or f")
    return text.lower() in yes


def add_aiter_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("AITER's test_moe_2stage.py (with -t, -e and -k above)")
    names: list[str] = []
    parser.set_defaults(aiter_options=names)

    def add(*flags: str, **options: Any) -> None:
        names.append(group.add_argument(*flags, default=None, **options).dest)

    schemes = ", ".join(f"{number} {' '.join(scheme)}" for number, scheme in enumerate(_SCHEMES))
    add("-q", dest="schemes", type=int, nargs="+", choices=range(len(_SCHEMES)), metavar="N", help=schemes)
    add("-dim", dest="sizes", type=_pair, nargs="+", metavar="H,I", help="default: 7168,256")
    add("-d", dest="dtypes", nargs="+", choices=_DTYPES, help="of the activations")
    add("-a", dest="activations", type=str.lower, nargs="+", choices=("silu", "gelu", "swiglu", "situv2"))
    add("-s", dest="weight_on_input", type=_truth, nargs="+", metavar="t|f", help="doweight_stage1")
    add("-sl", "--swiglu-limit", type=float, metavar="L", help="the clamp; 0 means unset")
    add("--beta", type=float, help="for situv2")
    add("--linear-beta", type=float, help="for situv2")
    add("-p", dest="preshuffle", type=_truth, nargs="+", metavar="t|f", help="accepted; no effect")
    add("-hip", dest="padding", type=_pair, nargs="+", metavar="H,I", help="accepted; no effect")
    add("--ref-dtype", choices=("bf16", "fp32"), help="accepted; the reference is float32")
    add("--no-flydsl-csv", action="store_true", help="accepted; tables are timed only with --shapes")
    add("--no-legacy", action="store_true", help=argparse.SUPPRESS)
    add("--csv-filter", help=argparse.SUPPRESS)


def uses_aiter_flags(args: argparse.Namespace) -> bool:
    return any(getattr(args, name) is not None for name in args.aiter_options)


def notes_on(args: argparse.Namespace) -> list[str]:
    return [note for name, note in _WITHOUT_EFFECT.items() if getattr(args, name) is not None]


def aiter_shapes(args: argparse.Namespace, fp8: torch.dtype | None) -> list[tuple[str, Shape]]:
    """Every combination of the flags, with AITER's defaults. FP8 weights take the device's encoding."""
    if args.no_legacy or args.csv_filter is not None:
        raise ValueError(
            "--no-legacy, --csv-filter: these select rows of AITER's tables; expected --shapes FILE"
        )
    betas = {name: value for name in ("beta", "linear_beta") if (value := getattr(args, name)) is not None}
    if betas and "situv2" not in (args.activations or ()):
        raise ValueError("--beta, --linear-beta: got one without -a situv2; expected them only with that")
    shapes = []
    for scheme, (hidden, intermediate), dtype, name, weight_on_input in itertools.product(
        args.schemes or range(len(_SCHEMES)),
        args.sizes or [(7168, 256)],
        args.dtypes or ["bf16"],
        args.activations or ["silu"],
        args.weight_on_input or [False],
    ):
        format, precision = _SCHEMES[scheme]
        if not (scheme == 6 and name == "situv2"):
            name = _FORCED_ACTIVATION.get(scheme, name)
        shape = Shape(
            *(format, hidden, intermediate, 257, 9, precision),
            activation=Activation(name, args.swiglu_limit or None, **(betas if name == "situv2" else {})),
            bias_dtype="float32" if scheme in _WITH_BIASES and name != "situv2" else "",
            weight_on_input=weight_on_input,
            dtype=_DTYPES[dtype],
        )
        if format == "unquantized":
            shape = replace(shape, element=dtype)
        elif format.startswith("fp8") and fp8 == torch.float8_e4m3fnuz:
            shape = replace(shape, element="e4m3fnuz")
        shapes.append((f"-q {scheme} -a {name} -d {dtype}" + " -s t" * weight_on_input, shape))
    return list(dict.fromkeys(shapes))
