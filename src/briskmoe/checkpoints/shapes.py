"""Each distinct layer and shard that the loader would make of a model, for tune, prebuild, bench and info."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from briskmoe.activation import Activation
from briskmoe.checkpoints.activations import ROUTED_LIMITS, SHARED_LIMITS, limit_of_layer
from briskmoe.checkpoints.checkpoint import MISTRAL_CONFIG, Checkpoint
from briskmoe.checkpoints.layer import precision_of, scheme_at
from briskmoe.checkpoints.layouts import layout_of
from briskmoe.checkpoints.matrix import read_matrix
from briskmoe.checkpoints.model_config import SIZE_KEYS, LayerConfig
from briskmoe.checkpoints.schemes import Scheme
from briskmoe.checkpoints.settings import first, wrong
from briskmoe.checkpoints.shards import local_channels, local_experts, shard_block
from briskmoe.checkpoints.sources import CONFIG, Folder, open_source
from briskmoe.checks.arguments import WIDTH_STEP
from briskmoe.formats.groups import DEFAULT_BLOCK
from briskmoe.formats.registry import FORMATS
from briskmoe.plans.shape import Shape

_DOWN = ("down_proj", "w2")


def open_config(path: Path, activation: Activation | None = None) -> Checkpoint:
    """`path` is a config's file, its folder or a Hub id."""
    if path.is_dir() or not (path.exists() or path.suffix == ".json"):
        return Checkpoint(Folder(path) if path.is_dir() else open_source(path.as_posix()), CONFIG, activation)
    return Checkpoint(Folder(path.parent), path.name, activation)


def read_shapes(
    path: Path,
    *,
    tp: int = 1,
    ep: int = 1,
    fuse_shared: bool = False,
    format: str | None = None,
    activation: Activation | None = None,
) -> list[Shape]:
    """`format` and `activation` replace the config's own. Nothing but configs is fetched from the Hub."""
    checkpoint = open_config(path, activation)
    path = path / CONFIG if path.is_dir() else path
    try:
        wholes = dict.fromkeys(
            _whole_layers(checkpoint, fuse_shared, format, path.name in (CONFIG, MISTRAL_CONFIG))
        )
        return list(
            dict.fromkeys(each for whole, shared in wholes for each in _shards(whole, shared, tp, ep))
        )
    except ValueError as error:
        raise ValueError(f"{path}: {str(error).removeprefix(f'{CONFIG}: ')}") from None


def _whole_layers(
    checkpoint: Checkpoint, fuse_shared: bool, format: str | None, may_have_weights: bool
) -> Iterator[tuple[Shape, int]]:
    """Each with the number of shared experts to fuse into it."""
    config = checkpoint.config
    layers = config.layers()
    if not layers:
        key, value = first(config.settings, *SIZE_KEYS["experts"])
        raise ValueError(f"{key} is {value!r}, and no layer has experts; expected a mixture-of-experts model")
    stored = _stored_schemes(checkpoint, layers) if may_have_weights and not format else {}
    towers = [layer for tower in config.towers() for layer in tower.layers()]
    for position, layer in enumerate(layers + towers):
        scheme = Scheme(format) if format else stored.get(position) or _declared_scheme(checkpoint, layer)
        whole = _whole_layer(layer, scheme, config.dtype, is_chosen=format is not None)
        if fuse_shared and position < len(layers) and not layer.modality:
            yield whole, _shared_experts(layer, whole, format or _shared_format(checkpoint, layer))
        else:
            yield whole, 0


def _declared_scheme(checkpoint: Checkpoint, layer: LayerConfig) -> Scheme:
    """What the config says of the first and the last expert, under any name that they may have."""

    def scheme_of(expert: int, *words: str) -> Scheme:
        endings = (*words, *(f"{expert}.{word}" for word in words), f"{words[0]}.{expert}")
        return checkpoint.quantization.scheme(layer.module_names(*endings), routed=True)

    down = scheme_of(0, *_DOWN)
    # A pattern for a router called "gate" can also match gate_up_proj, in a model that has no such thing.
    ups = {scheme_of(0, "up_proj", "w3", *fused).format for fused in ((), ("gate_up_proj", "w13"))}
    formats = {down.format, scheme_of(_required(layer, "experts") - 1, *_DOWN).format}
    if down.format not in ups:
        formats |= ups
    if len(formats) > 1:
        both = " and ".join(sorted(formats))
        raise ValueError(f"the experts of layer {layer.index} are {both}; expected one format in a layer")
    return down


