"""What the commands print beside their results."""

import re
import subprocess

import pytest

from briskmoe.cli.compiling import export_command
from briskmoe.cli.main import main


def test_an_export_command_keeps_the_folder_as_text(tmp_path):
    folder = tmp_path.resolve() / "it's my $(echo tuned); tables"
    script = f'{export_command("TABLES", folder)}\nprintf %s "$TABLES"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == str(folder)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"briskmoe \d+\.\d+\S*\n", capsys.readouterr().out)


def test_only_the_stray_flag_is_named(capsys):
    assert main(["info", "--preset", "glm5-fp8", "--tp", "8"]) == 2
    assert "error: --tp: got it without --config" in capsys.readouterr().err
