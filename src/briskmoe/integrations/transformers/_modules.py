"""Reads transformers' experts modules: their weights, their layout and the activation that they apply."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from briskmoe.activation import NAMES, Activation
from briskmoe.experts import Experts
from briskmoe.formats.check import gate_first
from briskmoe.formats.reference import activate

# Loosely typed, because transformers' experts modules share attributes but no base class.
ExpertsModule = Any

_KNOWN_TENSORS = frozenset(
    f"{projection}{suffix}"
    for projection in ("gate_up_proj", "up_proj", "down_proj")
    for suffix in ("", "_bias", "_scale_inv", "_activation_scale")
)
_SETTINGS = "limit", "swiglu_limit", "alpha", "swiglu_alpha", "limit_after_act", "gate_softcap", "up_softcap"


def experts_modules(model: torch.nn.Module) -> dict[str, ExpertsModule]:
    """The modules that dispatch through `experts_implementation`, by name."""
    found = {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}
    if not found:
        raise ValueError(
            f"model: {type(model).__name__} has no experts that support experts_implementation; expected a "
            "mixture-of-experts model (open a quantized checkpoint with load_model)"
        )
    return found


def check_module(module: ExpertsModule, in_place: bool = False) -> Activation:
    """Returns its activation. Raises ValueError if it computes anything that the kernels would leave out."""
    extras = {name for name, _ in module.named_parameters()} - _KNOWN_TENSORS
    if in_place:  # reading a weight applies these, which is how PEFT adds an adapter
        extras = {name for name in extras if not name.startswith("parametrizations.")}
    if getattr(module, "has_post_expert_norm", False):
        extras.add("a norm on each expert's output")
    if extras:
        raise ValueError(
            f"{type(module).__name__} has {', '.join(sorted(extras))}; "
            "expected only two projections and their biases"
        )
    return _recognise_activation(module)


def constant(setting: Any) -> Any:
    """torch.compile would turn a number into a variable once it has seen it change."""
    return guard_scalar(setting) if isinstance(setting, int | float) else setting


def settings_of(module: ExpertsModule) -> tuple[object, ...]:
    """What its activation depends on."""
    function = getattr(module, "act_fn", None)
    kind = type(function) if isinstance(function, torch.nn.Module) else function
    return (
        kind,
        module.__dict__.get("_apply_gate"),
        *[constant(getattr(module, name, None)) for name in _SETTINGS],
    )


def arguments_of(module: ExpertsModule) -> dict[str, Any]:
    """Those of `Experts.from_quantized` but the activation. The weights are the module's own, or views."""
    up = "gate_up_proj" if module.has_gate else "up_proj"
    w1, w2 = getattr(module, up), module.down_proj
    if w1.is_meta:
        raise ValueError(
            f"{type(module).__name__} has weights that are offloaded or not loaded; expected real ones"
        )
    if module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    given = {"format": "unquantized", "w1": w1, "w2": w2, "interleaved": not module.is_concatenated}
    given["weight_on_input"] = getattr(module, "weight_on_input", False)
    if module.has_bias:
        given |= {"w1_bias": getattr(module, f"{up}_bias"), "w2_bias": module.down_proj_bias}
    return given if w1.dtype.itemsize > 1 else given | _stored_arguments(module, up, w1, w2)


def pack_module(module: ExpertsModule, format: str | None = None, **options: Any) -> Experts:
    """With no `format`, the weights keep the one that they have."""
    given: dict[str, Any] = arguments_of(module) | {"activation": check_module(module)}
    if given["format"] == "unquantized":
        w1, w2 = given["w1"].detach(), given["w2"].detach()
    elif format in (None, given["format"]) and options.keys() <= {"precision", "device"}:
        return Experts.from_quantized(**(given | options))
    else:
        w1, w2 = Experts.from_quantized(**given).dequantize()
    kept = given.keys() & {"activation", "interleaved", "weight_on_input", "w1_bias", "w2_bias"}
    return Experts.from_float(
        w1, w2, format or given["format"], **({name: given[name] for name in kept} | options)
    )


