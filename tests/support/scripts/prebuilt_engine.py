"""Prints as JSON, for tiny models, the kernels that a plug-in needs and `prebuild --engine` would leave out.

Run as `python -m support.scripts.prebuilt_engine ENGINE FOLDER MODEL...`, in a process that does not
interpret. Nothing is compiled.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from briskmoe.calls import dispatch
from briskmoe.cli import prebuild
from briskmoe.cli.main import main
from briskmoe.integrations.engines import self_check
from briskmoe.kernels import packing
from briskmoe.kernels.runtime import parallel, replay
from briskmoe.kernels.runtime.launch import recording
from support import engine_checkpoints
from support.ranks import LOOPBACK
from support.tuning_helpers import H100, layouts_of

MOST_TOKENS = 64


def start_vllm(folder):
    from support import vllm_layers as vllm

    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=1, rank=0)
    vllm.start()

    def load(model):
        with vllm.configured(model_config=vllm.model_config(model)) as config:
            config.scheduler_config.max_num_batched_tokens = MOST_TOKENS
            vllm.run_block(vllm.load_model())

    return load


def start_sglang(folder):
    from support.stand_ins import sglang_cpu

    sglang_cpu.start(folder)
    # The experts' launches are only recorded, so they have no result to compare.
    self_check._distance = lambda layers, run=self_check._distance: (run(layers), 0.0)[1]
    return sglang_cpu.load_model


def left_out(engine, load, model):
    built, warmed = set(), []
    prebuild._build = lambda contents, args: built.update(contents.kernels) or []
    options = f"--engine {engine} --card H100" + f" --max-tokens {MOST_TOKENS}" * (engine == "vllm")
    assert main(["prebuild", "--config", str(model), "--out", str(model / "out"), *options.split()]) == 0
    parallel.load_together = lambda launches: warmed.extend(launches) or 0
    with mock.patch.object(dispatch, "target_for", lambda device: H100), recording() as launched:
        load(model)
    assert any("top_k" in each.variant.function for each in warmed + launched)
    return sorted({each.variant.name for each in warmed + launched if each.variant.key not in built})


if __name__ == "__main__":
    engine, folder, names = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
    models = {name: engine_checkpoints.save_model(name, folder / name) for name in names}
    packing.layout_for, replay.replay_of = layouts_of(H100.arch), lambda *arguments: None
    torch.cuda.device = lambda device: contextlib.nullcontext()
    load = globals()[f"start_{engine}"](folder)
    print(json.dumps({name: left_out(engine, load, model) for name, model in models.items()}))
