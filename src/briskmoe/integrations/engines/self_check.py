"""Compares briskmoe with an engine's own method, on a small random layer of the same kind.

Both get the same parameters, so the check fails if the engine gives them another meaning than we do.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from briskmoe.checks.arguments import FP8
from briskmoe.formats.check import E8M0
from briskmoe.integrations.engines.declining import NotServed, Warn, check_doubt, reason_of
from briskmoe.integrations.engines.scheme import Scheme

# No kernel pads these sizes, and no matrix is square.
EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 8, 1536, 512, 16
# Each side may round its activations to FP8, and the engine to FP4. Misread weights are 0.5 off or more.
_BOUNDS, _FP8_BOUND = {"unquantized": 0.03, "mxfp4": 0.3, "nvfp4": 0.3}, 0.12
_GAIN = 3  # the spread of gate and up, which lets them reach the usual limit of 7

_results: dict[object, float | str] = {}


class SmallLayers(Protocol):
    """How one engine makes and runs them."""

    top_k: int

    def ours(self) -> tuple[Any, Scheme]: ...
    def theirs(self) -> Any: ...
    def run(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Processes the layer's weights first."""


def check(kind: object, layers: SmallLayers, format: str, warn: Warn) -> None:
    """Raises NotServed if the results differ. Each `kind` of layer is compared once."""
    if kind not in _results:
        _results[kind] = _distance(layers)
    result = _results[kind]
    if isinstance(result, str):
        check_doubt(f"the engine's own method did not run in the self-check ({result})", warn)
    elif not result < _BOUNDS.get(format, _FP8_BOUND):
        raise NotServed(f"in the self-check, {format} experts were {result:.0%} off the engine's own result")


def top_k_for(weight_on_input: bool) -> int:
    return 1 if weight_on_input else 2  # the engines' kernels take no more with the weight on the input


def flags_of(layer: Any) -> frozenset[tuple[str, object]]:
    """A model that sets one on a finished layer may be telling its method to read the weights another way."""
    flags = ((name, value) for name, value in vars(layer).items() if type(value) in (bool, str) and value)
    return frozenset(flag for flag in flags if flag[0] != "layer_name")


def check_new_flags(layer: Any, built_with: frozenset[tuple[str, object]], again: Callable[[], None]) -> None:
    """By the time that the weights have loaded, the layer can no longer go back to the engine."""
    if not (flags := flags_of(layer) - built_with):
        return
    try:
        again()
    except NotServed as reason:
        names = ", ".join(sorted(name for name, _ in flags))
        raise RuntimeError(
            f"the model set {names} on {layer.layer_name} after briskmoe had accepted it, and {reason}; "
            "turn the plug-in off for this model"
        ) from None


def _distance(layers: SmallLayers) -> float | str:
    """The relative L2 distance, or the error of the engine's method."""
    generator = torch.Generator().manual_seed(0)  # the global one seeds the engine's sampling
    ours, scheme = layers.ours()
    parameters = dict(ours.named_parameters(recurse=False))
    device = parameters[f"w13_{scheme.codes}"].device
    with torch.device("cpu"):  # models are built with their GPU as the default
        values = {name: _random(name, each, scheme, generator) for name, each in parameters.items()}
        x = torch.randn(TOKENS, HIDDEN, generator=generator).to(device, ours.params_dtype)
        weights, ids = torch.rand(TOKENS, EXPERTS, generator=generator, dtype=torch.float32).topk(
            layers.top_k
        )

    def result_of(layer: Any) -> torch.Tensor:
        for name, parameter in layer.named_parameters(recurse=False):
            is_byte = parameter.element_size() == 1
            parameter.data.copy_(values[name].view(parameter.dtype) if is_byte else values[name])
        with torch.device("cpu"), torch.no_grad():
            return layers.run(layer, x.clone(), weights.to(device), ids.to(device, torch.int32)).float()

    got = result_of(ours)
    try:
        expected = result_of(layers.theirs())
        return ((got - expected).norm() / expected.norm()).item()
    except Exception as error:  # it may have no kernel for this GPU, or one that routes for itself
        return reason_of(error)


def _random(name: str, like: torch.Tensor, scheme: Scheme, generator: torch.Generator) -> torch.Tensor:
    side, _, part = name.partition("_")
    shape, dtype = like.shape, like.dtype
    spread = _GAIN / HIDDEN**0.5 if side == "w13" else INTERMEDIATE**-0.5
    if part in (scheme.codes, scheme.zero_point) and not dtype.is_floating_point:
        size = (*shape[:-1], shape[-1] * dtype.itemsize)
        return torch.randint(256, size, generator=generator, dtype=torch.uint8).view(dtype)
    if part in (scheme.codes, scheme.bias):
        normal = torch.randn(shape, generator=generator, dtype=torch.float32)
        return (normal if dtype in FP8 or part == scheme.bias else normal * spread).to(dtype)
    if part not in (scheme.scale, scheme.global_scale):
        return torch.full(shape, int("scale" in part)).to(dtype)
    # Scales are powers of two, which every dtype holds. Some kernels take only one for both gate and up.
    is_whole = part == scheme.global_scale or scheme.format == "fp8_tensor"
    size = (len(like), *[1] * (like.dim() - 1)) if is_whole else shape
    exponents = torch.randint(-1, 2, size, generator=generator).expand(shape)
    if part == scheme.global_scale or not scheme.global_scale:
        codes_spread = 1 if "fp8" in scheme.format else 64 if "int8" in scheme.format else 4
        exponents = exponents + torch.tensor(spread / codes_spread).log2().floor().long()
    if dtype in E8M0:
        return (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    divides = part == scheme.global_scale and scheme.global_scale_divides
    return torch.exp2((-exponents if divides else exponents).float()).to(dtype)
