"""New weights, through SGLang's own updater."""

import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import briskmoe
from support import engine_checkpoints
from support.stand_ins.sglang_cpu import batch, forward, layer_of, load_model, updater_of

BATCH = batch()


def computes(model, saved, precision=None):
    x, weights, ids = BATCH
    return torch.equal(
        forward(layer_of(model), *BATCH), briskmoe.fused_moe(x, saved, weights, ids, precision)
    )


def tensors_of(folder):
    return list(load_file(folder / "model.safetensors").items())


@pytest.fixture
def served(tmp_path):
    """A model, its updater, its experts, and other experts, which are saved in `new`."""
    old, new = (
        engine_checkpoints.save("fp8_block", tmp_path / name, seed)
        for seed, name in enumerate(["old", "new"])
    )
    model = load_model(tmp_path / "old")
    return model, updater_of(model, tmp_path / "old"), old, new


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("bf16", None),
        ("fp8_block", None),
        ("modelopt_mxfp8", "a16"),
        ("compressed_int4", None),
        ("modelopt_nvfp4", None),
    ],
)
def test_from_disk_after_a_dummy_start(name, precision, tmp_path):
    from sglang.srt.runtime_context import get_model

    saved = engine_checkpoints.save(name, tmp_path)
    with get_model().override(load_format="dummy"):
        model = load_model(tmp_path, "dummy")
    assert forward(layer_of(model), *BATCH).isfinite().all()
    done, message = updater_of(model, tmp_path).update_weights_from_disk(str(tmp_path), "auto")
    assert done, message
    assert computes(model, saved, precision)


def test_a_session_keeps_what_it_does_not_replace(served, tmp_path):
    model, updater, old, new = served
    for part, result in (("self_attn", old), ("down_proj", None), ("gate_proj", None), ("up_proj", new)):
        updater.begin_weight_update()
        with pytest.raises(RuntimeError, match="end the update first"):
            forward(layer_of(model), *BATCH)
        assert updater.load_weights_from_distributed(
            [item for item in tensors_of(tmp_path / "new") if part in item[0]]
        )[0]
        assert updater.end_weight_update(run_post_load=False) is None
        assert result is None or computes(model, result)


def test_from_the_checkpoint_engine(served, tmp_path, monkeypatch):
    model, updater, old, new = served
    assert not updater.update_weights_from_ipc(mock.Mock())[0]  # the checkpoint engine is not installed
    assert computes(model, old)
    worker = mock.Mock(
        update_weights_from_ipc=lambda handles: model.load_weights(tensors_of(tmp_path / "new"))
    )
    module = mock.Mock(SGLangCheckpointEngineWorkerExtensionImpl=lambda runner: worker)
    monkeypatch.setitem(sys.modules, "sglang.srt.checkpoint_engine.checkpoint_engine_worker", module)
    assert updater.update_weights_from_ipc(mock.Mock())[0]
    assert computes(model, new)


def test_loading_outside_an_update_is_refused(served, tmp_path):
    model, _, old, _ = served
    with pytest.raises(RuntimeError, match="briskmoe has packed these experts"):
        model.load_weights(tensors_of(tmp_path / "new"))
    assert computes(model, old)


@pytest.mark.parametrize("name", ["fp8_block", "modelopt_nvfp4", "fp8_static"])
def test_load_balancing_moves_whole_experts(name, tmp_path):
    from sglang.srt.runtime_context import get_exec

    engine_checkpoints.save(name, tmp_path)
    with get_exec().moe.override(enable_eplb=True):
        model = load_model(tmp_path)
    x, weights, ids = BATCH
    before = forward(layer_of(model), x, weights, ids)
    for tensor in model.model.layers[0].mlp.get_moe_weights():
        tensor.copy_(tensor.roll(1, 0))
    assert torch.equal(forward(layer_of(model), x, weights, (ids + 1) % 4), before)
