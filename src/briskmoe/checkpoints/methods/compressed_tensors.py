"""compressed-tensors, which llm-compressor writes."""

import re
from typing import Any

from briskmoe.checkpoints.schemes import (
    FP4_BY_GROUP,
    Module,
    Scheme,
    block_scheme,
    chosen,
    float8_format,
    integer_scheme,
    rotations,
)
from briskmoe.checkpoints.settings import unsupported
from briskmoe.checkpoints.sources import Settings


def read(settings: Settings, module: Module) -> Scheme:
    # The other transforms are already in the weights, or cancel between queries and keys.
    transforms = ((settings.get("transform_config") or {}).get("config_groups") or {}).values()
    if any(step["location"] in ("input", "output") for each in transforms for step in each["apply"]):
        raise rotations("transform_config")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    chosen("sparsity_config.format", sparsity, {"dense": None})
    group = _group_for(list((settings["config_groups"] or {}).values()), module)
    if group is None or group["weights"] is None:
        return Scheme()
    weights, details = group["weights"], _activations(group.get("input_activations"))
    if weights.get("actorder") in ("group", "dynamic", True):
        raise unsupported("actorder (activation reordering)", weights["actorder"], "null or weight")
    strategy, size = weights.get("strategy"), weights.get("group_size")
    match f"{weights['type']}{weights['num_bits']}":
        case "int4" | "int8":
            if strategy == "block":
                side = block_scheme("block_structure", weights.get("block_structure")).group
                size, details["group_rows"] = side or 32, side or 1
            elif strategy in ("channel", "tensor"):
                size, details["group_rows"] = None, int(strategy == "channel")
            zero_points = weights.get("symmetric") is False
            return integer_scheme(module, weights["num_bits"], size, zero_points, **details)
        case "float4":
            return Scheme(chosen("group_size", size, FP4_BY_GROUP), **details)
        case "float8" if strategy == "block":
            return block_scheme("block_structure", weights.get("block_structure"), **details)
        case "float8":
            return Scheme(float8_format(strategy or "tensor", size), **details)
        case element:
            raise unsupported("the weights' type", element, "float8, float4, int8 or int4")


def _activations(inputs: Settings | None) -> dict[str, Any]:
    if not inputs or inputs["num_bits"] > 8:
        return {"precision": "a16"}
    is_mxfp4 = (inputs["type"], inputs["num_bits"], inputs.get("group_size")) == ("float", 4, 32)
    is_fp8 = (inputs["type"], inputs["num_bits"]) == ("float", 8)
    is_static = is_fp8 and not inputs.get("dynamic") and inputs.get("strategy") in (None, "tensor")
    return {"precision": "a4" if is_mxfp4 else "a8", "static_scales": is_static}


def _group_for(groups: list[Settings], module: Module) -> Settings | None:
    """A group that names the module wins over one that names its class."""
    classes = "Linear|.*(Experts|MoE)" if module.routed else "Linear"
    by_name = (group for group in groups if module.covered_by(group["targets"]))
    by_class = (group for group in groups if any(re.fullmatch(classes, each) for each in group["targets"]))
    only = groups[0] if len(groups) == 1 and module.known_quantized else None
    return next(by_name, None) or next(by_class, only)
