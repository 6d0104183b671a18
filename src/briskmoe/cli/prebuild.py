"""Compile every kernel that some layers can need into a folder, without a GPU."""

import argparse
import contextlib
import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any

import torch

from briskmoe.checks.arguments import FLOATS, INDICES
from briskmoe.cli.cards import architecture_of
from briskmoe.cli.compiling import (
    add_jobs_option,
    export_command,
    plain_console,
    progress_bar,
    require_compiler,
)
from briskmoe.cli.shape_options import (
    add_kind_options,
    add_shape_options,
    given_flags,
    shapes_from,
    whole_number,
)
from briskmoe.integrations.engines import self_check
from briskmoe.integrations.engines.declining import NotServed
from briskmoe.integrations.engines.dense import short_calls
from briskmoe.integrations.engines.dense_shapes import EngineLayers, engine_layers
from briskmoe.integrations.engines.prebuilding import PADDINGS, engine_routers, self_check_shape
from briskmoe.integrations.engines.shared_expert import SHORT_BUCKETS
from briskmoe.plans import tables
from briskmoe.plans.shape import BLOCK, MOE, Shape
from briskmoe.plans.table_file import NotATableError
from briskmoe.specs import ARCHITECTURES, BUCKETS, RoutingRule, bucket_of
from briskmoe.tools.calls import RouterOptions, router_launches, router_options
from briskmoe.tools.prebuild import Contents, build
from briskmoe.tools.synthetic import call_of, meta_layer
from briskmoe.tools.tuning.shape_list import MAX_TOKENS

