"""The scripts in examples/ run from their command lines."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from support.tiny_models import VOCABULARY, tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "--device", "cpu"])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Granite whose tokens are single characters."""
    folder = tmp_path_factory.mktemp("granite")
    tiny_model("granitemoe").save_pretrained(folder)
    characters = Tokenizer(models.BPE({chr(32 + index): index for index in range(VOCABULARY)}, []))
    template = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=characters, chat_template=template).save_pretrained(folder)
    return folder


def table_of(output):
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]
    return {name: [float(cell) for cell in cells] for name, *cells in rows[1:]}


def test_generate_prints_the_new_tokens(run_example, folder):
    assert len(run_example("generate.py", "Hello", "--model", folder, "--tokens", 5).split()) == 5


def test_perplexity_diverges_more_as_formats_shrink(run_example, folder):
    formats = ["unquantized", "mxfp8", "mxfp4"]
    table = table_of(
        run_example("perplexity.py", "--model", folder, "--max-tokens", 64, "--formats", *formats)
    )
    assert table["unquantized"] == pytest.approx(table["transformers"], abs=0.011)
    assert table["unquantized"][2] <= table["mxfp8"][2] < table["mxfp4"][2]


def test_rounding_to_a8_adds_to_the_divergence(run_example, folder):
    arguments = "--model", folder, "--max-tokens", 64, "--formats", "fp8_channel"
    plain, rounded = (
        table_of(run_example(script, *arguments))
        for script in ("perplexity.py", "../benchmarks/a8_quality.py")
    )
    assert rounded["transformers"] == plain["transformers"]
    assert plain["fp8_channel"][2] < rounded["fp8_channel"][2] < 10 * plain["fp8_channel"][2]


@pytest.mark.slow
def test_decode_speed_compiles_one_graph_with_a_static_cache(child_env):
    arguments = ["unquantized", "--tiny", "--layers", "1", "--tokens", "2", "--device", "cpu"]
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "decode_speed.py", *arguments], env=child_env, text=True
    )
    speed, distance = table_of(output)["briskmoe `unquantized`"]
    assert speed > 0
    assert distance < 0.02


@pytest.mark.download
@pytest.mark.slow
def test_granite_names_the_capital_of_france(run_example, granite_folder):
    assert "Paris" in run_example("generate.py", "--model", granite_folder, "--tokens", 10)
