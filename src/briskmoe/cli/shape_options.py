"""The options with which tune, prebuild and info are told about layers."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from briskmoe.activation import NAMES, Activation
from briskmoe.checkpoints.shapes import read_shapes
from briskmoe.checks.arguments import MAX_WIDTH
from briskmoe.formats.format import PRECISIONS
from briskmoe.formats.registry import FORMATS
from briskmoe.integrations.engines.prebuilding import engine_shapes
from briskmoe.plans.shape import BLOCK, INVARIANT, MOE, Shape
from briskmoe.specs import BATCHED, BUCKETS, bucket_of
from briskmoe.tools.tuning.presets import HEADLINE, PRESETS
from briskmoe.tools.tuning.shape_list import MAX_TOKENS, ShapeList, read_shape_list

PRESET_SETS = {"headline": HEADLINE, "all": tuple(PRESETS)}


def whole_number(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 20 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"got {text[:40]!r}; expected a whole number from 1 to {most}")
        return int(text)

    return parse


def given_flags(args: argparse.Namespace, *names: str) -> str:
    return ", ".join("--" + name.replace("_", "-") for name in names if getattr(args, name))


def add_shape_options(parser: argparse.ArgumentParser, *, tokens: bool = True) -> None:
    add = parser.add_argument_group("layers").add_argument
    names = [*PRESETS, *PRESET_SETS]
    add_list = functools.partial(add, nargs="+", action="extend", default=[])
    add_list("--preset", choices=names, metavar="NAME", help=", ".join(names))
    add_list("--shapes", type=Path, metavar="FILE", help="shape lists or tuned tables, briskmoe's or AITER's")
    add("--config", type=Path, metavar="MODEL", help="a Hugging Face config.json, its folder or a Hub id")
    add("--tp", type=whole_number(1024), metavar="N", help="with --config: tensor-parallel size")
    add("--ep", type=whole_number(4096), metavar="N", help="with --config: expert-parallel size")
    add("--format", choices=FORMATS, metavar="FORMAT", help="in place of each layer's own")
    add("--activation", type=Activation, metavar="NAME", help=f"with --config: one of {', '.join(NAMES)}")
    add("--fuse-shared", action="store_true", help="with --config: shared experts are among the routed ones")
    add("--precision", nargs="+", choices=PRECISIONS, help="in place of each layer's own")
    add("--atomic", action="store_true", help="also cover calls with deterministic=False")
    if tokens:
        add(
            "--tokens",
            type=whole_number(MAX_TOKENS),
            nargs="+",
            metavar="N",
            help="only the buckets of these token counts (default: those of the shape list, else all 16)",
        )


def add_kind_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("other kinds of call").add_argument
    add("--batch-invariant", action="store_true", help="also cover calls with batch_invariant=True")
    add("--batched", action="store_true", help="also cover batched_moe(); its tokens are expected_rows")
    add(
        "--block",
        type=whole_number(MAX_WIDTH),
        nargs="?",
        const=0,
        metavar="I",
        help="also cover moe_block(), with a shared expert of this intermediate size",
    )


def shapes_from(args: argparse.Namespace, engine: str | None = None) -> dict[str, ShapeList]:
    """`named_shapes`, in the format, precisions and kinds of call that are asked for."""
    return {name: _overridden(shapes, args) for name, shapes in named_shapes(args, engine).items()}


def named_shapes(args: argparse.Namespace, engine: str | None = None) -> dict[str, ShapeList]:
    """The layers asked for, under the name of the preset or file that they came from.

    With `engine`, a config's layers are those that its plug-in would hold.
    """
    lists: dict[str, ShapeList] = {}
    for name in (name for given in args.preset for name in PRESET_SETS.get(given, [given])):
        for shape in PRESETS[name]:
            lists.setdefault(name, ShapeList()).add(shape)
    for path in args.shapes:
        found = read_shape_list(path)
        merged = lists.setdefault(path.stem, ShapeList())
        merged.unserved += found.unserved
        for shape, buckets in found.buckets.items():
            merged.add(shape, buckets)
    if args.config:
        read = functools.partial(engine_shapes, engine=engine) if engine else read_shapes
        shapes = read(
            args.config,
            tp=args.tp or 1,
            ep=args.ep or 1,
            fuse_shared=args.fuse_shared,
            format=args.format,
            activation=args.activation,
        )
        folder = (
            args.config.parent if args.config.suffix == ".json" and not args.config.is_dir() else args.config
        )
        for shape in shapes:
            lists.setdefault(f"{folder.resolve().name}-{shape.format}", ShapeList()).add(shape)
    elif stray := given_flags(args, "tp", "ep", "fuse_shared", "activation"):
        raise ValueError(f"{stray}: got it without --config; expected it only with that")
    return lists


def in_format(shape: Shape, format: str | None) -> Shape:
    if format in (None, shape.format):
        return shape
    usual = dict(precision="", group=0, element="", scale_dtype="", zero_points=False, static_scales=False)
    return replace(shape, format=format, **usual)  # type: ignore[arg-type]


def at_each_precision(shape: Shape, args: argparse.Namespace) -> list[Shape]:
    return [
        replace(shape, precision=precision, atomic=atomic)
        for precision in args.precision or [shape.precision]
        for atomic in ((False, True) if args.atomic and shape.kind == MOE else (shape.atomic,))
    ]


def _overridden(shapes: ShapeList, args: argparse.Namespace) -> ShapeList:
    result = ShapeList(unserved=shapes.unserved)
    asked = tuple(map(bucket_of, getattr(args, "tokens", None) or ()))
    for given, buckets in shapes.buckets.items():
        for shape in at_each_precision(in_format(given, args.format), args):
            result.add(shape, asked or buckets)
    for shape, buckets in [each for each in result.buckets.items() if each[0].kind == MOE]:
        if args.batch_invariant:
            result.add(shape.as_kind(INVARIANT), buckets)
        if args.block is not None:
            result.add(replace(shape, kind=BLOCK, shared=args.block), buckets)
        if args.batched:
            # Every expert gets a bucket's rows, so the largest buckets would not fit in memory.
            most = bucket_of(BUCKETS[-1] // shape.experts)
            result.add(shape.as_kind(BATCHED), asked or tuple(min(each, most) for each in buckets))
    return result
