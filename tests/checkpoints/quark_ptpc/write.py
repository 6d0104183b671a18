"""Writes this folder with amd-quark 0.13, which is too large to install for every test run.

From the repository's root: PYTHONPATH=tests python tests/checkpoints/quark_ptpc/write.py
"""

from pathlib import Path

import torch
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from quark.torch.utils.llm import preprocess_for_quantization

from support import checkpoint_writers, tiny_models

folder = Path(__file__).parent
original = checkpoint_writers.unquantized(experts=2, hidden=64, intermediate=32)
model = tiny_models.tiny_model(
    "qwen3_moe", torch.bfloat16, 64, 32, num_experts=2, num_hidden_layers=1, head_dim=16, vocab_size=8
)
model.model.layers[0].mlp.experts.load_state_dict({"gate_up_proj": original.w1, "down_proj": original.w2})
preprocess_for_quantization(model)
quantizer = ModelQuantizer(LLMTemplate.get("qwen3_moe").get_config(scheme="ptpc_fp8"))
export_safetensors(quantizer.freeze(quantizer.quantize_model(model)), folder)
(folder / "generation_config.json").unlink()
