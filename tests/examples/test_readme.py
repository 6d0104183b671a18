"""The README's Python examples run as written, against an installed copy, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository that holds what git would ship of the working tree."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy the working tree"]):
        run(*git, *command, cwd=copy)
    return copy


def wheel(repository, folder):
    run(*PIP, "wheel", "--no-deps", repository, cwd=folder)
    return next(folder.glob("briskmoe-*.whl"))


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_examples_run_after_installing(repository, tmp_path, source, child_env):
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--target", site, source(repository, tmp_path), cwd=tmp_path)
    shipped = {path.relative_to(repository / "src") for path in (repository / "src/briskmoe").rglob("*.*")}
    assert [path for path in shipped if not (site / path).exists()] == []

    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.M | re.S)
    assert examples
    script = tmp_path / "examples.py"
    script.write_text("\n".join([*examples, "import briskmoe; print(briskmoe.__file__)"]), "utf-8")
    env = child_env | {"PYTHONPATH": os.fspath(site)}
    assert Path(run(sys.executable, script, cwd=tmp_path, env=env).splitlines()[-1]).is_relative_to(site)
