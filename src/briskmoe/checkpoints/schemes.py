"""What a quantization config says that the tensors cannot: block size, activation precision, refusals."""

import fnmatch
import re
from dataclasses import dataclass
from typing import Any

from briskmoe.checkpoints.files import Checkpoint
from briskmoe.checkpoints.model_config import ModelConfig

Settings = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    block: int = 0  # the side of an FP8 block; 0 if the config names none
    int4: str = ""  # the format of int32 words, which only compressed-tensors' INT4 may have
    precision: str | None = None  # of the activations that the checkpoint was made for
    zero_points: bool = False


def quantization_settings(checkpoint: Checkpoint) -> Settings | None:
    settings = ModelConfig(checkpoint.config).settings.get("quantization_config")
    if settings is None and (modelopt := checkpoint.read_json("hf_quant_config.json")):
        settings = modelopt.get("quantization", modelopt)
        if isinstance(settings, dict):
            settings = settings | {"quant_method": "modelopt"}
    if settings is not None and not isinstance(settings, dict):
        raise ValueError(f"config.json: quantization_config is {settings!r}; expected a JSON object")
    return settings


def scheme_of(settings: Settings | None, module: str) -> Scheme:
    """The scheme of the projection named `module`. Raises ValueError for one that has no kernels."""
    if not settings:
        return Scheme()
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    if not isinstance(method, str) or method not in _READERS:
        raise _unsupported("quant_method", method, f"one of {', '.join(_READERS)}")
    try:
        return _READERS[method](settings, module)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(
            f"config.json: quantization_config is not laid out as {method} writes it: {error!r}"
        ) from None


def _unsupported(key: str, value: object, expected: str) -> ValueError:
    return ValueError(f"config.json: {key} is {value!r}, which is not supported; expected {expected}")


def _block_side(key: str, shape: Any) -> int:
    if shape is None or shape == [1, 32]:  # the latter is how MXFP8 is sometimes declared
        return 0
    if not (isinstance(shape, list) and len(shape) == 2 and shape[0] == shape[1]):
        raise _unsupported(key, shape, "square blocks")
    if type(shape[0]) is not int or shape[0] <= 0 or shape[0] % 32:
        raise _unsupported(key, shape, "a side that is a multiple of 32")
    return shape[0]


def _plain(settings: Settings, module: str) -> Scheme:
    return Scheme(block=_block_side("weight_block_size", settings.get("weight_block_size")))


def _modelopt(settings: Settings, module: str) -> Scheme:
    algorithm = str(settings.get("quant_algo"))
    if not re.search("FP[48]|MIXED", algorithm) or "AWQ" in algorithm:
        raise _unsupported("quant_algo", algorithm, "an FP8 or FP4 scheme without AWQ")
    return Scheme()


def _compressed_tensors(settings: Settings, module: str) -> Scheme:
    if settings.get("transform_config"):
        raise ValueError(
            "config.json: transform_config asks for rotations of the activations, which are not supported"
        )
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _unsupported("sparsity_config.format", sparsity, "dense")
    group = _group_for(list(settings["config_groups"].values()), module)
    if group is None:
        return Scheme()
    weights, inputs = group["weights"], group.get("input_activations")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _unsupported("actorder (activation reordering)", weights["actorder"], "null or weight")
    element = f"{weights['type']}{weights['num_bits']}"
    if element not in ("float8", "float4", "int4"):
        raise _unsupported("the weights' type", element, "float8, float4 or int4")
    precision = "a16"
    if inputs and inputs["num_bits"] <= 8:
        is_mxfp4 = (inputs["type"], inputs["num_bits"], inputs.get("group_size")) == ("float", 4, 32)
        precision = "a4" if is_mxfp4 else "a8"
    int4 = "int4_channel" if weights.get("strategy") == "channel" else "int4_group"
    block = _block_side("block_structure", weights.get("block_structure"))
    return Scheme(block, int4 if element == "int4" else "", precision, weights.get("symmetric") is False)


def _group_for(groups: list[Settings], module: str) -> Settings | None:
    """A group that names the module wins over one that names its class."""
    for group in groups:
        for target in group["targets"]:
            if target == module or (target.startswith("re:") and re.match(target[3:], module)):
                return group
    by_class = (group for group in groups if "Linear" in group["targets"])
    return next(by_class, groups[0] if len(groups) == 1 else None)


def _quark(settings: Settings, module: str) -> Scheme:
    for algorithm in settings.get("algo_config") or ():
        if algorithm.get("online_r1_rotation") or algorithm.get("r4"):
            raise ValueError(
                "config.json: algo_config asks for rotations of the activations, which are not supported"
            )
    overrides = settings.get("layer_quant_config") or {}
    matching = (override for pattern, override in overrides.items() if fnmatch.fnmatchcase(module, pattern))
    chosen = next(matching, None) or settings["global_quant_config"]
    weights, inputs = chosen["weight"], chosen.get("input_tensors")
    if weights is None:
        return Scheme()
    if isinstance(weights, list):
        raise _unsupported("weight", [stage["dtype"] for stage in weights], "one stage of quantization")
    if weights["dtype"] not in ("fp8_e4m3", "fp4"):
        raise _unsupported("weight.dtype", weights["dtype"], "fp8_e4m3 or fp4")
    precision = (
        {"fp4": "a4", "float16": "a16", "bfloat16": "a16"}.get(inputs["dtype"], "a8") if inputs else "a16"
    )
    return Scheme(block=_block_side("block_size", weights.get("block_size")), precision=precision)


_READERS = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _plain,
    "modelopt": _modelopt,
    "mxfp4": _plain,
    "mxfp8": _plain,
    "quark": _quark,
}
