"""The layout of the source, as docs/kernels.md draws it."""

import ast
from pathlib import Path

import pytest

import briskmoe
from briskmoe.kernels import runtime

ROOT = Path(briskmoe.__file__).parent
# Each imports only from those before it. The public modules are "top".
ORDER = ["checks", "activation", "formats", "specs", "kernels", "plans", "bundles", "calls"]
ORDER += ["checkpoints", "top", "tools", "integrations", "compat", "cli"]


def imports():
    """(importing module, imported module), as tuples of names below the package."""
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("briskmoe."):
                for alias in node.names:
                    yield (
                        path.relative_to(ROOT).with_suffix("").parts,
                        (*node.module.split(".")[1:], alias.name),
                    )


def test_each_folder_imports_only_from_those_before_it():
    def place(module):
        return ORDER.index(module[0] if module[0] in ORDER else "top")

    entry_points = {("__init__",), ("__main__",)}
    assert [
        each for each in imports() if place(each[0]) < place(each[1]) and each[0] not in entry_points
    ] == []


@pytest.mark.parametrize("file", ["activation.py", "checks/sizes.py", "formats/format.py", "specs/layer.py"])
def test_compiled_kernels_are_keyed_by_all_that_kernels_may_import(file, monkeypatch):
    assert {path.partition("/")[0].removesuffix(".py") for path in runtime._KERNEL_SOURCES} == set(
        ORDER[: ORDER.index("kernels") + 1]
    )
    before, read = runtime.source_digest.__wrapped__(), Path.read_text
    monkeypatch.setattr(
        Path, "read_text", lambda path, **how: read(path, **how) + " " * (path == ROOT / file)
    )
    assert runtime.source_digest.__wrapped__() != before


def test_only_the_registry_imports_a_backend():
    users = {
        user
        for user, used in imports()
        if used[0] == "kernels" and used[1] in ("nvidia", "cdna", "portable") and user[:2] != used[:2]
    }
    assert users == {("kernels", "schedules")}
