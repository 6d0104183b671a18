"""Holds what `prebuild --engine` would build against what a plug-in needs. Nothing is compiled."""

import contextlib

import torch

from briskmoe import warming
from briskmoe.calls import dispatch
from briskmoe.cli import prebuild
from briskmoe.cli.main import main
from briskmoe.kernels import packing
from briskmoe.kernels.nvidia.mma import limits
from briskmoe.kernels.runtime import parallel
from briskmoe.kernels.runtime.launch import recording
from support.tuning_helpers import H100, layouts_of


@contextlib.contextmanager
def all_prebuilt(folder, options, monkeypatch):
    """Every kernel that is warmed up or launched within this must be. Gives their names on exit."""
    built, warmed, names = set(), [], []
    monkeypatch.setattr(prebuild, "require_compiler", lambda: None)
    monkeypatch.setattr(prebuild, "_build", lambda contents, args: built.update(contents.kernels) or [])
    monkeypatch.setattr(limits, "interpreting", lambda: False)  # or else no weights are read in place
    command = ["prebuild", "--config", str(folder), "--out", str(folder / "out"), "--card", "H100"]
    assert main([*command, *options.split()]) == 0

    monkeypatch.setattr(warming, "_warmed", {})
    monkeypatch.setattr(parallel, "load_together", lambda launches: warmed.extend(launches) or 0)
    monkeypatch.setattr(packing, "layout_for", layouts_of(H100.arch))
    monkeypatch.setattr(dispatch, "target_for", lambda device: H100)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    with recording() as launched:
        yield names
    variants = [each.variant for each in warmed + launched]
    assert warmed and not {each.name for each in variants if each.key not in built}
    names += [each.function for each in variants]