INDEX_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in INDICES}
ROUTER_FIELDS: dict[str, Any] = {
    "experts": int,
    "bias": lambda text: {"0": False, "1": True}[text],
    **{field.name: field.type for field in dataclasses.fields(RoutingRule)},
}
ROUTER_FIELDS |= dict.fromkeys(("renormalize", "logit_bias", "shared_gate"), ROUTER_FIELDS["bias"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("--arch", nargs="+", action="extend", choices=ARCHITECTURES)
    either("--card", dest="arch", nargs="+", action="extend", type=_architecture, metavar="CARD")
    add("--engine", choices=PADDINGS, help="with --config: all that its plug-in needs, routers included")
    add("--out", required=True, type=Path, metavar="DIR", help="gets a folder for each architecture")
    add("--tables", nargs="+", type=Path, default=[], metavar="PATH", help="tuned tables to follow")
    add_jobs_option(parser)
    add_shape_options(parser, tokens=False)
    add_kind_options(parser)
    add = parser.add_argument_group("calls").add_argument
    add("--max-tokens", type=whole_number(MAX_TOKENS), default=MAX_TOKENS, metavar="N", help="default: any")
    add("--ids", nargs="+", choices=INDEX_DTYPES, help="default: both, or int32 for an engine")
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
    if args.engine and (stray := given_flags(args, "preset", "shapes")):
        raise ValueError(f"{stray}: got it with --engine; expected only --config to name the layers")
    if args.engine and not args.config:
        raise ValueError("--engine: got it without --config; expected a model")
    lists = shapes_from(args, engine=args.engine)
    routers = [_router(text) for text in args.router] + (engine_routers(args.config) if args.engine else [])
    borrowed = engine_layers(args.config, args.tp or 1, args.ep or 1) if args.engine else EngineLayers([], [])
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
    inputs, buckets = _inputs(args), BUCKETS[: BUCKETS.index(bucket_of(args.max_tokens)) + 1]
    for arch in dict.fromkeys(args.arch):
        contents = Contents(ARCHITECTURES[arch])
        for shape in dict.fromkeys(shape for shapes in lists.values() for shape in shapes.buckets):
            try:
                calls = _block_inputs(shape, arch, routers, args) if shape.kind == BLOCK else inputs
                contents.add_layer(shape, buckets, calls)
                if args.engine and shape.kind == MOE:
                    _add_plug_ins_calls(contents, shape, routers, borrowed, args)
            except ValueError as error:
                failures.append(f"{arch}, {shape}: {error}")
        for layer, dtype in borrowed.linears:
            with contextlib.suppress(NotServed):
                for call in short_calls(layer.spec, dtype, contents.target):
                    contents.add_borrowed(
                        f"dense N={layer.spec.up.rows} K={layer.spec.up.columns}", layer, call
                    )
        for rule, experts, bias, *_ in routers:
            for dtype, padding in itertools.product(FLOATS, _paddings(args)):
                for bias_dtype in dict.fromkeys((torch.float32, dtype)) if bias else [None]:
                    launches = router_launches(rule, experts, contents.target, dtype, bias_dtype, padding)
                    contents.add(f"router of {experts} experts, top {rule.top_k}", launches)
        failures += _build(contents, args)
    for line in failures:
        console.print(f"not built: {line}")
    if any(args.out.glob("*/manifest.json")):
        console.print(f"To use the bundle: {export_command('BRISKMOE_PREBUILT', args.out)}")
    return 1 if failures else 0


def _add_plug_ins_calls(
    contents: Contents,
    shape: Shape,
    routers: list[RouterOptions],
    borrowed: EngineLayers,
    args: argparse.Namespace,
) -> None:
    contents.add_layer(self_check_shape(shape), [self_check.TOKENS], [{}])
    if fitting := [each for each in routers if _fits(each, shape, is_mapped=shape.expert_ranks > 1)]:
        block, arch = shape.as_kind(BLOCK), contents.target.arch
        contents.add_layer(block, SHORT_BUCKETS, _block_inputs(block, arch, fitting, args))
        for shared, has_gate in borrowed.shared_experts:
            gated, experts = (
                [each._replace(shared_gate=has_gate) for each in fitting],
                meta_layer(block, arch),
            )
            for fields, bucket in itertools.product(_block_inputs(block, arch, gated, args), SHORT_BUCKETS):
                fields = fields | {
                    "block": fields["block"]._replace(shared=shared.spec, shared_precision="a16")
                }
                call = block.call(bucket)._replace(**fields)
                contents.add_borrowed(f"{block} with its shared expert", experts, call, shared)


def _architecture(card: str) -> str:
    if not (arch := architecture_of(card)):
        raise argparse.ArgumentTypeError(f"got {card[:40]!r}, which is not known; expected --arch instead")
    return arch


def _paddings(args: argparse.Namespace) -> list[torch.dtype | None]:
    return [None, PADDINGS[args.engine]] if args.engine else [None]


def _fits(router: RouterOptions, shape: Shape, is_mapped: bool) -> bool:
    rule, experts = router.rule, shape.experts * shape.expert_ranks
    has_size = is_mapped or router.experts + rule.shared_experts == experts
    return has_size and rule.top_k + rule.shared_experts == shape.top_k


def _inputs(args: argparse.Namespace) -> list[dict[str, Any]]:
    """The fields of `CallSpec` for each set of tensors that calls pass."""
    fp8 = {"scale_groups": args.x_scale_groups or 0}
    mapping = {"map_dtype": INDEX_DTYPES[args.expert_map]} if args.expert_map else {}
    id_types = [INDEX_DTYPES[ids] for ids in args.ids or (["int32"] if args.engine else INDEX_DTYPES)]
    return [fp8 | mapping | {"ids_dtype": ids, "row_count": args.row_count} for ids in id_types]


def _block_inputs(
    shape: Shape, arch: str, routers: list[RouterOptions], args: argparse.Namespace
) -> list[dict[str, Any]]:
    """For each router that fits, with its matrix in the layer's dtype or in float32."""
    plainest = call_of(shape, 1, arch)
    assert plainest.block
    blocks = [] if routers else [plainest.block]
    pairs = (plainest.x_dtype,) * 2, (plainest.x_dtype, torch.float32), (torch.float32,) * 2
    for router, (weight, wide), padding in itertools.product(routers, pairs, _paddings(args)):
        if _fits(router, shape, is_mapped=bool(args.expert_map or (args.engine and shape.expert_ranks > 1))):
            rule, experts, bias, logit_bias, gate = router
            parts = (wide, bias), (wide, logit_bias), (weight, gate)
            dtypes = (weight, *(dtype if exists else None for dtype, exists in parts), padding)
            blocks.append(plainest.block._replace(rule=rule, experts=experts, dtypes=dtypes))
    if not blocks:
        raise ValueError("--router: got none with this layer's experts and top_k; expected one for --block")
    mapping = {"map_dtype": INDEX_DTYPES[args.expert_map]} if args.expert_map else {}
    return [mapping | {"block": block} for block in dict.fromkeys(blocks)]


def _build(contents: Contents, args: argparse.Namespace) -> list[str]:
    arch, console = contents.target.arch, plain_console()
    console.print(f"{arch}: compiling {len(contents.kernels)} kernels")
    with progress_bar(console, arch, len(contents.kernels)) as advance:
        bundle, failures = build(contents, args.out / arch, args.jobs, advance)
    if bundle:
        spilling = sum(entry["spill_bytes"] > 0 for entry in bundle.kernels.values())
        console.print(f"{arch}: {len(bundle.kernels)} kernels in {bundle.folder}, of which {spilling} spill")
    return failures


def _router(text: str) -> RouterOptions:
    try:
        pairs = (pair.strip().split("=") for pair in text.split(","))
        options = {name: ROUTER_FIELDS[name](value) for name, value in pairs}
        sizes = options.pop("experts"), options.pop("top_k")
    except (KeyError, ValueError):
        raise ValueError(
            f"--router: got {text!r}; expected NAME=VALUE pairs with experts and top_k, "
            f"from {', '.join(ROUTER_FIELDS)}"
        ) from None
    return router_options(*sizes, **options)
