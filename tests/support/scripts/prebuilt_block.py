"""Prints as JSON the kernels that `prebuild --block` would compile, and those that `moe_block` launches.

Run as `python -m support.scripts.prebuilt_block FOLDER`, in a process that does not interpret.
"""

import json
import sys
from pathlib import Path

import torch

import briskmoe
from briskmoe.calls import dispatch
from briskmoe.cli import prebuild
from briskmoe.cli.main import main
from briskmoe.kernels import packing
from briskmoe.kernels.runtime import replay
from briskmoe.kernels.runtime.launch import recording
from briskmoe.plans.shape import Shape
from briskmoe.tools.synthetic import random_weights
from support.tuning_helpers import H100, layouts_of

if __name__ == "__main__":
    built, shapes = [], Path(sys.argv[1], "shapes.csv")
    prebuild._build = lambda contents, args: built.extend(contents.kernels) or []
    shapes.write_text("format,hidden,intermediate,experts,top_k\nfp8_channel,256,128,8,2\n")
    options = "--arch sm_90 --max-tokens 300 --block 64 --router experts=8,top_k=2,shared_gate=1"
    assert main(["prebuild", "--shapes", str(shapes), "--out", sys.argv[1], *options.split()]) == 0

    packing.layout_for, dispatch.target_for = layouts_of(H100.arch), lambda device: H100
    replay.replay_of = lambda *arguments: None
    layers = [random_weights(Shape("fp8_channel", 256, *sizes), "cpu") for sizes in ((128, 8), (64, 1))]
    x = torch.ones(300, 256, dtype=torch.bfloat16)
    with recording() as launches:
        for tokens in (1, 16, 300):
            briskmoe.moe_block(x[:tokens], briskmoe.Router(x[:8], 2, shared_gate=x[0]), *layers)
    print(json.dumps([built, [launch.variant.key for launch in launches]]))
