import json
import re
import shlex
import subprocess
import sys

import pytest
import torch

from briskmoe.cli import bench
from briskmoe.cli.main import COMMANDS, main
from briskmoe.plans.shape import Shape
from briskmoe.tools.bench import job
from briskmoe.tools.timing import Ceilings, measure_ceilings, time_calls
from briskmoe.tools.tuning.presets import PRESETS
from support.tiny_models import tiny_model

SMALL = "--hidden 128 --intermediate 64 -e 4 -k 2"


@pytest.fixture(autouse=True)
def known_ceilings(monkeypatch, tmp_path):
    monkeypatch.setattr(bench, "measure_ceilings", lambda *_: Ceilings(1e9, 1e12, 2e12))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def layers(capsys):
    def run(options, *more, device="cpu"):
        assert main(["bench", "--json", "--device", device, *options.split(), *map(str, more)]) == 0
        return json.loads(capsys.readouterr().out)["layers"]

    return run


def fields(layer, *names):
    return tuple(layer["shape"][name] for name in names)


def test_the_figures_follow_from_the_time(layers):
    (layer,) = layers(f"{SMALL} -t 1 64")
    assert fields(layer, "format", "hidden", "intermediate", "experts", "top_k") == (
        "fp8_channel",
        128,
        64,
        4,
        2,
    )
    expert_bytes = 3 * 128 * 64 + 4 * (128 + 128)
    for row, tokens, experts in zip(layer["rows"], (1, 64), (2, 4), strict=True):
        moved, seconds = experts * expert_bytes + 4 * tokens * 128, row["microseconds"] / 1e6
        assert row["tokens"] == tokens and 0 < row["error"] < 0.01
        assert row["gigabytes_per_second"] == pytest.approx(moved / seconds / 1e9)
        assert row["teraflops"] == pytest.approx(6 * tokens * 2 * 128 * 64 / seconds / 1e12)
        assert row["share_of_limit"] == pytest.approx(moved / 1e9 / seconds)


def test_table_json_and_plot_together(capsys, tmp_path):
    assert main(f"bench --device cpu {SMALL} -t 1 5 --json a.json --plot".split()) == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines()[-5:-2])
    assert header == ["tokens", "path", "µs", "GB/s", "TFLOP/s", "of", "limit", "error"]
    saved = json.loads((tmp_path / "a.json").read_text())["layers"][0]["rows"]
    assert [(row[0], row[-1]) for row in rows] == [
        (str(row["tokens"]), f"{row['error']:.4f}") for row in saved
    ]
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_result_is_marked_and_fails(capsys, monkeypatch, tmp_path, factor):
    right = job.fused_moe
    monkeypatch.setattr(job, "fused_moe", lambda *args, **options: right(*args, **options) * factor)
    assert main(f"bench --device cpu {SMALL} -t 2 --json a.json".split()) == 1
    assert "WRONG" in capsys.readouterr().out
    report = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert report["layers"][0]["rows"][0]["is_right"] is False


