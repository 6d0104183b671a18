"""Text that users paste into a shell."""

import subprocess

from briskmoe.cli.compiling import export_command


def test_an_export_command_keeps_the_folder_as_text(tmp_path):
    folder = tmp_path.resolve() / "it's my $(echo tuned); tables"
    script = f'{export_command("TABLES", folder)}\nprintf %s "$TABLES"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == str(folder)
