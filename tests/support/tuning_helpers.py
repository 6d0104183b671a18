"""Small shapes, table rows and commands for the tests of tables, the tuner and bundles."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from briskmoe.kernels import packing
from briskmoe.plans import tables
from briskmoe.plans.candidates import candidates
from briskmoe.plans.shape import Shape
from briskmoe.plans.table_file import Row
from briskmoe.specs import ARCHITECTURES
from briskmoe.tools.synthetic import call_of, meta_layer

SMALL = Shape("fp8_channel", 256, 128, experts=8, top_k=2)
H100 = replace(ARCHITECTURES["sm_90"], card="NVIDIA H100 80GB HBM3")
H200 = replace(H100, card="NVIDIA H200")


def problem(shape=SMALL, bucket=4, target=H100, **options):
    """The specs of the layer and of the call."""
    return meta_layer(shape, target.arch).spec, call_of(shape, bucket, target.arch)._replace(**options)


def row(rank, shape=SMALL, bucket=4, target=H100, us=10.0):
    """A row that names the rules' candidate of this rank."""
    plan = candidates(*problem(shape, bucket, target), target)[rank]
    return Row(target.arch, target.card, shape, bucket, plan.name, us)


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """An empty folder in place of the shipped tables, and no other table loaded."""
    folder = tmp_path / "shipped"
    folder.mkdir()
    monkeypatch.setattr(tables, "SHIPPED_FOLDER", folder)
    monkeypatch.delenv(tables.ENVIRONMENT_VARIABLE, raising=False)
    tables.reset()
    yield folder
    tables.reset()


def layouts_of(arch):
    """In place of `packing.layout_for`, this packs CPU tensors as for a card of `arch`."""
    layout_for = packing.layout_for
    return lambda stacks, _: layout_for(stacks, arch)


def command_line(*arguments):
    return [sys.executable, "-m", "briskmoe", *map(str, arguments)]


def run_helper(module, *arguments, env, silent=False):
    """What a module of this folder prints as JSON, when it is run as a script."""
    env = env | {"PYTHONPATH": os.pathsep.join([env["PYTHONPATH"], str(Path(__file__).parent.parent)])}
    command = [sys.executable, "-m", f"support.scripts.{module}", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and not (silent and done.stderr), done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])
