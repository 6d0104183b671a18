"""A checkpoint's tensors as a state dict of floats, each read and dequantized only when it is wanted."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.layouts import Place
from briskmoe.checkpoints.matrix import QUANTIZER_SUFFIXES, is_quantized, read_matrix
from briskmoe.checkpoints.shards import cut
from briskmoe.formats.dequantize import dequantize
from briskmoe.formats.registry import FORMATS
from briskmoe.formats.stack import WeightStack

# A quantized KV cache keeps its scales with the attention's projections.
_OF_THE_CACHE = {"q_scale", "k_scale", "v_scale", "k_bias", "v_bias", "output_zero_point"}
# A bare "scale" is also what some norms and routers call a parameter of their own.
_CONSUMED = {"weight", *_OF_THE_CACHE, *QUANTIZER_SUFFIXES} - {"scale"}


@dataclass(frozen=True)
class LazyTensor:
    """Indexing reads it, as with the slices that safetensors gives."""

    read: Callable[[], torch.Tensor]

    def __getitem__(self, index: object) -> torch.Tensor:
        return self.read()[index]  # type: ignore[index]


def lazy_state_dict(
    checkpoint: Checkpoint, names: Iterable[str], dtype: torch.dtype, model: torch.nn.Module
) -> dict[str, LazyTensor]:
    """A quantized matrix's tensors become one `weight` of `dtype`. `model`'s shapes tell what is padding."""
    shapes = defaultdict(set)
    for name, linear in model.named_modules():
        if isinstance(linear, torch.nn.Linear):
            shapes[name.rpartition(".")[2]].add((linear.out_features, linear.in_features))
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, _, suffix = name.rpartition(".")
        modules[module][suffix] = name
    of_experts = {name for module in checkpoint.experts_modules for name in module.tensor_names}
    state = {}
    for module, stored in modules.items():
        is_scaled = "weight" in stored and stored.keys() & QUANTIZER_SUFFIXES
        if is_scaled or stored.keys() & {"weight_packed", "qweight"}:
            parts = {key: name for key, name in stored.items() if key not in ("bias", *_OF_THE_CACHE)}
            routed = not of_experts.isdisjoint(stored.values())
            read = functools.partial(
                _weight, checkpoint, Place(module, parts), routed, dtype, shapes[module.rpartition(".")[2]]
            )
            state[f"{module}.weight"] = LazyTensor(read)
            stored = {key: name for key, name in stored.items() if key not in _CONSUMED}
        for suffix, name in stored.items():
            must_be_float = suffix in ("weight", "bias") or name in of_experts
            state[name] = LazyTensor(functools.partial(_plain, checkpoint, name, must_be_float))
    return state


def _weight(
    checkpoint: Checkpoint, place: Place, routed: bool, dtype: torch.dtype, shapes: set[tuple[int, int]]
) -> torch.Tensor:
    tensors = checkpoint.tensors
    if not is_quantized(tensors, place) and not any(suffix.startswith("weight_") for suffix in place.tensors):
        return tensors[place.tensors["weight"]]
    scheme = checkpoint.quantization.scheme([place.module], routed=routed, known_quantized=True)
    matrix = read_matrix(tensors, place, scheme)
    fitting = [columns for rows, columns in shapes if matrix.unpadded(columns).shape == (rows, columns)]
    matrix = matrix.unpadded(max(fitting)) if fitting else matrix
    matrix = cut(matrix, 0, range(matrix.shape[0])) if matrix.group else matrix  # into equal groups
    parts = {name: part.unsqueeze(0) for name, part in matrix.parts.items()}
    stack = WeightStack(FORMATS[matrix.format], block=matrix.block, gated=False, **parts)
    return dequantize(stack)[0].to(dtype)


def _plain(checkpoint: Checkpoint, name: str, must_be_float: bool) -> torch.Tensor:
    tensor = checkpoint.tensors[name]
    if must_be_float and (tensor.itemsize == 1 or not tensor.is_floating_point()):
        raise ValueError(
            f"{checkpoint.source}: {name} is {tensor.dtype}, but its scale is missing or not understood"
        )
    return tensor
