"""Writes the Quark folders here with amd-quark 0.13, which is too large to install for every test run.

From the repository's root: PYTHONPATH=tests python tests/checkpoints/makers/write_quark.py [RECIPE ...]
"""

import torch
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from quark.torch.quantization.config import config as specs
from quark.torch.utils.llm import preprocess_for_quantization

from support.maker_models import BLOCKS, SMALL, in_fp8, tokens, write_all

OWN_SCHEMES = {
    "int8_channel": specs.Int8PerChannelSpec(ch_axis=0, symmetric=True).to_quantization_spec(),
    "int8_group": specs.Int8PerGroupSpec(ch_axis=1, group_size=32, symmetric=True).to_quantization_spec(),
}
for name, spec in OWN_SCHEMES.items():
    LLMTemplate.register_scheme(name, specs.QLayerConfig(weight=spec))
RECIPES = {
    "fp8": (SMALL, ("fp8", "reorder")),
    "fp8_channel": (SMALL, ("ptpc_fp8", "reorder")),
    "fp8_block": (BLOCKS, ("int8_channel", "reorder", "*.experts.*")),
    "mxfp4": (SMALL, ("mxfp4", "reorder")),
    "nvfp4": (SMALL, ("nvfp4", "reorder")),
    "int4": (SMALL, ("int4_wo_32", "reorder")),
    "int4_asymmetric": (SMALL, ("uint4_wo_32", "order")),
    "int4_channel": (SMALL, ("int4_wo_per_channel", "reorder")),
    "int4_fp8": (SMALL, ("int4_fp8", "reorder")),
    "int8_tensor": (SMALL, ("int8", "reorder")),
    "int8": (SMALL, ("int8_group", "reorder")),
    "int8_channel": (SMALL, ("int8_channel", "reorder")),
}


def quantize(model, folder, recipe):
    scheme, pack_method, *kept = recipe
    config = LLMTemplate.get("qwen3_moe").get_config(scheme=scheme)
    if kept:  # Quark rounds no blocks itself, but exports those of an FP8 model in the layers that it leaves
        model = in_fp8(model, folder.with_name("model"), modules_to_not_convert=["self_attn", "lm_head"])
        config.exclude = [*config.exclude, *kept]
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(config)
    quantized = quantizer.quantize_model(model, torch.utils.data.DataLoader(tokens()))
    export_safetensors(quantizer.freeze(quantized), folder, pack_method=pack_method)


if __name__ == "__main__":
    write_all("quark", RECIPES, quantize)
