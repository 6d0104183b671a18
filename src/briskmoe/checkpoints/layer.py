"""One layer's experts, or one rank's shard of them, as the arguments of `Experts.from_quantized`."""

from collections.abc import Sequence
from typing import Any

import torch

from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.files import Tensors
from briskmoe.checkpoints.layouts import INPUT_SCALES, Place, layout_of
from briskmoe.checkpoints.matrix import Matrix, is_quantized, read_matrix
from briskmoe.checkpoints.model_config import LayerConfig
from briskmoe.checkpoints.naming import ExpertsModule
from briskmoe.checkpoints.scales import scale_fault
from briskmoe.checkpoints.schemes import Scheme
from briskmoe.checkpoints.shards import cut, local_channels, local_experts
from briskmoe.checks.arguments import check_integer
from briskmoe.formats.registry import FORMATS

Rank = tuple[int, int]  # and the number of ranks
_MAX_LAYER = 1 << 16


def read_layer(checkpoint: Checkpoint, layer: int, tp: Rank = (0, 1), ep: Rank = (0, 1)) -> dict[str, Any]:
    """The arguments of `Experts.from_quantized` for one layer, as CPU tensors with the gate rows first.

    Expert parallelism gives each rank a run of experts, and tensor parallelism a run of intermediate
    channels in steps of 32. Where they do not divide, the first ranks take more.
    """
    check_integer("layer", layer, 0, _MAX_LAYER)
    config = checkpoint.config.layer(layer)
    config.check_family()  # first, since its experts may not be found
    module = checkpoint.experts_of_layer(layer)
    return read_shard(checkpoint, module, config, tp, ep)


def read_shard(
    checkpoint: Checkpoint, module: ExpertsModule, config: LayerConfig, tp: Rank = (0, 1), ep: Rank = (0, 1)
) -> dict[str, Any]:
    config.check_family()
    tensors, activation = checkpoint.tensors, config.activation
    layout = layout_of(tensors, module, config)
    # A model with a set of experts for each modality numbers the text ones first.
    count = layout.experts if config.modality is None else config.size("experts") or layout.experts
    experts = [layout.places_of(index) for index in local_experts(count, *ep)]
    ups, downs = [expert.w1 for expert in experts], [[expert.w2] for expert in experts]
    up_scheme, scheme = (scheme_at(checkpoint, config, places[0][0]) for places in (ups, downs))

    down = read_matrix(tensors, experts[0].w2, scheme)
    if down.group:
        down = down.unpadded(read_matrix(tensors, ups[0][0], up_scheme).shape[0])
    hidden, intermediate = down.shape
    channels = local_channels(intermediate, *tp)
    w1 = _stack(tensors, ups, up_scheme, (intermediate, hidden), 0, channels)
    w2 = _stack(tensors, downs, scheme, (hidden, intermediate), 1, channels)
    if (w1.format, w1.block) != (w2.format, w2.block):
        raise ValueError(
            f"{checkpoint.source}: {experts[0].w1[0].module} is {w1.format} and {experts[0].w2.module} "
            f"is {w2.format}; expected one format in a layer"
        )
    if w2.bias is not None and tp[0] > 0:
        w2.bias.zero_()  # the ranks' outputs are summed, so only one adds it

    arguments: dict[str, Any] = {
        "format": w1.format,
        "w1_scale": None,
        "w2_scale": None,
        "activation": activation,
        "weight_on_input": config.weight_on_input,
        "precision": precision_of(scheme, w1.format),
    }
    for name, stack in (("w1", w1), ("w2", w2)):
        arguments |= {
            name if part == "codes" else f"{name}_{part}": value for part, value in stack.parts.items()
        }
        # AutoGPTQ gives every projection a bias, of zeros.
        may_be_idle = scheme.packing and scheme.packing.transposed and not config.family.has_bias
        if may_be_idle and stack.bias is not None and not stack.bias.any():
            del arguments[f"{name}_bias"]
    if w1.block:
        arguments["block_size"] = w1.block
    if w1.format == "fp8_tensor" or (scheme.static_scales and "a8" in FORMATS[w1.format].precisions):
        input_scale, intermediate_scale = _static_scale(tensors, ups), _static_scale(tensors, downs)
        if input_scale is not None and intermediate_scale is not None:
            arguments |= {"input_scale": input_scale, "intermediate_scale": intermediate_scale}
    return arguments


def scheme_at(checkpoint: Checkpoint, config: LayerConfig, place: Place) -> Scheme:
    """The scheme of a stored expert matrix. Its config may name the module as transformers does."""
    word = place.module.rpartition(".")[2]
    names = [place.module, *config.module_names(word, f"0.{word}")]
    known_quantized = is_quantized(checkpoint.tensors, place)
    return checkpoint.quantization.scheme(names, routed=True, known_quantized=known_quantized)


def precision_of(scheme: Scheme, format: str) -> str | None:
    return FORMATS[format].served_precision(scheme.precision) if scheme.precision else None


def _stack(
    tensors: Tensors,
    places: Sequence[Sequence[Place]],
    scheme: Scheme,
    shape: tuple[int, int],
    axis: int,
    kept: range,
) -> Matrix:
    """Copies [expert][projection] matrices straight into tensors with a leading axis of experts."""
    stacked: dict[str, torch.Tensor] = {}
    expected = ""
    for expert, projections in enumerate(places):
        for position, place in enumerate(projections):
            matrix = read_matrix(tensors, place, scheme).unpadded(shape[1])
            if matrix.shape != shape:
                raise ValueError(
                    f"{tensors.source}: {place.module} is a {list(matrix.shape)} matrix; "
                    f"expected {list(shape)}"
                )
            expected = expected or _describe(matrix)
            if _describe(matrix) != expected:
                raise ValueError(
                    f"{tensors.source}: {place.module} is {_describe(matrix)}; "
                    f"expected {expected}, like {places[0][0].module}"
                )
            matrix = cut(matrix, axis, kept)
            for name, part in matrix.parts.items():
                if name not in stacked:
                    dtype = torch.bfloat16 if (name, part.dtype) == ("codes", torch.float32) else part.dtype
                    stacked[name] = part.new_empty(len(places), len(projections), *part.shape, dtype=dtype)
                stacked[name][expert, position] = part
            tensors.note_copied(shape[0] * shape[1] * matrix.codes.itemsize)
    return matrix.with_parts({name: part.flatten(1, 2) for name, part in stacked.items()})


def _describe(matrix: Matrix) -> str:
    parts = (f"{name} {part.dtype} {list(part.shape)}" for name, part in matrix.parts.items())
    return f"{matrix.format} ({', '.join(parts)})"


def _static_scale(tensors: Tensors, places: Sequence[Sequence[Place]]) -> torch.Tensor | None:
    """The kernels take one scale for all experts; the largest clips nothing that the others would keep."""
    names = {
        place.module: next((place.tensors[each] for each in INPUT_SCALES if each in place.tensors), "")
        for projections in places
        for place in projections
    }
    if not any(names.values()):
        return None
    if lost := [module for module, name in names.items() if not name]:
        raise ValueError(f"{tensors.source}: tensor {lost[0]}.input_scale is missing")
    for name in names.values():
        if fault := scale_fault(tensors[name]):
            raise ValueError(f"{tensors.source}: {name} {fault}")
    largest = max(float(tensors[name].float().max()) for name in names.values())
    return torch.tensor([largest], dtype=torch.float32, device="cpu")
