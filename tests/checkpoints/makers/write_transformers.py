"""Writes the transformers folders here with the FP8 quantizer of transformers 5.27.1.

From the repository's root: PYTHONPATH=tests python tests/checkpoints/makers/write_transformers.py
"""

from support.maker_models import BLOCKS, SMALL, in_fp8, write_all

RECIPES = {
    "fp8": (SMALL, {"weight_block_size": None}),
    "fp8_block_ue8m0": (BLOCKS, {"scale_fmt": "ue8m0"}),
    "mxfp8": (SMALL, {"weight_block_size": (1, 32), "scale_fmt": "ue8m0"}),
}


def quantize(model, folder, recipe):
    """In stacks. By default it would split the weights but not their scales, which it cannot read back."""
    in_fp8(model, folder.with_name("model"), **recipe).save_pretrained(folder, save_original_format=False)


if __name__ == "__main__":
    write_all("transformers", RECIPES, quantize)
