"""The layers and routers that a plug-in makes of a model, from its config alone and without the engine."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from briskmoe.checkpoints.model_config import LayerConfig
from briskmoe.checkpoints.settings import count, first, positive_number
from briskmoe.checkpoints.shapes import open_config, read_shapes
from briskmoe.checkpoints.shards import shard_block
from briskmoe.checks.arguments import WIDTH_STEP
from briskmoe.checks.sizes import round_up
from briskmoe.formats.groups import DEFAULT_BLOCK
from briskmoe.formats.registry import FORMATS
from briskmoe.integrations.engines import self_check
from briskmoe.plans.shape import Shape
from briskmoe.tools.calls import RouterOptions, router_options

PADDINGS = {"vllm": torch.bool, "sglang": torch.int32}  # how each engine marks it
# Model types whose code has a sigmoid, whether or not their config says so.
_SIGMOID = ("deepseek_v3", "dots", "glm", "minimax_m", "nemotron", "step3p")


def engine_shapes(config: Path, engine: str, tp: int, **options: Any) -> list[Shape]:
    """Unlike our loader, the engines give every rank a shard of one width. `options` are `read_shapes`'s."""
    wholes = read_shapes(config, **options)
    if engine == "sglang":  # it fuses the shared experts of some models
        with contextlib.suppress(ValueError):
            options["fuse_shared"] = True
            wholes += read_shapes(config, **options)
    return list(dict.fromkeys(_as_held(whole, tp) for whole in wholes))


def _as_held(whole: Shape, tp: int) -> Shape:
    if whole.intermediate % tp:
        raise ValueError(f"--tp: got {tp}; expected a divisor of the experts' width, {whole.intermediate}")
    width, format = whole.intermediate // tp, FORMATS[whole.format]
    shard = replace(whole, intermediate=round_up(width, WIDTH_STEP))
    if format.has_blocks:
        group = shard_block(whole.group, range(width), whole.intermediate)
        shard = replace(shard, group=group, scale_dtype="")
    if format.is_integer and whole.group:
        shard = replace(shard, scale_dtype=whole.dtype)
    return replace(shard, precision="") if format.bits == 8 else shard


def self_check_shape(shape: Shape) -> Shape:
    sizes = dict(hidden=self_check.HIDDEN, intermediate=self_check.INTERMEDIATE, experts=self_check.EXPERTS)
    sizes |= dict(top_k=self_check.top_k_for(shape.weight_on_input), expert_ranks=1)
    if FORMATS[shape.format].has_blocks:  # on one rank they are whole
        sizes["group"] = DEFAULT_BLOCK
    return replace(shape, **sizes)  # type: ignore[arg-type]


def engine_routers(config: Path) -> list[RouterOptions]:
    layers = open_config(config).config.layers()
    return list(dict.fromkeys(router for layer in layers for router in _routers_of(layer)))


def _routers_of(layer: LayerConfig) -> Iterator[RouterOptions]:
    settings = layer.settings
    usual = "sigmoid" if str(settings.get("model_type")).startswith(_SIGMOID) else "softmax"
    scoring = first(settings, "scoring_func", "score_function", "moe_router_activation_func")[1] or usual
    groups = count(settings, "n_group", "num_expert_group") or 1
    options = dict(
        scoring=scoring,
        bias=scoring != "softmax",
        groups=groups,
        top_groups=count(settings, "topk_group") or groups,
        renormalize=first(settings, "norm_topk_prob", "moe_renormalize")[1] is not False,
        logit_bias=layer.family.has_bias,
    )
    factor = positive_number(*first(settings, "routed_scaling_factor", "moe_router_scaling_factor"))
    for scale in (1.0, factor or 1.0):  # some models scale the experts' sum instead
        with contextlib.suppress(ValueError):  # a rule that we lack stays with the engine
            yield router_options(layer.size("experts") or 0, layer.size("top_k") or 0, scale=scale, **options)
