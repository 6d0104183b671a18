"""The methods that came with one model or engine, and have no quantization library of their own."""

from briskmoe.checkpoints.integers import W4AFP8
from briskmoe.checkpoints.schemes import Module, Scheme, block_scheme, chosen, integer_scheme
from briskmoe.checkpoints.settings import first
from briskmoe.checkpoints.sources import Settings


def read_fp8(settings: Settings, module: Module) -> Scheme:
    key, stored_as = first(settings, "store_dtype", "expert_dtype")
    if module.routed and chosen(key, stored_as or "fp8", {"fp8": False, "fp4": True, "mxfp4": True}):
        return Scheme("mxfp4")
    is_static = settings.get("activation_scheme") == "static"
    # GPTQModel borrows this method's name, but its weight_scale_inv really is an inverse.
    divides = settings.get("weight_scale_semantics") == "inverse"
    if (block := settings.get("weight_block_size")) is not None:
        # DeepSeek-V3 stores UE8M0 scales as floats. transformers stores bytes, and adds "dequantize".
        dtype = "uint8" if settings.get("scale_fmt") == "ue8m0" and "dequantize" in settings else ""
        return block_scheme(
            "weight_block_size", block, static_scales=is_static, scale_divides=divides, scale_dtype=dtype
        )
    format = "fp8_channel" if settings.get("weight_scale_method") == "row" else "fp8_tensor"
    return Scheme(format, static_scales=is_static, scale_divides=divides)


def read_w4afp8(settings: Settings, module: Module) -> Scheme:
    if not module.routed:
        return block_scheme("weight_block_size", settings.get("weight_block_size") or [128, 128])
    group = settings.get("group_size", 128)
    return integer_scheme(module, 4, group, packing=W4AFP8, precision="a8", scale_dtype="float32")


def read_int8_blocks(settings: Settings, module: Module) -> Scheme:
    side = block_scheme("weight_block_size", settings["weight_block_size"]).group
    return integer_scheme(module, 8, side or 32, scale_dtype="float32", group_rows=side or 1)


def read_inkling2(settings: Settings, module: Module) -> Scheme:
    for group in settings["model"]["parameter_groups"]:
        is_quantized = group["compute_dtype"] not in ("float32", "bfloat16")
        if is_quantized and module.covered_by(name.removesuffix("_weight") for name in group["tensors"]):
            return Scheme(
                chosen("compute_dtype", group["compute_dtype"], {"mxfp8": "mxfp8", "nvfp4": "nvfp4"})
            )
    return Scheme()
