"""Writes the AutoRound folders here with auto-round 0.16.1, which is too large to install for every run.

From the repository's root: PYTHONPATH=tests python tests/checkpoints/makers/write_autoround.py [RECIPE ...]
"""

from auto_round import AutoRound

from support.maker_models import BLOCKS, SHORT_GROUP, SMALL, save_with_tokenizer, tokens, write_all

_INT4 = {"scheme": "W4A16", "group_size": 32}
RECIPES = {
    "int4": (SMALL, _INT4),
    "int4_asymmetric": (SMALL, _INT4 | {"sym": False}),
    "int4_awq": (SMALL, _INT4 | {"sym": False, "format": "auto_round:auto_awq"}),
    "int4_as_gptq": (SMALL, _INT4 | {"format": "auto_gptq"}),
    "int4_short_group": (SHORT_GROUP, {"scheme": "W4A16"}),
    "int4_int8_attention": (SMALL, _INT4 | {"layer_config": {"self_attn": {"bits": 8}}}),
    "int8": (SMALL, _INT4 | {"layer_config": {"experts": {"bits": 8}}}),
    "mxfp4": (SMALL, {"scheme": "MXFP4"}),
    "mxfp8": (SMALL, {"scheme": "MXFP8"}),
    "nvfp4": (SMALL, {"scheme": "NVFP4"}),
    "fp8_static": (SMALL, {"scheme": "FP8_STATIC"}),
    "fp8_block": (BLOCKS, {"scheme": "FP8_BLOCK"}),
}


def quantize(model, folder, recipe):
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "enable_torch_compile": False}
    options |= {"dataset": [tokens()], "nsamples": 1, "seqlen": 32, "batch_size": 1} | recipe
    format = options.pop("format", "auto_round")
    source = save_with_tokenizer(model, folder.with_name("model"))
    AutoRound(source, **options).quantize_and_save(str(folder), format=format)


if __name__ == "__main__":
    write_all("autoround", RECIPES, quantize)