def _stored_schemes(checkpoint: Checkpoint, layers: list[LayerConfig]) -> dict[int, Scheme]:
    """By position in `layers`. Weights that lie beside the config have the last word, as in the loader."""
    schemes = {}
    with contextlib.suppress(ValueError):  # they may be absent, half downloaded or Git LFS pointers
        for position, layer in enumerate(layers):
            module = checkpoint.experts_of_layer(layer.index)
            place = layout_of(checkpoint.tensors, module, layer).places_of(0).w1[0]
            scheme = scheme_at(checkpoint, layer, place)
            matrix = read_matrix(checkpoint.tensors, place, scheme).unpadded(layer.hidden or 1)
            if matrix.shape != (layer.size("intermediate"), layer.hidden):
                break  # they are another model's
            schemes[position] = replace(
                scheme,
                format=matrix.format,
                group=matrix.group or matrix.block,
                zero_points=matrix.zero_point is not None,
                scale_dtype="" if matrix.scale is None else str(matrix.scale.dtype).removeprefix("torch."),
            )
    return schemes


def _whole_layer(layer: LayerConfig, scheme: Scheme, dtype: str, is_chosen: bool) -> Shape:
    layer.check_family()
    activation = layer.activation
    hidden = layer.size("latent") or _required(layer, "hidden")
    group, scale_dtype = scheme.group, ""
    if "group_size" in FORMATS[scheme.format].options and not is_chosen:
        group, scale_dtype = math.gcd(group, hidden), scheme.scale_dtype or dtype
    elif scheme.format == "fp8_block":
        group, scale_dtype = group or DEFAULT_BLOCK, "uint8" if scheme.scale_dtype == "uint8" else ""
    return Shape(
        scheme.format,
        hidden,
        _required(layer, "intermediate"),
        _required(layer, "experts"),
        _required(layer, "top_k"),
        precision=precision_of(scheme, scheme.format) or "",
        group=group,
        gated=layer.gated,
        activation=activation,
        element="fp16" if (scheme.format, dtype) == ("unquantized", "float16") else "",
        scale_dtype=scale_dtype,
        bias_dtype=dtype if layer.family.has_bias else "",
        zero_points=scheme.zero_points,
        weight_on_input=layer.weight_on_input,
        static_scales=scheme.static_scales and "a8" in FORMATS[scheme.format].precisions,
        dtype=dtype,
    )


def _required(layer: LayerConfig, size: str) -> int:
    if value := layer.size(size):
        return value
    raise wrong(*first(layer.settings, *SIZE_KEYS[size]), "a positive integer, as a mixture of experts has")


def _shared_format(checkpoint: Checkpoint, layer: LayerConfig) -> str:
    return checkpoint.quantization.scheme(layer.module_names(*_DOWN, shared=True), routed=False).format


def _shared_experts(layer: LayerConfig, whole: Shape, shared_format: str) -> int:
    """How many routed experts would compute what the shared ones do."""
    count, rest = divmod(layer.shared_width, whole.intermediate)
    limits = {limit_of_layer(layer.settings, keys, layer.index) for keys in (ROUTED_LIMITS, SHARED_LIMITS)}
    if not layer.shared_width:
        fault = "has no shared expert"
    elif rest:
        fault = f"has shared experts {layer.shared_width} wide, which is no multiple of {whole.intermediate}"
    elif whole.hidden != layer.size("hidden"):
        fault = f"has shared experts with {layer.size('hidden')} inputs, and routed ones with {whole.hidden}"
    elif shared_format != whole.format:
        fault = f"has {shared_format} shared experts and {whole.format} routed ones"
    elif len(limits) > 1:
        fault = "clamps its shared and its routed experts differently"
    else:
        return count
    raise ValueError(
        f"--fuse-shared: layer {layer.index} {fault}; expected shared experts like the routed ones"
    )


def _shards(whole: Shape, shared: int, tp: int, ep: int) -> Iterator[Shape]:
    if whole.intermediate % WIDTH_STEP:
        raise ValueError(f"the experts are {whole.intermediate} wide; expected a multiple of {WIDTH_STEP}")
    for option, ways, most in (("--tp", tp, whole.intermediate // WIDTH_STEP), ("--ep", ep, whole.experts)):
        if ways > most:
            raise ValueError(f"{option}: got {ways}; expected at most {most} for {whole}")
    for experts in dict.fromkeys(len(local_experts(whole.experts, rank, ep)) for rank in range(ep)):
        local = replace(whole, experts=experts + shared, top_k=whole.top_k + shared, expert_ranks=ep)
        for rank in range(tp):
            kept, group = local_channels(whole.intermediate, rank, tp), whole.group
            if whole.format == "fp8_block":
                group = shard_block(group, kept, whole.intermediate)
            yield replace(local, intermediate=len(kept), group=group)
