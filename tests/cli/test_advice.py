"""What `briskmoe info` tells someone who has not rented a GPU yet."""

import csv
import json
from importlib import resources

import pytest

from briskmoe.cli.main import main
from briskmoe.tools.tuning.presets import HEADLINE

QWEN = dict(model_type="qwen3_moe", num_hidden_layers=2, hidden_size=2048, torch_dtype="bfloat16")
QWEN |= dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
QWEN |= dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]))
GAINS = list(csv.DictReader((resources.files("briskmoe.cli") / "gains.csv").read_text("utf-8").splitlines()))


@pytest.fixture
def ask(tmp_path, capsys):
    def run(*options, card="NVIDIA H200", engine="vllm", **settings):
        (tmp_path / "config.json").write_text(json.dumps(QWEN | settings))
        assert main(["info", "--config", str(tmp_path), "--card", card, "--engine", engine, *options]) == 0
        return capsys.readouterr().out

    return run


def test_a_served_layer_has_the_gain_of_its_nearest_and_no_plans(ask):
    text = ask("--tp", "2")
    assert "128 experts of width 384" in text and "Served in vLLM" in text and "timed on an H100" in text
    nearest = [row for row in GAINS if row["preset"] in text and row["card"] in text]
    assert len(nearest) == 1 and f"{nearest[0]['1']}× at 1," in text and "is dsv3-fp8block" in text
    assert " tokens  " not in text and " tokens  " in ask("--tokens", "4")


def test_of_two_layers_in_a_format_the_nearer_is_quoted(ask):
    sizes = dict(hidden_size=2880, moe_intermediate_size=2880, num_experts_per_tok=4)
    assert "is gptoss-mxfp4" in ask("--format", "mxfp4", **sizes)
    assert "is glm5-mxfp4" in ask("--format", "mxfp4", hidden_size=6144)


def test_a_card_without_measurements_gets_no_promise(ask):
    text = ask(card="AMD Instinct MI300X")
    assert "simulator" in text and "Not served in vLLM unless BRISKMOE_FORCE=1" in text and "×" not in text
    assert "Not served in SGLang: " in ask(card="AMD Instinct MI300X", engine="sglang")


def test_an_engines_even_split_can_end_inside_a_block(ask):
    assert "Not served in vLLM: their sizes (2048, 48)" in ask("--tp", "16")


def test_a_model_that_one_engine_keeps(ask):
    assert "Not served in SGLang: Beam" in ask(engine="sglang", model_type="beam")
    assert "Served in vLLM" in ask(model_type="beam")


def test_a_preset_takes_another_format(capsys):
    assert main(["info", "--preset", "qwen3-30b", "--format", "mxfp4", "--tokens", "1"]) == 0
    assert "mxfp4 H=2048 I=768 E=128 k=8 a16" in capsys.readouterr().out


def test_every_headline_layer_has_a_gain():
    assert {row["preset"] for row in GAINS} >= set(HEADLINE)
