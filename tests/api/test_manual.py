"""The examples in the manual run, and it names everything that is public."""

import re
from pathlib import Path

import pytest
import torch

import briskmoe

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL):
        exec(example, names)
    return names


@pytest.mark.parametrize(
    "page", [pytest.param("api.md", marks=[pytest.mark.gpu] * torch.cuda.is_available())]
)
def test_api_examples(page):
    names = run_examples(page)
    assert names["y"].shape == (4, 512) and names["ids"].shape == (4, 8)


def test_formats_examples_print_the_figure_in_the_table(capsys):
    run_examples("formats.md")
    assert f"| `scale_rounding` | {capsys.readouterr().out.strip()} |" in (DOCS / "formats.md").read_text(
        "utf-8"
    )


def test_every_export_is_described():
    page = (DOCS / "api.md").read_text("utf-8")
    assert [name for name in briskmoe.__all__ if f"`{name}`" not in page] == []
