"""The self-check against SGLang's own method, which runs 16-bit experts on a CPU, and made-up successors."""

import pytest
import torch

import briskmoe
from briskmoe.integrations import sglang as plugin
from support import engine_checkpoints
from support.oracles import oracle
from support.stand_ins.sglang_cpu import batch, build_layer, forward, load_layer


@pytest.fixture(autouse=True)
def self_check(monkeypatch, unforced_on):
    """Gives the distances that it has found."""
    unforced_on("sm_90")
    monkeypatch.setattr("briskmoe.integrations.engines.self_check._results", results := {})
    return results.values()


@pytest.fixture
def swapping(monkeypatch):
    """Makes SGLang's method take the up rows first in the layers for which a function holds."""
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    def install(is_up_first):
        def process(method, layer):
            if is_up_first(layer):
                layer.w13_weight.data = torch.cat(layer.w13_weight.chunk(2, 1)[::-1], 1)

        monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", process)

    return install


def assert_computes(layer, experts):
    x, weights, ids = batch()
    expected = briskmoe.fused_moe(x, experts, weights, ids)
    assert oracle.relative_error(forward(layer, x, weights, ids), expected) < oracle.WHOLE_ERROR["a16"]


def test_each_kind_of_layer_is_checked_once(self_check, reasons, tmp_path):
    saved, state = engine_checkpoints.save("bf16", tmp_path), torch.get_rng_state()
    for _ in range(2):
        assert_computes(load_layer(build_layer(), tmp_path), saved)
    (distance,) = self_check
    assert 0 < distance < 0.01 and reasons() == ["briskmoe serves unquantized experts"]
    assert torch.equal(torch.get_rng_state(), state)


def test_an_activation_that_sglang_computes_differently_stays(reasons):
    """Its CPU code ignores the limit."""
    assert build_layer(swiglu_limit=2.0).weight_load_method is None
    (message,) = reasons()
    assert "off the engine's own result" in message


def test_a_changed_layout_stays_with_sglang(swapping, reasons, tmp_path):
    swapping(lambda layer: True)
    w1, w2 = engine_checkpoints.save("bf16", tmp_path).dequantize()
    up_first = briskmoe.Experts.from_float(torch.cat(w1.chunk(2, 1)[::-1], 1), w2)
    assert_computes(load_layer(build_layer(), tmp_path), up_first)
    (message,) = reasons()
    assert message.startswith(
        "briskmoe leaves experts to SGLang: in the self-check, unquantized experts were"
    )


def test_a_flag_that_the_model_sets_later_is_checked_too(swapping, tmp_path):
    swapping(lambda layer: getattr(layer, "up_first", False))
    saved = engine_checkpoints.save("bf16", tmp_path)
    harmless, harmful = build_layer(), build_layer()
    harmless.is_last = harmful.up_first = True
    assert_computes(load_layer(harmless, tmp_path), saved)
    with pytest.raises(RuntimeError, match=r"^the model set up_first on .* after briskmoe had accepted it"):
        load_layer(harmful, tmp_path)


def test_no_hook_is_registered_if_one_has_lost_its_target(monkeypatch):
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.plugins.hook_registry import HookRegistry

    monkeypatch.delattr(WeightUpdater, "update_weights_from_ipc")
    monkeypatch.setattr(HookRegistry, "register", lambda *hook: pytest.fail("a hook was registered"))
    with pytest.raises(AttributeError, match="update_weights_from_ipc"):  # which SGLang logs
        plugin.register()
