"""Plain expert tensors as compressed-tensors lays them out: a `Linear` for each projection of each expert."""

import math
from collections.abc import Mapping, Sequence

import torch

from briskmoe.checkpoints.sources import Settings
from briskmoe.formats.elements import decode_scale, pack_nibbles
from briskmoe.formats.groups import MX_GROUP, NVFP4_GROUP
from briskmoe.formats.registry import FORMATS

Plain = Mapping[str, torch.Tensor]  # as `Experts.state_dict` gives them

_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_FP4 = {"type": "float", "num_bits": 4, "symmetric": True}
_MX = {"strategy": "group", "group_size": MX_GROUP, "scale_dtype": "torch.uint8"}
_NV = {"strategy": "tensor_group", "group_size": NVFP4_GROUP, "scale_dtype": "torch.float8_e4m3fn"}
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True}
_INT8 = _INT4 | {"num_bits": 8}
# format: its name there, and its weights' settings
_STANDARD: dict[str, tuple[str, Settings]] = {
    "fp8_tensor": ("float-quantized", _FP8 | {"strategy": "tensor"}),
    "fp8_channel": ("float-quantized", _FP8 | {"strategy": "channel"}),
    "fp8_block": ("float-quantized", _FP8 | {"strategy": "block"}),
    "mxfp8": ("mxfp8-quantized", _FP8 | _MX),
    "mxfp4": ("mxfp4-pack-quantized", _FP4 | _MX),
    "nvfp4": ("nvfp4-pack-quantized", _FP4 | _NV),
    "int4_group": ("pack-quantized", _INT4 | {"strategy": "group"}),
    "int4_channel": ("pack-quantized", _INT4 | {"strategy": "channel"}),
    "int8_group": ("pack-quantized", _INT8 | {"strategy": "group"}),
    "int8_channel": ("pack-quantized", _INT8 | {"strategy": "channel"}),
}


def config_group(format: str, precision: str, block: int, plain: Plain) -> Settings:
    """An entry of config_groups, less its targets. Raises ValueError for weights that have no standard."""
    if format not in _STANDARD or plain["w1"].dtype == torch.float8_e4m3fnuz:
        raise ValueError(f"compressed-tensors has no format for {format} in {plain['w1'].dtype}")
    name, weights = _STANDARD[format]
    if format == "fp8_block":
        weights = weights | {"block_structure": [block, block]}
    elif format in ("int4_group", "int8_group"):
        weights = weights | _integer_groups(plain, FORMATS[format].values_per_code)
    precision = FORMATS[format].served_precision(precision)
    inputs: Settings | None
    if precision == "a16":
        inputs = None
    elif "input_scale" in plain:
        inputs = _FP8 | {"strategy": "tensor", "dynamic": False}
    elif format == "fp8_block":
        inputs = _FP8 | {"strategy": "group", "group_size": block, "dynamic": True}
    elif format == "mxfp8" or precision == "a4":
        inputs = weights | {"dynamic": True}
    else:
        inputs = _FP8 | {"strategy": "token", "dynamic": True}
    if "input_scale" in plain and precision != "a8":
        raise ValueError(f"compressed-tensors has no format for static FP8 scales at precision {precision}")
    return {"format": name, "weights": weights | {"dynamic": False}, "input_activations": inputs}


def _integer_groups(plain: Plain, width: int) -> Settings:
    symmetric = {f"{name}_zero_point" not in plain for name in ("w1", "w2")}
    if len(symmetric) > 1:
        raise ValueError("compressed-tensors has no format for zero points in only one projection")
    group = _common_group(plain, width)
    return ({"group_size": group} if group else {"strategy": "channel"}) | {"symmetric": symmetric.pop()}


def _common_group(plain: Plain, width: int) -> int:
    """A config has one size for all projections. It is 0 if they differ only because each is a whole row."""
    groups = {width * plain[name].shape[2] // plain[f"{name}_scale"].shape[2] for name in ("w1", "w2")}
    is_by_row = plain["w1_scale"].shape[2] == plain["w2_scale"].shape[2] == 1
    return 0 if is_by_row and len(groups) > 1 else math.gcd(*groups)


def quantization_config(groups: Sequence[Settings], ignore: Sequence[str]) -> Settings:
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(ignore),
    }


def expert_tensors(
    format: str, plain: Plain, up_names: Sequence[str], down_name: str
) -> dict[str, torch.Tensor]:
    """Copies, named like `0.gate_proj.weight`. `up_names` are those of gate and up, or of up alone."""
    tensors, width = {}, FORMATS[format].values_per_code
    group = _common_group(plain, width) if format.endswith("_group") else 0
    for stack, names, static in (("w1", up_names, "input_scale"), ("w2", [down_name], "intermediate_scale")):
        parts = {key.removeprefix(stack): value for key, value in plain.items() if key.startswith(stack)}
        for key in parts.keys() & {"_scale", "_zero_point"} if group else ():
            parts[key] = parts[key].repeat_interleave(
                width * parts[""].shape[2] // group // parts[key].shape[2], 2
            )
        if "_global_scale" in parts:
            parts["_global_scale"] = _reciprocal(parts["_global_scale"])
        for expert in range(len(plain[stack])):
            for position, name in enumerate(names):
                own = {key: value[expert].chunk(len(names))[position] for key, value in parts.items()}
                stored = _linear(format, own) | ({"input_scale": plain[static]} if static in plain else {})
                for suffix, tensor in stored.items():
                    tensors[f"{expert}.{name}.{suffix}"] = tensor.clone(memory_format=torch.contiguous_format)
    return tensors


def _linear(format: str, parts: Plain) -> dict[str, torch.Tensor]:
    codes, scale = parts[""], parts["_scale"]
    stored = {"weight_scale": decode_scale(scale) if format == "fp8_block" else scale}
    width = FORMATS[format].values_per_code
    if format.startswith("int"):
        shape = torch.tensor([len(codes), width * codes.shape[1]], device=codes.device)
        stored |= {"weight_packed": _words(codes), "weight_shape": shape}
    else:
        stored["weight" if width == 1 else "weight_packed"] = codes
    if "_zero_point" in parts:  # packed along the rows
        zeros = parts["_zero_point"].T
        stored["weight_zero_point"] = _words(pack_nibbles(zeros) if width == 2 else zeros).T
    if "_global_scale" in parts:
        stored["weight_global_scale"] = parts["_global_scale"]
    if "_bias" in parts:
        stored["bias"] = parts["_bias"]
    return stored


def _words(codes: torch.Tensor) -> torch.Tensor:
    """They hold unsigned values."""
    unsigned = codes.view(torch.uint8) ^ 0x80 if codes.dtype == torch.int8 else codes
    return unsigned.contiguous().view(torch.int32)


def _reciprocal(scale: torch.Tensor) -> torch.Tensor:
    """Some float32 numbers are the reciprocal of no other, so theirs is kept in float64."""
    exact = 1 / scale.double()
    return exact.float() if torch.equal((1 / exact.float().double()).float(), scale) else exact
