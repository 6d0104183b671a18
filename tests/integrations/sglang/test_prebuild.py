from support.tuning_helpers import run_helper

MODELS = ["bf16", "fp8_block", "fp8_static", "compressed_channel", "modelopt_nvfp4", "compressed_int4"]
MODELS += ["quark_mxfp4", "gpt_oss"]


def test_one_command_builds_every_kernel_that_loading_and_routing_need(child_env, tmp_path):
    left_out = run_helper("prebuilt_engine", "sglang", tmp_path, *MODELS, env=child_env)
    assert left_out == {name: [] for name in MODELS}
