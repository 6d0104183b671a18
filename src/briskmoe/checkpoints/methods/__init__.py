"""For each quant_method, the function that finds a module's scheme in its settings."""

from collections.abc import Callable

from briskmoe.checkpoints.methods import compressed_tensors, gptq, model_vendors, modelopt, quark
from briskmoe.checkpoints.schemes import Module, Scheme, integer_scheme
from briskmoe.checkpoints.sources import Settings

READERS: dict[str, Callable[[Settings, Module], Scheme]] = {
    "auto-round": gptq.read_auto_round,
    "awq": gptq.read_awq,
    "blockwise_int8": model_vendors.read_int8_blocks,
    "compressed-tensors": compressed_tensors.read,
    "fp8": model_vendors.read_fp8,
    "gptq": gptq.read_gptq,
    "inkling2": model_vendors.read_inkling2,
    "modelopt": modelopt.read,
    "mxfp4": lambda settings, module: Scheme("mxfp4"),
    "mxfp8": lambda settings, module: Scheme("mxfp8"),
    "quark": quark.read,
    "w4afp8": model_vendors.read_w4afp8,
    "w8a8_fp8": lambda settings, module: Scheme("fp8_channel"),
    "w8a8_int8": lambda settings, module: integer_scheme(module, 8, None),
}
ALIASES = {
    **dict.fromkeys(("auto_round", "intel/auto-round"), "auto-round"),
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    "compressed_tensors": "compressed-tensors",
}
