"""Compile every kernel that some layers can need into a folder, without a GPU."""

import argparse
import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from briskmoe.checks.arguments import FLOATS, INDICES, MAX_EXPERTS, check_integer
from briskmoe.cli.compiling import (
    add_jobs_option,
    export_command,
    plain_console,
    progress_bar,
    require_compiler,
)
from briskmoe.cli.shape_options import add_kind_options, add_shape_options, shapes_from, whole_number
from briskmoe.plans import tables
from briskmoe.plans.shape import BLOCK, Shape
from briskmoe.plans.table_file import NotATableError
from briskmoe.routing import route
from briskmoe.specs import ARCHITECTURES, BUCKETS, RoutingRule, bucket_of
from briskmoe.tools.calls import router_launches
from briskmoe.tools.prebuild import Contents, build
from briskmoe.tools.synthetic import call_of
from briskmoe.tools.tuning.shape_list import MAX_TOKENS

INDEX_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in INDICES}
ROUTER_FIELDS: dict[str, Any] = {
    "experts": int,
    "bias": lambda text: {"0": False, "1": True}[text],
    **{field.name: field.type for field in dataclasses.fields(RoutingRule)},
}
ROUTER_FIELDS |= dict.fromkeys(("renormalize", "logit_bias", "shared_gate"), ROUTER_FIELDS["bias"])


class RouterOptions(NamedTuple):
    rule: RoutingRule
    experts: int
    bias: bool
    logit_bias: bool
    shared_gate: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", required=True, nargs="+", action="extend", choices=ARCHITECTURES)
    add("--out", required=True, type=Path, metavar="DIR", help="gets a folder for each architecture")
    add("--tables", nargs="+", type=Path, default=[], metavar="PATH", help="tuned tables to follow")
    add_jobs_option(parser)
    add_shape_options(parser, tokens=False)
    add_kind_options(parser)
    add = parser.add_argument_group("calls").add_argument
    add("--max-tokens", type=whole_number(MAX_TOKENS), default=MAX_TOKENS, metavar="N", help="default: any")
    add("--ids", nargs="+", choices=INDEX_DTYPES, default=list(INDEX_DTYPES), help="default: both")
    add(
        "--expert-map", nargs="?", const="int32", choices=INDEX_DTYPES, help="calls pass one (default: int32)"
    )
    add("--row-count", action="store_true", help="calls pass row_count")
    add("--x-scale-groups", type=whole_number(2048), metavar="G", help="calls pass FP8 x with G scales a row")
    add(
        "--router",
        action="append",
        default=[],
        metavar="OPTIONS",
        help="also build route(), and --block's router, as in experts=256,top_k=8,scoring=sigmoid,bias=1",
    )


def run(args: argparse.Namespace) -> int:
    lists = shapes_from(args)
    routers = [_router(text) for text in args.router]
    if not lists and not routers:
        raise ValueError("got no layers; expected --preset, --shapes, --config or --router")
    tables.reset()  # the plans of a bundle that is being replaced must not count
    for path in args.shapes:
        with contextlib.suppress(NotATableError):
            tables.load_tables(path)
    tables.load_tables(*args.tables)
    require_compiler()
    args.out.mkdir(parents=True, exist_ok=True)
    if not os.access(args.out, os.W_OK):
        raise ValueError(f"--out: got {args.out}; expected a folder that can be written")

    console = plain_console()
    failures = [line for shapes in lists.values() for line in shapes.unserved]
    inputs = _inputs(args)
    for arch in dict.fromkeys(args.arch):
        contents = Contents(ARCHITECTURES[arch])
        for shape in dict.fromkeys(shape for shapes in lists.values() for shape in shapes.buckets):
            try:
                calls = _block_inputs(shape, arch, routers, args) if shape.kind == BLOCK else inputs
                contents.add_layer(shape, BUCKETS[: BUCKETS.index(bucket_of(args.max_tokens)) + 1], calls)
            except ValueError as error:
                failures.append(f"{arch}, {shape}: {error}")
        for rule, experts, bias, *_ in routers:
            for dtype in FLOATS:
                for bias_dtype in dict.fromkeys((torch.float32, dtype)) if bias else [None]:
                    launches = router_launches(rule, experts, contents.target, dtype, bias_dtype)
                    contents.add(f"router of {experts} experts, top {rule.top_k}", launches)
        failures += _build(contents, args)
    for line in failures:
        console.print(f"not built: {line}")
    if any(args.out.glob("*/manifest.json")):
        console.print(f"To use the bundle: {export_command('BRISKMOE_PREBUILT', args.out)}")
    return 1 if failures else 0


