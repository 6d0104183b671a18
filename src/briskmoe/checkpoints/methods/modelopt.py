"""NVIDIA's Model Optimizer."""

from briskmoe.checkpoints.methods.model_vendors import read_w4afp8
from briskmoe.checkpoints.schemes import Module, Scheme, chosen, integer_scheme
from briskmoe.checkpoints.settings import unsupported
from briskmoe.checkpoints.sources import Settings

_FLOATS = {
    "FP8": Scheme("fp8_tensor", static_scales=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_channel"),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), Scheme("fp8_block", 128)),
    **dict.fromkeys(("NVFP4", "FP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), Scheme("nvfp4")),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"), Scheme("mxfp4")),
    "MXFP8": Scheme("mxfp8"),
}


def read(settings: Settings, module: Module) -> Scheme:
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        return _scheme("quant_algo", settings, module)
    if settings.get("quantized_layers"):
        return listed(settings, module) or Scheme()
    # SGLang takes this for W4AFP8. Tensors in any other format speak for themselves.
    if module.known_quantized:
        return read_w4afp8(settings, module)
    raise unsupported("quantized_layers", None, "a list of the layers of MIXED_PRECISION")


def listed(settings: Settings, module: Module) -> Scheme | None:
    """ModelOpt lists the layers that it changed, also in a model that came quantized by another method."""
    layers = settings.get("quantized_layers")
    if not layers or (entry := module.covered_by(layers)) is None:
        return None
    # This is how TensorRT-LLM's converter declares W4AFP8.
    if str(layers[entry]["quant_algo"]).upper() == "W4A8_AWQ" and module.routed:
        return read_w4afp8(layers[entry], module)
    return _scheme(f"the quant_algo of {entry}", layers[entry], module)


def _scheme(key: str, settings: Settings, module: Module) -> Scheme:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm == "INT8_PB_WO":
        groups = [group["weights"] for group in (settings.get("config_groups") or {}).values()]
        size = (groups[0] if groups and "group_size" not in settings else settings)["group_size"]
        return integer_scheme(module, 8, size, scale_dtype="float32")
    return chosen(key, algorithm, _FLOATS | {"W8A16": integer_scheme(module, 8, None)})
