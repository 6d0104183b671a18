"""The commands of docs/deploying.md that need no GPU run as written, for a tiny model."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/deploying.md"
CONFIG = dict(model_type="qwen3_moe", num_hidden_layers=1, hidden_size=256, torch_dtype="bfloat16")
CONFIG |= dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128)
CONFIG |= dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]))


def test_the_commands(tmp_path, child_env):
    pytest.importorskip("triton")
    settings, *commands = re.findall(r"```sh\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    folder = tmp_path / re.search(r"MODEL=(\S+)", settings)[1]  # it wins over the Hub id
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    installed = f'briskmoe() {{ {shlex.quote(sys.executable)} -m briskmoe "$@"; }}'
    script = "\n".join([installed, settings, "MAX_TOKENS=1", *commands])
    output = subprocess.check_output(["bash", "-euc", script], cwd=tmp_path, env=child_env, text=True)
    assert "Served in vLLM" in output and "all sound" in output