def _inputs(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The fields of `CallSpec` for each set of tensors that calls pass."""
    fp8 = {"scale_groups": args.x_scale_groups or 0}
    mapping = {"map_dtype": INDEX_DTYPES[args.expert_map]} if args.expert_map else {}
    return [fp8 | mapping | {"ids_dtype": INDEX_DTYPES[ids], "row_count": args.row_count} for ids in args.ids]


def _block_inputs(
    shape: Shape, arch: str, routers: list[RouterOptions], args: argparse.Namespace
) -> list[dict[str, Any]]:
    """For each router that fits, with its matrix in the layer's dtype or in float32."""
    plainest = call_of(shape, 1, arch)
    assert plainest.block
    blocks = [] if routers else [plainest.block]
    for rule, experts, bias, logit_bias, gate in routers:
        has_size = args.expert_map or experts + rule.shared_experts == plainest.block.experts
        if has_size and rule.top_k + rule.shared_experts == shape.top_k:
            for weight, wide in (
                (plainest.x_dtype,) * 2,
                (plainest.x_dtype, torch.float32),
                (torch.float32,) * 2,
            ):
                dtypes = (
                    weight,
                    wide if bias else None,
                    wide if logit_bias else None,
                    weight if gate else None,
                )
                blocks.append(plainest.block._replace(rule=rule, experts=experts, dtypes=dtypes))
    if not blocks:
        raise ValueError("--router: got none with this layer's experts and top_k; expected one for --block")
    mapping = {"map_dtype": INDEX_DTYPES[args.expert_map]} if args.expert_map else {}
    return [mapping | {"block": block} for block in dict.fromkeys(blocks)]


def _build(contents: Contents, args: argparse.Namespace) -> list[str]:
    arch, console, failures = contents.target.arch, plain_console(), []
    console.print(f"{arch}: compiling {len(contents.kernels)} kernels")
    with progress_bar(console, arch, len(contents.kernels)) as advance:

        def report(failure: str | None) -> None:
            advance()
            if failure:
                failures.append(f"{arch}, {failure}")

        bundle = build(contents, args.out / arch, args.jobs, report)
    if bundle:
        spilling = sum(entry["spill_bytes"] > 0 for entry in bundle.kernels.values())
        console.print(f"{arch}: {len(bundle.kernels)} kernels in {bundle.folder}, of which {spilling} spill")
    return failures


def _router(text: str) -> RouterOptions:
    try:
        pairs = (pair.strip().split("=") for pair in text.split(","))
        options = {name: ROUTER_FIELDS[name](value) for name, value in pairs}
        experts, top_k = options.pop("experts"), options.pop("top_k")
        bias, *others = (options.pop(name, False) for name in RouterOptions._fields[2:])
    except (KeyError, ValueError):
        raise ValueError(
            f"--router: got {text!r}; expected NAME=VALUE pairs with experts and top_k, "
            f"from {', '.join(ROUTER_FIELDS)}"
        ) from None
    logits = torch.zeros(1, check_integer("experts", experts, 1, MAX_EXPERTS))
    route(logits, top_k, bias=logits[0] if bias else None, **options)  # refuses what a call would
    if options.get("top_groups") == options.get("groups"):
        options |= {"groups": 1, "top_groups": 1}
    return RouterOptions(RoutingRule(top_k, **options), experts, bias, *others)
