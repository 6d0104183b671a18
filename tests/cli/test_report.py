"""`briskmoe report`, with a stand-in for the GPU: its steps run in this process, on a small layer."""

import contextlib
import functools
import importlib.util
import io
import subprocess
import types
from dataclasses import replace

import pytest
import torch

from briskmoe.cli import bench, report, tune
from briskmoe.cli.main import main
from briskmoe.plans.shape import Shape
from briskmoe.specs import ARCHITECTURES
from briskmoe.tools.bench.peers import aiter
from briskmoe.tools.timing import Ceilings
from briskmoe.tools.tuning.presets import PRESETS

PRESET = "qwen3.5-fp8"
SMALL = Shape("fp8_channel", 256, 256, experts=2, top_k=2, precision="a8")


@pytest.fixture
def card(monkeypatch):
    """Steps go through the real parsers, and `bench` really runs. Set `faults[word]` to end a step badly."""
    card = types.SimpleNamespace(faults={}, tables=[])

    def tuned(args):
        args.out.mkdir()
        (args.out / f"{args.preset[0]}.csv").touch()
        return 0

    def run(command, stdout, stderr, env, timeout):
        arguments = command[3:]
        card.tables.append(env.get("BRISKMOE_TABLES"))
        if fault := card.faults.get("aiter" if "aiter" in arguments else arguments[0]):
            stdout.write(b"# Memory access fault \xff\n")
            if fault == "hang":
                raise subprocess.TimeoutExpired(command, timeout)
            return subprocess.CompletedProcess(command, fault)
        with monkeypatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as text:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            status = main(arguments)
        stdout.write(text.getvalue().encode())
        return subprocess.CompletedProcess(command, status)

    monkeypatch.setitem(PRESETS, PRESET, (SMALL,))
    monkeypatch.setattr(bench, "measure_ceilings", lambda *_: Ceilings(1e9, 1e9, 1e9))
    monkeypatch.setattr(bench, "_chosen_peers", lambda names, on_gpu: names or [])
    monkeypatch.setattr(
        aiter, "fused_moe", functools.partial(aiter.fused_moe, package="briskmoe.compat.aiter")
    )
    monkeypatch.setattr(tune, "run", tuned)
    monkeypatch.setattr(report, "subprocess", types.SimpleNamespace(**vars(subprocess) | dict(run=run)))
    monkeypatch.setattr(report, "torch", types.SimpleNamespace(**vars(torch) | dict(cuda=ON_GPU)))
    monkeypatch.setattr(report, "require_compiler", lambda: None)
    monkeypatch.setattr(report, "target_of", lambda _: replace(ARCHITECTURES["gfx942"], card="MI300X"))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name == "aiter" or find_spec(name, *rest)
    )
    return card


ON_GPU = types.SimpleNamespace(is_available=lambda: True)


def written(folder):
    status = main(["report", "--out", str(folder), "--preset", PRESET, "--tokens", "1", "3"])
    return status, (folder / "report.md").read_text(encoding="utf-8")


def test_rules_tuned_plans_and_aiter_stand_side_by_side(card, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BRISKMOE_TABLES", str(tmp_path_factory.mktemp("own")))
    status, text = written(tmp_path)
    assert status == 0 and "within its bound" in text and f"    torch {torch.__version__[:4]}" in text
    header, _, one, three = (line.split(" | ") for line in text.splitlines() if line.startswith("|"))
    assert header[1:7:2] == ["rules µs", "tuned µs", "AITER µs"]
    assert float(one[2]) < 0.01 and float(three[6]) < 0.01
    assert card.tables == [None, None, None, str(tmp_path.resolve() / "tuned"), None]


@pytest.mark.parametrize(
    ("step", "fault", "reason", "status"),
    [
        ("tune", -6, "exit status -6", 1),
        ("tune", "hang", "stopped after", 1),
        ("aiter", 1, "exit status 1", 0),
    ],
)
def test_a_failed_step_is_reported_and_the_others_run(card, tmp_path, step, fault, reason, status):
    card.faults[step] = fault
    got, text = written(tmp_path)
    assert got == status and "rules µs" in text
    assert f"## Failed: {PRESET}-{step}, {reason}" in text and "\n    # Memory access fault" in text


def test_an_error_of_aiters_is_reported(card, tmp_path, monkeypatch):
    monkeypatch.setattr(aiter, "fused_moe", lambda job: {}["no such kernel"])
    status, text = written(tmp_path)
    assert status == 0 and f"## Failed: {PRESET}-aiter" in text and "no such kernel" in text


def test_the_report_names_no_folder(card, tmp_path, monkeypatch):
    def fail(job):
        raise OSError('"/home/Ada Byron/secret/a.py", /srv/secret/b.so, /home/Ada Byron: mma.direct/a16/a16')

    monkeypatch.setenv("HOME", "/home/Ada Byron")
    monkeypatch.setattr(aiter, "fused_moe", fail)
    assert '"…/a.py", …/b.so, …: mma.direct/a16/a16' in written(tmp_path)[1]


def test_an_earlier_report_is_not_overwritten(card, tmp_path, capsys):
    (tmp_path / "report.md").write_text("earlier")
    assert written(tmp_path) == (2, "earlier")
    assert "not an empty folder" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has one")
def test_it_needs_a_gpu(tmp_path, capsys):
    assert main(["report", "--out", str(tmp_path / "new")]) == 2
    assert "needs a GPU" in capsys.readouterr().err and not any(tmp_path.iterdir())