def _stored_arguments(module: ExpertsModule, up: str, w1: torch.Tensor, w2: torch.Tensor) -> dict[str, Any]:
    """What an `FP8Experts` holds: FP8 by block or by tensor, or MXFP4 in int8."""
    scales = [getattr(module, f"{name}_scale_inv").detach() for name in (up, "down_proj")]
    stored: dict[str, Any]
    if w1.dtype == torch.int8:
        w1, w2 = w1.view(torch.uint8), w2.view(torch.uint8)
        scales = [scale.to(torch.float8_e8m0fnu) if scale.dtype.itemsize > 1 else scale for scale in scales]
        stored = {"format": "mxfp4", "precision": "a8"}
    elif module.block_size is None:
        scales = [scale.float().flatten(1) for scale in scales]
        stored = {"format": "fp8_tensor"}
        if module.activation_scheme == "static":
            stored["input_scale"] = (
                getattr(module, f"{up}_activation_scale").detach().max().float().reshape(1)
            )
            stored["intermediate_scale"] = module.down_proj_activation_scale.detach().max().float().reshape(1)
    elif tuple(module.block_size) == (1, 32):
        stored = {"format": "mxfp8"}
    elif module.block_size[0] == module.block_size[1]:
        stored = {"format": "fp8_block", "block_size": module.block_size[0]}
    else:
        raise ValueError(
            f"weight_block_size: got {list(module.block_size)}; expected square blocks or [1, 32]"
        )
    return stored | {"w1": w1, "w2": w2, "w1_scale": scales[0], "w2_scale": scales[1]}


def _recognise_activation(module: ExpertsModule) -> Activation:
    """No flag describes it, so it is compared with each candidate, far enough out to meet any clamp."""
    magnitudes = torch.logspace(-2, 4, 37, dtype=torch.float64, device="cpu")
    values = torch.cat([-magnitudes, magnitudes])
    pairs = torch.cartesian_prod(values, values).view(len(values), -1, 2)
    z = pairs.flatten(1) if not module.is_concatenated else pairs.mT.flatten(1)
    with torch.no_grad():
        theirs = _apply_activation(module, z.clone())
    if not module.is_concatenated:
        z = gate_first(z)
    for candidate in _candidates(module):
        ours = activate(z, candidate, module.has_gate)
        if ours.shape == theirs.shape and torch.allclose(ours, theirs.double(), rtol=1e-5, atol=1e-6):
            return candidate
    inner = f" ({type(module.act_fn).__name__})" if hasattr(module, "act_fn") else ""
    raise ValueError(
        f"{type(module).__name__} applies an activation{inner} that briskmoe does not recognise; expected "
        f"one of {', '.join(NAMES)}"
    )


def _apply_activation(module: ExpertsModule, z: torch.Tensor) -> torch.Tensor:
    if not module.has_gate:
        return module.act_fn(z)
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(z)
    gate, up = z.chunk(2, -1)
    return module.act_fn(gate) * up


def _candidates(module: ExpertsModule) -> Iterator[Activation]:
    def numbers(*names: str, of: object = module) -> list[float]:
        values = (getattr(of, name, None) for name in names)
        return [value for value in values if isinstance(value, int | float) and 0 < value < float("inf")]

    limits = numbers("limit", "swiglu_limit")
    late = [Activation("swiglustep", limit) for limit in limits]
    if getattr(module, "limit_after_act", False):  # with a high limit, numbers hardly tell it from silu
        yield from late
    for limit in (None, *limits):
        for name in ("silu", "gelu", "gelu_tanh", "relu2"):
            yield Activation(name, limit)
    for limit in limits:
        for alpha in numbers("alpha", "swiglu_alpha"):
            yield Activation("swiglu", limit, alpha)
    yield from late
    caps = numbers("mlp_gate_softcap", "mlp_up_softcap", of=getattr(module, "config", None))
    if len(caps) == 2:
        yield Activation("situv2", beta=caps[0], linear_beta=caps[1])


def own_layout(module: ExpertsModule, plain: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """`plain` holds float w1 and w2 and their biases. They get the module's names and orientation."""
    tensors = {}
    for key, tensor in plain.items():
        if key.startswith("w1") and not module.is_concatenated:
            tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        name = "down_proj" if key.startswith("w2") else "gate_up_proj" if module.has_gate else "up_proj"
        is_transposed = module.is_transposed and tensor.dim() == 3
        tensors[name + key[2:]] = (tensor.mT if is_transposed else tensor).contiguous()
    return tensors
