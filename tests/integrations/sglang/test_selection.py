"""What is left to SGLang is built as if the plug-in were off, and the log says why."""

from types import SimpleNamespace

import pytest
import torch

import briskmoe
from briskmoe.integrations import sglang as plugin
from support import engine_checkpoints
from support.oracles import oracle
from support.stand_ins.sglang_cpu import as_rank, batch, build_layer, forward, load_layer, quant_config_of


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


def test_a_method_that_the_model_passes_stays(reasons):
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    assert_left_alone(reasons, "brings its own method", quant_method=UnquantizedFusedMoEMethod())


def test_a_layer_that_stays_is_built_once(monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton import layer

    built, make = [], layer.create_kt_config_from_server_args
    monkeypatch.setattr(
        layer, "create_kt_config_from_server_args", lambda *its: built.append(1) or make(*its)
    )
    build_layer(hidden=48)
    assert built == [1]


@pytest.mark.parametrize(
    "name", ["bf16", "fp8_block", "compressed_channel", "modelopt_nvfp4", "compressed_int4"]
)
@pytest.mark.parametrize("arch", ["sm_90", "sm_89", "sm_100"])
def test_only_kernels_that_we_have_beaten_are_replaced(name, arch, reasons, unforced_on, tmp_path):
    format = engine_checkpoints.save(name, tmp_path).format
    unforced_on(arch)
    build_layer(quant_config_of(tmp_path))
    kernel = "marlin" if format in ("nvfp4", "int4_group") else "triton"
    doubt = f"it has not been measured faster than {kernel} for {format} on {arch}"
    left = f"briskmoe leaves experts to SGLang: {doubt}; BRISKMOE_FORCE=1 serves them anyway"
    is_served = arch == "sm_90" or kernel == "marlin" or (arch == "sm_89" and format != "fp8_block")
    assert reasons() == [f"briskmoe serves {format} experts" if is_served else left]


def test_the_portable_kernels_replace_none(reasons, unforced_on, tmp_path):
    """A shard of 96 makes blocks of 32."""
    engine_checkpoints.save("fp8_block", tmp_path, intermediate=384)
    unforced_on("sm_90")
    with as_rank(0, tp=4):
        assert_left_alone(
            reasons, "portable kernels", quant_config=quant_config_of(tmp_path), intermediate=384
        )


@pytest.mark.parametrize(("model_type", "reason"), [("inkling_model", "Inkling"), ("beam", "Beam")])
def test_models_that_reach_into_their_layers(model_type, reason, reasons, monkeypatch):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader import loader

    def model(config, quant_config):
        assert_left_alone(reasons, reason)
        return torch.nn.Module()

    monkeypatch.setattr(loader, "get_model_architecture", lambda config: (model, ""))
    config = SimpleNamespace(model_type=model_type)
    loader._initialize_model(SimpleNamespace(hf_config=config, hf_text_config=config), LoadConfig())
    assert build_layer().weight_load_method is not None  # the next model is not affected


@pytest.mark.parametrize("name", ["bf16", "modelopt_nvfp4"])
def test_inklings_flag_for_alternating_rows_counts_in_any_model(name, tmp_path):
    plain = engine_checkpoints.save(name, tmp_path).state_dict()
    layer = build_layer(quant_config_of(tmp_path))
    layer.inference_moe_w13_interleaved = True
    saved = briskmoe.Experts.from_quantized(
        **plain, format=layer.quant_method.scheme.format, interleaved=True
    )
    x, weights, ids = batch()
    got = forward(load_layer(layer, tmp_path), x, weights, ids)
    assert oracle.relative_error(got, briskmoe.fused_moe(x, saved, weights, ids)) < 1e-3


def test_the_switch(monkeypatch):
    monkeypatch.setattr("briskmoe.integrations.sglang._hooks.install", (installed := []).append)
    for setting in ("", "0", "1", " A16"):
        monkeypatch.setenv("BRISKMOE_SGLANG", setting)
        plugin.register()
    assert installed == [None, "a16"]
    monkeypatch.setenv("BRISKMOE_FORCE", "always")
    with pytest.raises(ValueError, match="BRISKMOE_FORCE: got 'always'"):
        plugin.register()
    monkeypatch.setenv("BRISKMOE_SGLANG", "yes")
    with pytest.raises(ValueError, match="BRISKMOE_SGLANG: got 'yes'"):
        plugin.register()
