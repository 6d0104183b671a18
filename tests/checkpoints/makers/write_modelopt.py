"""Writes the ModelOpt folders here with nvidia-modelopt 0.49, which is too large to install for every run.

From the repository's root: PYTHONPATH=tests python tests/checkpoints/makers/write_modelopt.py [RECIPE ...]
"""

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint

from support import tiny_models
from support.maker_models import BLOCKS, SMALL, tokens, write_all

RECIPES = {
    "fp8": (SMALL, ("qwen3", mtq.FP8_DEFAULT_CFG)),
    "fp8_channel": (SMALL, ("qwen3", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG)),
    "fp8_block": (BLOCKS, ("qwen3", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG)),
    "mxfp8": (SMALL, ("qwen3", mtq.MXFP8_DEFAULT_CFG)),
    "mxfp4": (SMALL, ("qwen3", mtq.MXFP4_DEFAULT_CFG)),
    "nvfp4": (SMALL, ("qwen3", mtq.NVFP4_DEFAULT_CFG)),
    "int8_channel": (SMALL, ("qwen3", mtq.INT8_WEIGHT_ONLY_CFG)),
    "llama4_nvfp4": (SMALL, ("llama4", mtq.NVFP4_DEFAULT_CFG)),
    "llama4_fp8": (SMALL, ("llama4", mtq.FP8_DEFAULT_CFG)),
}


def as_llama4(qwen):
    """With the same experts, in Llama 4's transposed stacks."""
    sizes = {"num_hidden_layers": 1, "head_dim": 16, "num_local_experts": 2}
    model = tiny_models.tiny_model("llama4_text", torch.bfloat16, *SMALL, **sizes)
    model.config.architectures = [type(model).__name__]
    stacks = {name: stack.mT for name, stack in qwen.model.layers[0].mlp.experts.state_dict().items()}
    model.model.layers[0].feed_forward.experts.load_state_dict(stacks)
    return model


def quantize(model, folder, recipe):
    family, config = recipe
    model = as_llama4(model) if family == "llama4" else model
    export_hf_checkpoint(mtq.quantize(model, config, lambda each: each(tokens())), export_dir=folder)


if __name__ == "__main__":
    write_all("modelopt", RECIPES, quantize)
