"""What the commands print beside their results."""

import re
import signal
import subprocess

import pytest
import torch

import briskmoe
from briskmoe.cli.compiling import export_command
from briskmoe.cli.main import main


def test_an_export_command_keeps_the_folder_as_text(tmp_path):
    folder = tmp_path.resolve() / "it's my $(echo tuned); tables"
    script = f'{export_command("TABLES", folder)}\nprintf %s "$TABLES"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == str(folder)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"briskmoe {briskmoe.__version__}\n"


def test_only_the_stray_flag_is_named(capsys):
    assert main(["info", "--preset", "glm5-fp8", "--tp", "8"]) == 2
    assert "error: --tp: got it without --config" in capsys.readouterr().err


def test_ctrl_c_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(
        "briskmoe.cli.bench.run", lambda args: signal.default_int_handler(signal.SIGINT, None)
    )
    assert main(["bench"]) == 130
    assert capsys.readouterr().err == "briskmoe bench: interrupted\n"


def out_of_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation.")


@pytest.mark.parametrize(
    "allocate",
    [lambda: torch.empty(1 << 60, dtype=torch.uint8), lambda: bytearray(1 << 60), out_of_gpu_memory],
    ids=["torch", "python", "gpu"],
)
def test_too_little_memory_is_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr("briskmoe.cli.bench.run", lambda args: allocate())
    assert main(["bench"]) == 2
    assert re.fullmatch("briskmoe bench: error: too little memory.*\n", capsys.readouterr().err)


def test_another_runtime_error_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("briskmoe.cli.bench.run", lambda args: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        main(["bench"])


def test_a_number_too_large_for_a_float_is_refused_by_name():
    with pytest.raises(ValueError, match="limit: got inf; expected a finite"):
        briskmoe.Activation("swiglu", limit=10**400)
