"""Which layers of a model have experts. Each family has its own way to say so."""

import re

from briskmoe.checkpoints.activations import ROUTED_LIMITS
from briskmoe.checkpoints.settings import count, first, wrong
from briskmoe.checkpoints.sources import Settings

MAX_LAYERS = 1 << 12


def moe_layers(settings: Settings) -> list[int]:
    """Draft layers for speculative decoding, which some lists go on to cover, are left out."""
    key, _ = first(settings, "num_layers", "num_hidden_layers", "n_layers")  # LongCat has the first two
    layers = count(settings, key)
    marks = _marks(settings)
    if max(layers or 0, len(marks or ())) > MAX_LAYERS:
        raise wrong(key, layers or len(marks or ()), f"at most {MAX_LAYERS} layers")
    if marks is not None:
        return [layer for layer, has_experts in enumerate(marks[:layers]) if has_experts]
    key, listed = first(settings, "moe_layers", "moe_layers_enum", "moe_layer_list")
    if listed is not None:
        return [layer for layer in _numbers(key, listed) if layer < (layers or MAX_LAYERS)]
    if layers is not None:
        return _by_rule(settings, layers)
    # With no count, the first such layer stands for the others, unless they are listed one by one.
    limits = first(settings, *ROUTED_LIMITS)[1]
    by_limits = _by_rule(settings, min(len(limits), MAX_LAYERS)) if isinstance(limits, list) else []
    return by_limits or _by_rule(settings, MAX_LAYERS)[:1]


def _marks(settings: Settings) -> list[bool] | None:
    """For each layer, whether it has experts, if the config spells that out."""
    if kinds := _list(settings, "mlp_layer_types"):
        return [kind != "dense" for kind in kinds]
    for key in ("layers_block_type", "layer_types"):
        if "moe" in (kinds := _list(settings, key)):
            return [kind == "moe" for kind in kinds]
    if isinstance(pattern := settings.get("hybrid_override_pattern"), str):
        return [letter == "E" for letter in pattern]
    if isinstance(frequency := settings.get("moe_layer_freq"), list):
        return list(map(bool, frequency))
    return None


def _by_rule(settings: Settings, layers: int) -> list[int]:
    start = count(settings, "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index") or 0
    last = None if settings.get("moe_layer_end_index") == -1 else count(settings, "moe_layer_end_index")
    period = count(settings, "moe_layer_freq", "expert_layer_period", "route_every_n") or 1
    offset = count(settings, "expert_layer_offset") or 0
    step = count(settings, "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    dense = _list(settings, "mlp_only_layers")
    return [
        layer
        for layer in range(start, layers if last is None else min(layers, last + 1))
        if layer % period == offset and (layer + 1) % step == 0 and layer not in dense
    ]


def _list(settings: Settings, key: str) -> list[object]:
    value = settings.get(key) or []
    if not isinstance(value, list):
        raise wrong(key, value, "a list")
    return value


def _numbers(key: str, listed: object) -> list[int]:
    if isinstance(listed, str) and re.fullmatch(r"[0-9, ]*", listed):
        return sorted(set(map(int, listed.replace(",", " ").split())))
    if not (isinstance(listed, list) and all(type(layer) is int and layer >= 0 for layer in listed)):
        raise wrong(key, listed, "the numbers of layers")
    return sorted(set(listed))
