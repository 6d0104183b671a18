"""AMD's Quark."""

from typing import Any

from briskmoe.checkpoints.integers import Packing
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

_BITS = {"fp8_e4m3": 8, "fp4": 4, "int8": 8, "uint8": 8, "int4": 4, "uint4": 4}
# Two stages, and which of them gives the codes. The other is one scale for the whole matrix.
_TWO_STAGES = {("fp4", "fp8_e4m3"): 0, ("fp8_e4m3", "int4"): 1}


def read(settings: Settings, module: Module) -> Scheme:
    if any(each.get("online_r1_rotation") or each.get("r4") for each in settings.get("algo_config") or ()):
        raise rotations("algo_config")
    by_name = settings.get("layer_quant_config") or {}
    by_class = settings.get("layer_type_quant_config") or {}
    entry = module.covered_by(by_name) if by_name else None
    own = by_name[entry] if entry else by_class.get("Linear") or settings["global_quant_config"]
    if own["weight"] is None:
        return Scheme()
    weights, details = _stage_of_codes(own["weight"]), _activations(own.get("input_tensors"))
    dtype, size = weights["dtype"], weights.get("group_size")
    bits = chosen("weight.dtype", dtype, _BITS)
    if dtype == "fp4":
        return Scheme(chosen("group_size", size or 32, FP4_BY_GROUP), **details)
    if "int" in dtype:
        by_group = weights["qscheme"] == "per_group"
        order = (settings.get("export") or {}).get("pack_method", "reorder")
        is_reordered = chosen("pack_method", order, {"reorder": True, "order": False}) and bits == 4
        packing = Packing(by_group, by_group, is_reordered, signed=dtype.startswith("int"))
        details["group_rows"] = int(weights["qscheme"] != "per_tensor")
        zero_points = dtype.startswith("uint") or weights.get("symmetric") is False
        return integer_scheme(module, bits, size if by_group else None, zero_points, packing, **details)
    if weights.get("block_size"):
        return block_scheme("block_size", weights["block_size"], **details)
    return Scheme(float8_format(weights["qscheme"].removeprefix("per_"), size), **details)


def _stage_of_codes(stages: Settings | list[Settings]) -> Settings:
    if not isinstance(stages, list):
        return stages
    dtypes = tuple(stage["dtype"] for stage in stages)
    index = 0 if len(stages) == 1 else _TWO_STAGES.get(dtypes)  # type: ignore[arg-type]
    if index is None or (len(stages) == 2 and stages[1 - index]["qscheme"] != "per_tensor"):
        raise unsupported("weight", list(dtypes), "one stage, NVFP4, or INT4 after FP8 by tensor")
    return stages[index]


def _activations(stages: Settings | list[Settings] | None) -> dict[str, Any]:
    if not stages:
        return {"precision": "a16"}
    inputs = stages[0] if isinstance(stages, list) else stages
    precision = {"fp4": "a4", "float16": "a16", "bfloat16": "a16"}.get(inputs["dtype"], "a8")
    is_static = inputs.get("is_dynamic") is False and inputs.get("qscheme") == "per_tensor"
    return {"precision": precision, "static_scales": is_static and inputs["dtype"] == "fp8_e4m3"}
