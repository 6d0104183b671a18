"""One `prebuild` command builds every kernel that loading and routing need."""

import pytest

from serve_engine import count_dense_layers
from support import engine_checkpoints
from support import vllm_layers as vllm
from support.prebuilding import all_prebuilt
from support.stand_ins import cutlass

MODELS = [
    "bf16",
    "fp8_block",
    "fp8_static",
    "modelopt_nvfp4",
    "awq",
    "compressed_w8a8",
    "gpt_oss",
    "glm4_moe",
    "glm4_moe+fp8_block",
    "glm4_moe+fp8_dynamic",
    "glm4_moe+compressed_channel",
    "qwen3_next",
]


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model(name, tmp_path, monkeypatch):
    engine_checkpoints.save_model(name, tmp_path)
    cutlass.install(monkeypatch)
    with (
        all_prebuilt(tmp_path, "--engine vllm --max-tokens 64", monkeypatch) as needed,
        vllm.configured(model_config=vllm.model_config(tmp_path)) as config,
    ):
        config.scheduler_config.max_num_batched_tokens = 64
        vllm.run_block(model := vllm.load_model())
    assert any("top_k" in each for each in needed) and count_dense_layers(model) >= 2
    assert any("with_shared" in each for each in needed) == name.startswith(("glm4_moe", "qwen3_next"))
