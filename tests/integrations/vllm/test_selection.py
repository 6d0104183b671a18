"""What turns the plug-in on, what stays with vLLM, and what the log says."""

from types import SimpleNamespace

import pytest
import torch
from vllm import envs
from vllm.config import KernelConfig, LoadConfig
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8

from briskmoe.integrations.engines import speed
from briskmoe.integrations.vllm import register
from briskmoe.integrations.vllm._method import BriskMoEMethod
from briskmoe.specs.target import target_of
from support import checkpoint_writers as writers
from support import engine_checkpoints as checkpoints
from support import vllm_layers as vllm
from support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """vLLM's own method for it can be built on a CPU."""
    folder = tmp_path_factory.mktemp("mxfp4")
    checkpoints.save("compressed_mxfp4", folder)
    return folder


@pytest.fixture
def gpu(monkeypatch):
    """Gives the layer's config a GPU of that capability. No tensor goes there."""

    def pretend(major, minor):
        card = SimpleNamespace(name="card", major=major, minor=minor, multi_processor_count=8)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        return {"device": "cuda"}

    yield pretend
    target_of.cache_clear()


def is_served(folder, settings, **options):
    with vllm.configured(**settings):
        return isinstance(vllm.build_layer(folder, **options).routed_experts.quant_method, BriskMoEMethod)


def assert_left_to_vllm(logged, reason, folder, settings, **options):
    assert not is_served(folder, settings, **options) and not is_served(folder, settings, **options)
    (message,) = logged()
    assert reason in message


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({}, {"activation": "gelu", "swiglu_limit": 2.0}, "activation is gelu"),
        ({}, {"swiglu_alpha": 1.5}, "activation is silu with alpha 1.5"),
        ({}, {"intermediate": 48}, "sizes (256, 48)"),
        ({"kernel_config": KernelConfig(moe_backend="marlin")}, {}, "--moe-backend is marlin"),
        ({"load_config": LoadConfig(load_format="modelexpress")}, {}, "--load-format is modelexpress"),
    ],
)
def test_other_setups_stay_with_vllm_with_one_log_line(mxfp4, logged, settings, options, reason):
    assert_left_to_vllm(logged, reason, mxfp4, settings, **options)


def test_lora_stays_with_vllm(mxfp4, logged):
    with vllm.configured() as config:
        config.lora_config = SimpleNamespace(target_modules=None)
        assert not isinstance(vllm.build_layer(mxfp4).routed_experts.quant_method, BriskMoEMethod)
    assert logged() == ["briskmoe leaves experts to vLLM: LoRA is on"]


def test_all_ranks_stay_with_vllm_if_one_has_no_experts(mxfp4, logged):
    with vllm.configured() as config:
        config.parallel_config.enable_expert_parallel = True
        assert vllm.build_layer(mxfp4, dp_size=8).routed_experts.local_num_experts == 1
    assert logged() == ["briskmoe leaves experts to vLLM: some ranks hold none"]


def test_int8_with_one_scale_for_a_matrix_stays_with_vllm(logged):
    folder = writers.MAKERS / "quark_int8_tensor"
    assert_left_to_vllm(logged, "not int8_channel", folder, {"model_config": vllm.model_config(folder)})


def test_int8_is_served_once_it_has_a_row_in_the_table(logged, unforced_on, tmp_path, monkeypatch):
    checkpoints.save("compressed_w8a8", tmp_path)
    unforced_on("sm_90")
    monkeypatch.setattr(speed, "beaten", dict)
    assert_left_to_vllm(logged, "faster than triton for int8_channel on sm_90", tmp_path, {})
    monkeypatch.setattr(speed, "beaten", lambda: {("sm_90", "int8_channel"): ["triton"]})
    assert is_served(tmp_path, {})


def test_a_gpu_without_kernels_stays_with_vllm(mxfp4, logged, gpu):
    assert_left_to_vllm(logged, "no kernels for this GPU", mxfp4, gpu(7, 5))


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "compressed_channel", "compressed_int4", "awq"])
def test_kernels_that_we_have_beaten_are_replaced(name, logged, unforced_on, tmp_path):
    format = checkpoints.save(name, tmp_path).format
    unforced_on("sm_90")
    assert is_served(tmp_path, {"model_config": vllm.model_config(tmp_path)})
    assert logged() == [f"briskmoe serves {format} experts"]


@pytest.mark.parametrize(
    ("name", "arch", "reason"),
    [
        *(("bf16", arch, f"triton for unquantized on {arch}") for arch in ("sm_100", "gfx942")),
        ("compressed_int4", "sm_130", "marlin for int4_group on sm_130"),
        ("fp8_static", "sm_90", "triton for fp8_tensor on sm_90"),
    ],
)
def test_other_kernels_stay_unless_forced(name, arch, reason, logged, unforced_on, tmp_path, monkeypatch):
    checkpoints.save(name, tmp_path)
    unforced_on(arch)
    doubt = f"it has not been measured faster than {reason}"
    assert_left_to_vllm(logged, f"{doubt}; BRISKMOE_FORCE=1 serves them anyway", tmp_path, {})
    monkeypatch.setenv("BRISKMOE_FORCE", "1")
    assert is_served(tmp_path, {}) and logged()[1] == f"briskmoe is forced, though {doubt}"


