"""Tables that earlier releases could have written. Add files to `released/`; never change one.

Each holds the first, a middle and the last legal plan of some layers, with that place as the card's name.
"""

import subprocess
from pathlib import Path

import pytest

from briskmoe.plans.table_file import read_table
from support.tuning_helpers import command_line

FILES = sorted(Path(__file__).with_name("released").glob("*.csv"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_every_row_is_read_and_still_legal(file, child_env):
    assert len(read_table(file)) == len(file.read_text().splitlines()) - 1
    # In a process of its own, because the interpreter has other plans.
    done = subprocess.run(
        command_line("info", "--check", file), env=child_env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
