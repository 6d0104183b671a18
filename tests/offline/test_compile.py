"""Every format builds for every architecture, without a GPU, into the instructions that it should use."""

import re

import pytest
import triton
from packaging.version import Version

from briskmoe.specs import ARCHITECTURES
from support.tuning_helpers import run_helper

FP8_MFMA, SCALED_MFMA = r"v_mfma_f32_\w+_fp8_fp8", r"v_mfma_scale_f32_\w+_f8f6f4"
FP8_WGMMA = r"wgmma\.mma_async.*e4m3\.e4m3"
FP8_MMA, SCALED_MMA = r"mma\.sync.*f32\.e4m3\.e4m3\.f32", r"mma\.sync.*block_scale.*"
FP8_UNITS = [f"{format} grouped" for format in ("fp8_tensor", "fp8_channel", "fp8_block", "int4_channel")]
INSTRUCTIONS = {
    "gfx942": dict.fromkeys([*FP8_UNITS, "fnuz", "dense grouped"], FP8_MFMA),
    "gfx950": dict.fromkeys(["mxfp8 grouped", "mxfp4 grouped", "a4w4"], SCALED_MFMA),
    "sm_90": dict.fromkeys(["prefill", "mxfp8 grouped", "mxfp4 grouped"], FP8_WGMMA),
    "sm_89": {"prefill": FP8_MMA},
    **{arch: {"prefill": FP8_MMA, "block-scaled": SCALED_MMA} for arch in ("sm_120", "sm_121")},
}


def faults(arch, child_env, *extent, instructions=None):
    """Each architecture gets a process of its own: Triton's AMD backend carries state between them."""
    report = run_helper("tuning_compile", arch, *extent, env=child_env)
    assert report
    for case, kernels in report.items():
        for kernel in kernels:
            if "error" in kernel:
                yield f"{case}, {kernel['kernel']}: {kernel['error']}"
            elif kernel["shared_bytes"] > ARCHITECTURES[arch].shared_bytes:
                yield f"{case}, {kernel['kernel']}: takes {kernel['shared_bytes']} bytes of shared memory"
            elif kernel["spill_bytes"] and (arch != "sm_90" or case == "router GEMM"):
                yield f"{case}, {kernel['kernel']}: spills {kernel['spill_bytes']} bytes"
            elif kernel.get("is_serialized"):
                yield f"{case}, {kernel['kernel']}: waits for each wgmma"
            elif not kernel.get("has_its_policy", True):
                yield f"{case}, {kernel['kernel']}: its weights lack the L2 policy that it asked for"
    for case, pattern in (INSTRUCTIONS.get(arch, {}) if instructions is None else instructions).items():
        products = [kernel["instructions"] for kernel in report[case] if kernel.get("instructions")]
        if not products or not all(re.fullmatch(pattern, name) for names in products for name in names):
            yield f"{case}: uses {products}, expected {pattern}"


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx950"])
@pytest.mark.slow
def test_every_format_and_path_builds(arch, child_env):
    assert list(faults(arch, child_env, "all")) == []


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_103", "sm_120", "sm_121"])
@pytest.mark.slow
def test_a_sample_builds_for_other_nvidia_cards(arch, child_env):
    assert list(faults(arch, child_env, "sample")) == []


@pytest.mark.other_stack
@pytest.mark.slow
def test_a_sample_builds_for_hopper(child_env):
    assert list(faults("sm_90", child_env, "sample", instructions={"prefill": FP8_WGMMA})) == []


@pytest.mark.parametrize("share", ["0", "1"])
@pytest.mark.skipif(Version(triton.__version__) < Version("3.9"), reason="only for the newest assembler")
@pytest.mark.other_stack
@pytest.mark.slow
def test_no_shipped_loop_waits_for_each_wgmma(share, child_env):
    assert list(faults("sm_90", child_env, "shipped", share, instructions={})) == []
