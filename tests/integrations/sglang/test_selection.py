"""What is left to SGLang is built as if the plug-in were off, and the log says why."""

import importlib.metadata
import logging

import pytest
import torch

from briskmoe.integrations import sglang as plugin
from support.stand_ins.sglang_cpu import build_layer


@pytest.fixture
def reasons(caplog):
    from briskmoe.integrations.sglang._hooks import _log_once

    _log_once.cache_clear()
    caplog.set_level(logging.INFO, "briskmoe.sglang")
    return lambda: [record.message for record in caplog.records if record.name == "briskmoe.sglang"]


def assert_left_alone(reasons, reason, **options):
    for _ in range(2):
        layer = build_layer(**options)
    assert type(layer.quant_method).__module__.startswith("sglang.") and layer.weight_load_method is None
    (logged,) = reasons()
    assert logged.startswith("briskmoe leaves experts to SGLang") and reason in logged


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(activation="silu_rounded"), "activation is silu_rounded"),
        (dict(activation="relu2", is_gated=False, gemm1_clamp_limit=3.0), "limit 3.0"),
        (dict(gemm1_alpha=1.7, gemm1_clamp_limit=7.0, gemm1_beta=0.0), "beta 0.0"),
        (dict(params_dtype=torch.float32), "torch.float32"),
        (dict(hidden=48), "not multiples of 32"),
    ],
    ids=range(5),
)
def test_layers(options, reason, reasons):
    assert_left_alone(reasons, reason, **options)


def test_a_models_own_class_keeps_what_it_set_before_it_was_built(reasons):
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

    class Own(FusedMoE):
        def __init__(self):
            self.mine = 1
            super().__init__(4, 256, 256, 0, 2, params_dtype=torch.bfloat16)

    assert Own().mine == 1 and reasons() == ["briskmoe leaves experts to SGLang: the layer is a Own"]


def test_weights_that_are_quantized_as_they_load(reasons):
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    assert_left_alone(reasons, "quantized as they load", quant_config=Fp8Config())


@pytest.mark.parametrize(
    ("group", "setting", "reason"),
    [
        ("lora", dict(enable_lora=True), "LoRA"),
        ("model", dict(load_format="sharded_state"), "sharded_state"),
        ("offload", dict(cpu_offload_gb=1), "offloaded"),
    ],
    ids=range(3),
)
def test_servers(group, setting, reason, reasons):
    from sglang.srt.runtime_context import get_exec, get_lora, get_model

    with dict(lora=get_lora(), model=get_model(), offload=get_exec().offload)[group].override(**setting):
        assert_left_alone(reasons, reason)


@pytest.mark.parametrize(
    ("runner", "by_user"), [("marlin", False), ("deep_gemm", False), ("triton", True), ("marlin", True)]
)
def test_a_runner_that_the_user_chose_stays_unless_it_is_triton(runner, by_user, reasons):
    import msgspec
    from sglang.srt.layers.moe.utils import MoeRunnerBackend, current_moe_backends, get_moe_runner_backend
    from sglang.srt.runtime_context import get_model

    choice = dict(runner_backend=MoeRunnerBackend(runner), runner_backend_explicit=by_user)
    with get_model().override(moe_backends=msgspec.structs.replace(current_moe_backends(), **choice)):
        if by_user and runner != "triton":
            assert_left_alone(reasons, f"the MoE runner is {runner}")
        else:
            assert build_layer().runner_backend is None and reasons() == [
                "briskmoe serves unquantized experts"
            ]
        assert get_moe_runner_backend().value == runner


def test_the_switch(monkeypatch):
    monkeypatch.setattr("briskmoe.integrations.sglang._hooks.install", (installed := []).append)
    for setting in ("", "0", "1", " A16"):
        monkeypatch.setenv("BRISKMOE_SGLANG", setting)
        plugin.register()
    assert installed == [None, "a16"]
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.1.0")
    with pytest.raises(RuntimeError, match=r"got SGLang 1\.1\.0"):
        plugin.register()
    monkeypatch.setenv("BRISKMOE_SGLANG", "yes")
    with pytest.raises(ValueError, match="BRISKMOE_SGLANG: got 'yes'"):
        plugin.register()
