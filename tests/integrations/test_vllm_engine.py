"""Tiny models in real vLLM engines on a GPU, against vLLM's own kernels. Each core runs one engine."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from briskmoe.kernels.runtime import usable_cores
from support.oracles import granite
from support.scripts.vllm_engines import NEW_TOKENS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

ROOT = Path(__file__).parents[2]
HAS_GRANITE = pytest.mark.skipif(
    not granite.CHECKPOINT.exists(), reason="tests/support/oracles/granite.py saves it"
)
SECONDS = 300
# With FP8 activations, each engine is about 0.05 from the exact result.
A8, A16 = 0.12, 0.03
BOUNDS = {
    **dict.fromkeys(("fp8_static", "compressed_channel", "fp8_block", "modelopt_mxfp8"), A8),
    **dict.fromkeys(("bf16", "compressed_mxfp4", "modelopt_nvfp4", "awq", "gptq", "gptq_channel"), A16),
    "gptq_int8": A16,
    "compressed_w8a8": A8,
}
MODELS = {"gpt_oss": A16, "glm4_moe": A16, "granite": A8}
MODELS |= {f"glm4_moe+{name}": A8 for name in ("fp8_block", "compressed_channel", "fp8_dynamic")}
SERVED = [
    *(("plain", name) for name in BOUNDS),
    *(pytest.param("graphed", name, marks=[HAS_GRANITE] * (name == "granite")) for name in MODELS),
    *(("untested", name) for name in ("fp8_block", "gpt_oss", "awq")),
    ("compiled", "glm4_moe+fp8_block"),
    ("updated", "glm4_moe+fp8_block"),
    ("updated", "fp8_block"),
    ("overwritten", "fp8_block"),
    ("modular", "fp8_block"),
    ("batched", "fp8_block"),
    ("batched", "bf16"),
]
INVARIANT = ("bf16", "fp8_block")


@pytest.fixture(scope="module")
def result_of(request, tmp_path_factory, child_env):
    """Starts the engines of the selected tests, and gives a function that waits for one."""
    root, runs, threads = tmp_path_factory.mktemp("engines"), {}, ThreadPoolExecutor(usable_cores())
    paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "benchmarks"), child_env["PYTHONPATH"]])

    def run(job, name, setting):
        result = root / f"{job}-{name}-{setting}"
        env = child_env | {"PYTHONPATH": paths, "BRISKMOE_VLLM": setting, "OMP_NUM_THREADS": "1"}
        env |= {"BRISKMOE_FORCE": "1", "VLLM_BATCH_INVARIANT": str(int(job == "invariant"))}
        env |= {"VLLM_RELOAD_MODE": "direct"} if job == "updated" else {}
        command = [sys.executable, "-m", "support.scripts.vllm_engines", job, name, result]
        with (log := result.with_suffix(".log")).open("w") as file:
            done = subprocess.run(command, env=env, stdout=file, stderr=file, timeout=SECONDS)
        assert done.returncode == 0, log.read_text(errors="replace")[-3000:]
        return torch.tensor(json.loads(result.read_text()), dtype=torch.float64)

    def start(*engine):
        if engine not in runs:
            runs[engine] = threads.submit(run, *engine)

    for item in request.session.items:
        if item.module is request.module and not any(mark.args[0] for mark in item.iter_markers("skipif")):
            job, name = item.callspec.params.get("job", "invariant"), item.callspec.params["name"]
            start(job, name, "1")
            if job != "invariant":
                start("plain", name, "0")
    yield lambda job, name, is_served=True: runs[job, name, "1" if is_served else "0"].result()
    threads.shutdown(cancel_futures=True)


@pytest.mark.parametrize(("job", "name"), SERVED)
def test_the_log_probabilities_are_vllms_own(result_of, job, name):
    ours, theirs = result_of(job, name), result_of("plain", name, is_served=False)
    spread = theirs.std()
    for phase, part in (("prefill", slice(None, 1 - NEW_TOKENS)), ("decode", slice(1 - NEW_TOKENS, None))):
        error = (ours - theirs)[:, part].square().mean().sqrt() / spread
        print(f"{job} {name} {phase}: {error:.4f}")
        assert error < (BOUNDS | MODELS)[name], phase
        assert theirs[:, part].std() > 0.1, f"{phase} would pass with any result"


@pytest.mark.parametrize("name", INVARIANT)
def test_a_request_has_the_same_bits_alone_and_among_63_others(result_of, name):
    alone, among_others = result_of("invariant", name)
    assert alone.std() > 0.1 and torch.equal(alone, among_others)