def test_the_first_command_explains_itself(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(PRESETS, "qwen3.5-fp8", (Shape("fp8_channel", 128, 64, experts=4, top_k=2),))
    assert main(["bench", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert "4 experts of width 64 at hidden size 128; each token chooses 2" in text
    assert "is right" in text and "times the speed of pytorch" in text and "of limit  the least time" in text
    (command, *_) = re.findall(r"^  briskmoe (.*?)   ", text, re.M)
    tiny_model("qwen3_moe").config.save_pretrained(tmp_path)
    assert main([str(tmp_path) if word == "MODEL" else word for word in shlex.split(command)]) == 0


def test_presets_take_other_sizes_formats_and_precisions(layers):
    found = layers(f"--preset gptoss-120b qwen3-bf16 {SMALL} -t 1 --format int4_group --precision a16 a8")
    assert [
        (layer["name"], layer["shape"]["activation"]["name"], *fields(layer, "precision")) for layer in found
    ] == [
        (f"{name}, changed", activation, precision)
        for name, activation in (("gptoss-120b", "swiglu"), ("qwen3-bf16", "silu"))
        for precision in ("a16", "a8")
    ]
    assert {fields(layer, "format", "group") for layer in found} == {("int4_group", 32)}


def test_a_shape_list_brings_its_token_counts_and_its_name_stays_text(layers, tmp_path):
    shapes = tmp_path / "_$x^$[red].csv"
    shapes.write_text("M,N,K,q_dtype_w\n2,64,128,torch.float8_e4m3fn\n8,64,128,torch.float8_e4m3fn\n")
    (layer,) = layers("--plot a.svg --shapes", shapes)
    assert [row["tokens"] for row in layer["rows"]] == [2, 8]
    assert "_$x^$[red]" in (tmp_path / "a.svg").read_text()


def test_rows_for_other_calls_are_not_timed_as_fused_moe(layers, tmp_path, capsys):
    shapes, text = (
        tmp_path / "s.csv",
        "kind,format,hidden,intermediate,experts,top_k\nbatched,mxfp4,64,32,4,\n",
    )
    shapes.write_text(text + "invariant,mxfp4,64,32,4,2\nmoe,mxfp4,64,32,4,2\n")
    assert [layer["shape"]["kind"] for layer in layers("-t 1 --shapes", shapes)] == ["moe"]
    shapes.write_text(text)
    assert main(["bench", "--device", "cpu", "--shapes", str(shapes)]) == 2
    assert "got no row of the kinds that bench times" in capsys.readouterr().err


def test_dense(layers):
    (layer,) = layers("--dense 64 256 -t 3 --format fp8_block")
    assert fields(layer, "kind", "intermediate", "hidden", "format") == ("dense", 64, 256, "fp8_block")
    (row,) = layer["rows"]
    assert row["teraflops"] * row["microseconds"] * 1e6 == pytest.approx(2 * 3 * 64 * 256)


def test_checkpoint(layers, test_data):
    (layer,) = layers("-t 2 --checkpoint", test_data / "checkpoints" / "ct_W4A16")
    assert fields(layer, "format", "hidden", "intermediate", "experts", "top_k") == (
        "int4_group",
        256,
        128,
        4,
        2,
    )
    (shard,) = layers("-t 2 --tp 2 --ep 2 --checkpoint", test_data / "checkpoints" / "bf16")
    assert fields(shard, "intermediate", "experts", "top_k") == (64, 2, 2)
    (named,) = layers("-t 2 --tp 2 --ep 2 --config", test_data / "checkpoints" / "bf16")
    assert fields(named, "intermediate", "experts", "top_k") == (64, 2, 2)


def test_aiter_command_line(layers):
    (layer,) = layers("-q 2 -a silu -e 16 -k 10 -dim 256,128 -p t -t 1 2 4 8 10 12 16 32")
    assert fields(layer, "format", "hidden", "intermediate", "experts", "top_k") == (
        "fp8_channel",
        256,
        128,
        16,
        10,
    )
    assert [row["tokens"] for row in layer["rows"]] == [1, 2, 4, 8, 10, 12, 16, 32]


def test_every_aiter_scheme(layers):
    found = layers("-dim 128,128 -e 2 -k 2 -t 2 -d fp16 -s t -a gelu -sl 3 -hip 0,0 --no-flydsl-csv")
    assert [" ".join(fields(layer, "format", "precision")) for layer in found] == [
        *("unquantized a16", "fp8_tensor a8", "fp8_channel a8", "int4_channel a8", "mxfp4 a4"),
        *("fp8_block a8", "mxfp4 a16", "mxfp4 a8", "int4_group a16", "mxfp8 a8"),
    ]
    activations = [layer["shape"]["activation"] for layer in found]
    assert [each["name"] for each in activations] == [*["gelu"] * 6, "swiglu", "gelu", "silu", "gelu"]
    assert {each["limit"] for each in activations} == {3}
    assert [index for index, layer in enumerate(found) if layer["shape"]["bias_dtype"]] == [6, 7]
    assert {fields(layer, "dtype", "weight_on_input") for layer in found} == {("float16", True)}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--hidden 100 -e 16", "hidden"),
        ("-e 4", "--top-k"),
        ("--hidden 65536 --intermediate 65536 -e 4096", "GiB"),
        ("-t 16000000 --hidden 65536", "GiB"),
        ("--preset glm5-fp8 -q 2", "several ways"),
        ("--dense 64 64 -e 2", "experts"),
        ("--dense 64 64 --format mxfp4", "dense"),
        ("--layer 3", "--checkpoint"),
        ("--checkpoint . --hidden 64", "--hidden"),
        ("--checkpoint .", "config.json"),
        ("--shapes missing.csv", "missing.csv"),
        ("--tp 2", "--config"),
        ("--revision main", "--checkpoint"),
        ("--beta 4", "situv2"),
        ("-sl nan", "limit"),
        ("--no-legacy", "--shapes"),
        ("--json missing/a.json", "--json"),
        ("--plot a.txt", ".png"),
        ("--path grouped", "--path"),
        ("--peers marlin", "a GPU"),
        ("--peers", "a GPU"),
        ("--device nowhere", "nowhere"),
    ],
)
def test_bad_input_gets_one_line(capsys, options, named):
    assert main(["bench", "--device", "cpu", *options.split()]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("briskmoe bench: error: ") and named in last


@pytest.mark.parametrize("options", ["-t 0", "-t 1e3", "-dim 4096", "-q 10", "-s maybe", "--preset llama"])
def test_values_that_cannot_be_read(capsys, options):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *options.split()])
    assert options.split()[1] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: briskmoe {command}" in capsys.readouterr().out


def test_without_a_gpu_or_triton_it_says_so_and_runs(child_env):
    script = "import sys, runpy; sys.modules['triton'] = None; runpy.run_module('briskmoe', None, '__main__')"
    command = [sys.executable, "-c", script, "bench", *SMALL.split()]
    done = subprocess.run(
        command, env=child_env | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "No GPU was found" in done.stderr and done.stdout.count(" torch ") == 3


@pytest.mark.gpu
def test_on_a_gpu(layers, monkeypatch):
    options = "-q 2 -e 8 -k 2 -dim 512,128 -t 2"
    (row,) = layers(options, "--kernel", device="cuda")[0]["rows"]
    assert row["path"] != "grouped" and len(row["kernel_microseconds"]) >= 2
    monkeypatch.setenv("AITER_MOE_SMALL_BATCH", "0")
    assert layers(options, device="cuda")[0]["rows"][0]["path"] == "grouped"


@pytest.mark.gpu
def test_dense_beside_scaled_mm(layers):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs e4m3fn products")
    (row,) = layers("--dense 512 1024 -t 4", device="cuda")[0]["rows"]
    assert row["peers"]["scaled_mm"]["microseconds"] > 0 and row["scratch_bytes"] >= 0


@pytest.mark.gpu
def test_timing_returns_what_the_graph_computed():
    batches = [(torch.full((8,), float(value), device="cuda"),) for value in range(4)]
    timing = time_calls(torch.neg, batches, "cuda")
    assert [out[0].item() for out in timing.outputs] == [0, -1, -2, -3] and timing.microseconds > 0
    assert 1e9 < measure_ceilings("cuda").bytes < 1e14