def test_a_kernel_that_was_not_timed_stays_on_hopper_too(logged, unforced_on, tmp_path, monkeypatch):
    chosen = fp8.Fp8MoeBackend.FLASHINFER_CUTLASS, TritonExperts
    monkeypatch.setattr(f"{quantization.__name__}.fp8.select_fp8_moe_backend", lambda **unused: chosen)
    checkpoints.save("fp8_block", tmp_path)
    unforced_on("sm_90")
    assert_left_to_vllm(logged, "than flashinfer_cutlass for fp8_block on sm_90", tmp_path, {})


def test_the_portable_kernels_replace_none(logged, unforced_on, tmp_path):
    unforced_on("sm_90")
    folder = writers.compressed_tensors("FP8_BLOCK", {"block_structure": [32, 32]}).save(tmp_path)
    assert_left_to_vllm(logged, "need its portable kernels", folder, {})


def test_a_backend_that_was_not_tried_stays_unless_forced(logged, unforced_on, tmp_path):
    checkpoints.save("bf16", tmp_path)
    unforced_on("sm_90")
    with vllm.configured() as config:
        vars(config.parallel_config).update(
            all2all_backend="flashinfer_nvlink_two_sided", enable_expert_parallel=True
        )
        method = vllm.build_layer(tmp_path, dp_size=2).routed_experts.quant_method
    (message,) = logged()
    assert not isinstance(method, BriskMoEMethod)
    assert "not been tested with the all-to-all backend" in message and "BRISKMOE_FORCE=1" in message


def test_dual_batch_overlap_keeps_its_sms(mxfp4, gpu, monkeypatch):
    from vllm.v1.worker import ubatch_utils as module

    monkeypatch.setattr(module, "SMControlContextManager", SimpleNamespace)  # it asks the driver
    monkeypatch.setitem(vars(envs), "VLLM_DBO_COMM_SMS", 3)
    monkeypatch.setattr("briskmoe.specs.target._reserved_sms", 0)
    with vllm.configured(**gpu(9, 0)) as config:
        config.parallel_config.enable_dbo = True
        assert isinstance(vllm.build_layer(mxfp4).routed_experts.quant_method, BriskMoEMethod)
    assert target_of(torch.device("cuda", 0)).sm_count == 8 - 3


@pytest.mark.skipif(not hasattr(FusedMoEConfig, "use_mori_epv2_kernels"), reason="this release lacks it")
def test_block_fp8_under_mori_epv2_stays_with_vllm(logged, tmp_path, monkeypatch):
    monkeypatch.setattr(FusedMoEConfig, "use_mori_epv2_kernels", True)
    checkpoints.save("fp8_block", tmp_path)
    assert_left_to_vllm(logged, "MoRI EPv2", tmp_path, {})


def test_ergo_stays_with_vllm(logged, tmp_path):
    checkpoints.save("bf16", tmp_path)
    model = vllm.model_config(tmp_path)
    model.hf_text_config.model_type = "ergo"
    assert_left_to_vllm(logged, "norm on each expert's output", tmp_path, {"model_config": model})


@pytest.mark.parametrize("model_type", ["flint", "glm5_next_text", "kimi_linear", "minimax_m3"])
def test_models_with_their_own_decode_on_blackwell_stay_with_vllm(model_type, logged, monkeypatch, tmp_path):
    checkpoints.save("bf16", tmp_path)
    model = vllm.model_config(tmp_path)
    model.hf_text_config.model_type = model_type
    monkeypatch.setattr("briskmoe.integrations.vllm._selection.architecture_of", lambda device: "sm_103")
    assert_left_to_vllm(logged, "own decode kernels read their weights", tmp_path, {"model_config": model})


def test_another_model_that_hooks_each_experts_output_is_refused(mxfp4):
    with vllm.configured():
        experts = vllm.load_layer(mxfp4).routed_experts.quant_method.moe_kernel.fused_experts
    with pytest.raises(RuntimeError, match="changes each expert's output before the sum"):
        experts.post_gemm2_hook = print


@pytest.fixture
def switch(monkeypatch):
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", RoutedExperts._get_quant_method.__wrapped__)

    def set_to(setting):
        monkeypatch.setenv("BRISKMOE_VLLM", setting)
        register()

    return set_to


def test_the_switch(mxfp4, switch):
    switch("")
    assert not is_served(mxfp4, {})
    switch("a8")
    with vllm.configured():
        assert vllm.experts_of(vllm.load_layer(mxfp4)).precision == "a8"
    assert envs.compile_factors().items() >= {"BRISKMOE_VLLM": "a8", "BRISKMOE_FORCE": True}.items()
    with pytest.raises(ValueError, match="BRISKMOE_VLLM: got 'fast'"):
        switch("fast")


def test_hash_routing_over_rows_without_their_ids_stays_with_vllm(mxfp4, logged, tmp_path):
    folder = writers.save_gpt_oss_model(tiny_model("gpt_oss", torch.bfloat16), tmp_path)
    settings = {"model_config": vllm.model_config(folder)}
    settings["model_config"].hf_config.num_hash_layers = 1  # as DeepSeek-V4's config has it
    settings["model_config"].quantization = None
    table = {"hash_indices_table": torch.zeros(8, vllm.TOP_K, dtype=torch.int32)}
    assert_left_to_vllm(logged, "hash routing", mxfp4, settings, **table, pcp_size=2)
    assert is_served(mxfp4, settings, **table)
