"""One `prebuild` command builds every kernel that the self-check, loading and routing need."""

import pytest

from briskmoe.integrations.engines import self_check as checking
from serve_engine import count_dense_layers
from support import engine_checkpoints
from support.prebuilding import all_prebuilt
from support.stand_ins.sglang_cpu import as_rank, build_layer, load_layer, load_model, quant_config_of

MODELS = ["fp8_block", "compressed_channel", "compressed_int4", "gpt_oss", "qwen2_moe"]


@pytest.fixture(autouse=True)
def self_check(monkeypatch):
    """It runs, but launches that are only recorded leave no result to compare."""
    monkeypatch.setattr(checking, "_results", {})
    monkeypatch.setattr(checking, "_distance", lambda layers, run=checking._distance: (run(layers), 0.0)[1])


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model(name, tmp_path, monkeypatch):
    engine_checkpoints.save_model(name, tmp_path)
    with all_prebuilt(tmp_path, "--engine sglang", monkeypatch) as needed:
        model = load_model(tmp_path)
    assert any("top_k" in each for each in needed) and count_dense_layers(model) >= 2
    assert any("with_shared" in each for each in needed) == (name == "qwen2_moe")


@pytest.mark.parametrize("split", ["tp", "ep"])
def test_a_ranks_share(split, tmp_path, monkeypatch):
    engine_checkpoints.save("fp8_block", tmp_path, intermediate=384)  # a shard ends inside a block
    with all_prebuilt(tmp_path, f"--engine sglang --{split} 2", monkeypatch), as_rank(1, **{split: 2}):
        load_layer(build_layer(quant_config_of(tmp_path), intermediate=384), tmp_path)
