"""GPTQ and AWQ, and AutoRound, which packs its integers as they do."""

import re

from briskmoe.checkpoints.integers import AUTOGPTQ, AWQ, GPTQ_V2, GPTQMODEL
from briskmoe.checkpoints.schemes import Module, Scheme, block_scheme, chosen, integer_scheme, rotations
from briskmoe.checkpoints.settings import first, unsupported
from briskmoe.checkpoints.sources import Settings

_AUTO_ROUND_PACKINGS = {
    "auto_round": GPTQ_V2,
    "auto_round:gptqmodel": GPTQ_V2,
    "auto_round:auto_gptq": AUTOGPTQ,
    "auto_round:auto_awq": AWQ,
}
_AUTO_ROUND_FLOATS = {("mx_fp", 4): "mxfp4", ("mx_fp", 8): "mxfp8", ("nv_fp", 4): "nvfp4"}


def read_awq(settings: Settings, module: Module) -> Scheme:
    if (own := _with_dynamic_rules(settings, module)) is None:
        return Scheme()
    key, layout = first(own, "version", "format", "checkpoint_format")
    chosen(key, str(layout or "gemm").lower(), {"gemm": None})
    bits, group = first(own, "bits", "w_bit")[1], first(own, "group_size", "q_group_size")[1] or 128
    return integer_scheme(module, bits, group, own.get("zero_point", True), AWQ, scale_dtype="float16")


def read_gptq(settings: Settings, module: Module) -> Scheme:
    inside = [name for step in settings.get("modules_in_block_to_quantize") or () for name in step]
    if inside and not (module.known_quantized or module.covered_by(inside)):
        return Scheme()
    if (own := _with_dynamic_rules(settings, module)) is None:
        return Scheme()
    key, layout = first(own, "checkpoint_format", "format")
    if layout == "gemm":  # GPTQModel can round as GPTQ does, and pack as AWQ does
        return read_awq({"zero_point": not own.get("sym", True)} | own, module)
    group = own.get("group_size", 128)
    if own.get("desc_act") and not own.get("static_groups") and group != -1:
        raise unsupported("desc_act (activation reordering)", own["desc_act"], "false")
    chosen("pack_dtype", own.get("pack_dtype") or "int32", {"int32": None})
    if own.get("is_marlin_format"):
        raise unsupported("is_marlin_format", True, "false")
    first_version = GPTQMODEL if "gptqmodel" in str(own.get("meta")) else AUTOGPTQ
    packing = chosen(key, layout or "gptq", {"gptq": first_version, "gptq_v2": GPTQ_V2})
    zero_points = not own.get("sym", True)
    return integer_scheme(module, own.get("bits"), group, zero_points, packing, scale_dtype="float16")


def _with_dynamic_rules(settings: Settings, module: Module) -> Settings | None:
    """GPTQModel's settings for one module; None for one that it left out."""
    if settings.get("rotation"):
        raise rotations("rotation")
    for rule, changes in (settings.get("dynamic") or {}).items():
        if module.covered_by(["re:" + re.sub("^[+-]:", "", rule)]):
            is_left_out = rule.startswith("-:") and not module.known_quantized
            return None if is_left_out else settings | (changes or {})
    return settings


def read_auto_round(settings: Settings, module: Module) -> Scheme:
    key, rotation = first(settings, "rotation_config", "spinquant_config", "hadamard_config")
    if rotation:
        raise rotations(key)
    blocks = first(settings, "block_name_to_quantize", "to_quant_block_names")[1] or ()
    blocks = [name.strip() for name in blocks.split(",")] if isinstance(blocks, str) else blocks
    blocks = [name for each in blocks for name in (each if isinstance(each, list) else [each])]
    extra = settings.get("extra_config") or {}
    if entry := module.covered_by(extra):
        settings = settings | {key: value for key, value in extra[entry].items() if value is not None}
    elif blocks and not (module.known_quantized or module.covered_by(blocks)):
        return Scheme()
    bits, group, kind = settings["bits"], settings.get("group_size", 128), settings.get("data_type", "int")
    if bits >= 16:
        return Scheme()
    if kind.startswith("int"):
        key, name = first(settings, "packing_format", "backend")
        packing = chosen(
            key, "auto_round:auto_gptq" if name in (None, "auto") else name, _AUTO_ROUND_PACKINGS
        )
        return integer_scheme(
            module, bits, group, not settings.get("sym", True), packing, scale_dtype="float16"
        )
    inputs = settings.get("act_bits") or 16
    precision = "a16" if inputs > 8 else "a8" if inputs > 4 else "a4"
    if kind.startswith("fp") and bits == 8:
        if isinstance(group, list):
            return block_scheme("group_size", group, precision=precision)
        format = chosen("group_size", group, {0: "fp8_tensor", -1: "fp8_channel"})
        return Scheme(format, precision=precision, static_scales=settings.get("act_dynamic") is False)
    if (kind[:5], bits) not in _AUTO_ROUND_FLOATS:
        raise unsupported(f"data_type, at {bits} bits,", kind, "int, FP8, MXFP8, MXFP4 or NVFP4")
    return Scheme(_AUTO_ROUND_FLOATS[kind[:5], bits], precision=precision)
