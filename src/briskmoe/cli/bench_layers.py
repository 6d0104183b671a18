"""Which layers `briskmoe bench` times, and at which token counts."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.layer import read_layer
from briskmoe.checkpoints.sources import open_source
from briskmoe.cli import bench_aiter
from briskmoe.cli.shape_options import (
    add_shape_options,
    at_each_precision,
    given_flags,
    in_format,
    named_shapes,
    whole_number,
)
from briskmoe.cli.terminal import printable
from briskmoe.experts import Experts
from briskmoe.formats.registry import FORMATS
from briskmoe.linear import LinearWeight
from briskmoe.plans.shape import DENSE, MAX_EXPERTS, MAX_TOP_K, MAX_WIDTH, MOE, Shape
from briskmoe.specs import BUCKETS
from briskmoe.tools.synthetic import random_weights
from briskmoe.tools.tuning.presets import PRESETS
from briskmoe.tools.tuning.shape_list import MAX_TOKENS

DEFAULT_PRESET = "qwen3.5-fp8"
GPU_TOKENS = (1, 2, 4, 8, 16, 32, 128, 512, 2048, 8192)
CPU_TOKENS = (1, 4, 16)
_SIZES = ("hidden", "intermediate", "experts", "top_k")


@dataclass(frozen=True)
class Subject:
    name: str
    shape: Shape
    tokens: Sequence[int]
    make_weights: Callable[[], Experts | LinearWeight]


def add_layer_options(parser: argparse.ArgumentParser) -> None:
    add_shape_options(parser, tokens=False)
    title = f"sizes (these and --format replace those of the layers above, or of {DEFAULT_PRESET})"
    add = parser.add_argument_group(title).add_argument
    add("-t", "--tokens", type=whole_number(MAX_TOKENS), nargs="+", metavar="N")
    add("--hidden", type=whole_number(MAX_WIDTH), metavar="H")
    add("--intermediate", type=whole_number(MAX_WIDTH), metavar="I")
    add("-e", "--experts", type=whole_number(MAX_EXPERTS), metavar="E")
    add("-k", "--top-k", type=whole_number(MAX_TOP_K), metavar="K")
    add("--dense", type=whole_number(MAX_WIDTH), nargs=2, metavar=("N", "K"), help="time `linear` instead")
    add = parser.add_argument_group("a layer of a real model").add_argument
    add("--checkpoint", metavar="SOURCE", help="a folder or a Hub id; --tp and --ep take rank 0's shard")
    add("--layer", type=int, metavar="N", help="with --checkpoint (default: the first that has experts)")
    add("--revision", metavar="NAME", help="with a Hub id: a branch, tag or commit")
    bench_aiter.add_aiter_options(parser)


def subjects_from(args: argparse.Namespace, device: torch.device, fp8: torch.dtype | None) -> list[Subject]:
    is_aiter = bench_aiter.uses_aiter_flags(args)
    is_listed = bool(args.preset or args.shapes or args.config)
    if sum(map(bool, (is_aiter, is_listed, args.checkpoint is not None, args.dense))) > 1:
        raise ValueError(
            "got layers in several ways; expected one of: --preset, --shapes and --config; "
            "--checkpoint; --dense; AITER's flags"
        )
    usual = CPU_TOKENS if device.type == "cpu" else bench_aiter.TOKENS if is_aiter else GPU_TOKENS
    if args.checkpoint is not None:
        return _checkpoint_subjects(args, device, args.tokens or usual)
    for option in ("layer", "revision"):
        if getattr(args, option) is not None:
            raise ValueError(f"--{option}: got it without --checkpoint; expected both")

    found = _listed(args, usual)
    if is_aiter:
        found = [(name, shape, usual) for name, shape in bench_aiter.aiter_shapes(args, fp8)]
    elif args.dense:
        outputs, inputs = args.dense
        found = [("linear", Shape("fp8_channel", inputs, outputs, kind=DENSE), usual)]
    elif not is_listed:
        found = [(DEFAULT_PRESET, PRESETS[DEFAULT_PRESET][0], usual)]
    subjects = {}
    for name, given, tokens in found:
        sized = _resized(given, args)
        name = name if sized == given or is_aiter or args.dense else f"{name}, changed"
        for shape in at_each_precision(sized, args):
            _check_memory(shape, max(args.tokens or tokens), device)
            make = functools.partial(random_weights, shape, device)
            subjects[name, shape] = Subject(name, shape, args.tokens or tokens, make)
    return list(subjects.values())


def _listed(args: argparse.Namespace, usual: Sequence[int]) -> list[tuple[str, Shape, Sequence[int]]]:
    found: list[tuple[str, Shape, Sequence[int]]] = []
    for name, shapes in named_shapes(args).items():
        if shapes.unserved and not shapes.buckets:
            raise ValueError(
                f"{name}: no format serves {len(shapes.unserved)} of its rows: {shapes.unserved[0]}"
            )
        for line in shapes.unserved:
            print(printable(f"skipping {line}"), file=sys.stderr)
        timed = {shape: each for shape, each in shapes.buckets.items() if shape.kind in (MOE, DENSE)}
        if not timed:
            raise ValueError(f"{name}: got no row of the kinds that bench times; expected {MOE} or {DENSE}")
        for shape, buckets in timed.items():
            found.append((name, shape, usual if buckets == set(BUCKETS) else sorted(buckets)))
    return found


def _resized(shape: Shape, args: argparse.Namespace) -> Shape:
    shape = replace(shape, **{size: getattr(args, size) for size in _SIZES if getattr(args, size)})
    shape = in_format(shape, args.format)
    if shape.top_k > (experts := shape.experts * shape.expert_ranks):
        raise ValueError(f"--top-k: got {shape.top_k}; expected at most the {experts} experts")
    return shape


def _check_memory(shape: Shape, tokens: int, device: torch.device) -> None:
    """Refuses sizes that are sure not to fit: on a CPU they would get the process killed."""
    matrices = 1 if shape.kind == DENSE else shape.experts * (2 + shape.gated)
    weights = matrices * shape.hidden * shape.intermediate * FORMATS[shape.format].bits // 8
    batches = 16 * tokens * (max(shape.hidden, shape.intermediate) + shape.experts)
    needed = 2 * weights + batches  # the plain weights and the packed ones exist together
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > memory:
        raise ValueError(
            f"{shape} at {tokens} tokens: needs about {needed / 2**30:,.0f} GiB; "
            f"expected at most the {memory / 2**30:.0f} GiB of {device}"
        )


def _checkpoint_subjects(
    args: argparse.Namespace, device: torch.device, tokens: Sequence[int]
) -> list[Subject]:
    if stray := given_flags(args, "hidden", "intermediate", "experts", "format", "fuse_shared"):
        raise ValueError(f"{stray}: got it with --checkpoint, whose weights are timed as they are")
    source = open_source(args.checkpoint, args.revision)
    checkpoint, tp, ep = Checkpoint(source, activation=args.activation), args.tp or 1, args.ep or 1
    layers = (module.layer for module in checkpoint.experts_modules if not module.is_aside)
    layer = min(layers, default=0) if args.layer is None else args.layer
    experts = Experts.from_quantized(**read_layer(checkpoint, layer, (0, tp), (0, ep)), device=device)
    top_k = args.top_k or checkpoint.config.layer(layer).size("top_k")
    if top_k is None:
        raise ValueError(f"--top-k: the config of {args.checkpoint} gives none; expected the option")
    stack = experts._layer.spec.up
    sizes = stack.columns, stack.outputs, stack.experts, top_k
    shape = Shape(
        experts.format, *sizes, experts.precision, group=stack.group, gated=stack.gated, expert_ranks=ep
    )
    _check_memory(shape, max(tokens), device)
    name = f"{args.checkpoint}, layer {layer}"
    shapes = at_each_precision(_resized(shape, args), args)
    return [Subject(name, each, tokens, lambda: experts) for each in shapes]
