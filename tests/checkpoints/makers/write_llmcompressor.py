"""Writes the llm-compressor folders here with llmcompressor 0.15, which needs transformers 5.21 or older.

From the repository's root: PYTHONPATH=tests python tests/checkpoints/makers/write_llmcompressor.py
"""

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM

from support.maker_models import BLOCKS, SMALL, save_with_tokenizer, tokens, write_all

_GROUPS = {"group_size": 32}
RECIPES = {  # a preset, and what changes in its weights' settings
    "fp8": (SMALL, ("FP8", {})),
    "fp8_channel": (SMALL, ("FP8_DYNAMIC", {})),
    "fp8_block": (BLOCKS, ("FP8_BLOCK", {})),
    "mxfp8": (SMALL, ("MXFP8", {})),
    "mxfp4": (SMALL, ("MXFP4", {})),
    "nvfp4": (SMALL, ("NVFP4", {})),
    "int4": (SMALL, ("W4A16", _GROUPS)),
    "int4_asymmetric": (SMALL, ("W4A16_ASYM", _GROUPS)),
    "int4_w4a8": (SMALL, ("W4A8", _GROUPS)),
    "int8_channel": (SMALL, ("W8A8", {})),
    "int8": (SMALL, ("W8A16", _GROUPS | {"strategy": "group"})),
}


def quantize(model, folder, recipe):
    scheme = preset_name_to_scheme(recipe[0], ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=recipe[1])
    model = AutoModelForCausalLM.from_pretrained(save_with_tokenizer(model, folder.with_name("model")))
    modifier = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*mlp.gate$"])
    oneshot(model=model, recipe=modifier, dataset=torch.utils.data.DataLoader([{"input_ids": tokens()[0]}]))
    model.save_pretrained(folder, save_compressed=True)


if __name__ == "__main__":
    write_all("llmcompressor", RECIPES, quantize)
