"""The parts of benchmarks/ that need no GPU."""

import json
import sys

import pytest

import calls
import report
import serve
from briskmoe.plans.shape import Shape
from briskmoe.tools.bench.measure import PeerResult, Row
from briskmoe.tools.bench.report import Series, as_json
from briskmoe.tools.timing import Ceilings
from support.stand_ins.paced_engine import PacedEngine


def cell(name, tokens, ours, precision="a8", **peers):
    peers = {who: PeerResult(us, failure=None if us else "wrong") for who, us in peers.items()}
    row = Row(tokens, "grouped", "", "", ours, 1, 1, 5 / ours, 0.01, 0.06, None, peers)
    return Series(name, Shape("mxfp4", 64, 64, precision=precision), [*peers], [row])


def test_report_takes_the_best_peer_and_shows_losses_and_failures(capsys, monkeypatch, tmp_path):
    parts = [
        [cell("a", 1, 99.0, triton=40.0), cell("a", 8192, 200.0, humming=100.0)],
        [cell("a", 1, 10.0, triton=40.0, marlin=80.0), cell("b", 1, 10.0, humming=10.0)],
        [cell("b", 8192, 10.0, cutlass=None, triton=90.0), cell("a", 1, 1.0, "a16", marlin=80.0)],
    ]
    files = [tmp_path / f"{index}.json" for index in range(len(parts))]
    for file, results in zip(files, parts):
        file.write_text(as_json("H100", Ceilings(1, 1, 1), results))
    monkeypatch.setattr(sys, "argv", ["report.py", *map(str, files), "--plot", str(tmp_path / "plot.png")])
    report.main()
    lines = capsys.readouterr().out.splitlines()
    assert "| 1 | 2.00 | 1.00 | 4.00 | 2 of 2 |" in lines
    assert "| 2048, 8192 | 0.50 | 0.50 | 0.50 | 1 of 2 |" in lines
    assert "| a | 4.00 | *0.50* |" in lines and "| b | 1.00 | failed: cutlass |" in lines
    assert "| a | 10.0 / 40.0 / 5.0 | 200 / 100 / 5.0 |" in lines
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_report_updates_the_gains_of_its_own_card(monkeypatch, tmp_path):
    (gains := tmp_path / "gains.csv").write_text("preset,card,1\nglm5-fp8,H100,9\nglm5-fp8,H200,3\n")
    results = [cell("glm5-fp8", 8, 10.0, triton=15.0), cell("not a preset", 8, 10.0, triton=15.0)]
    (file := tmp_path / "result.json").write_text(as_json("H100", Ceilings(1, 1, 1), results))
    monkeypatch.setattr(sys, "argv", ["report.py", str(file), "--gains", str(gains)])
    report.main()
    assert gains.read_text().splitlines()[1:] == ["glm5-fp8,H200,3,,,,", "glm5-fp8,H100,,1.50,,,"]


def test_the_batched_table_checks_every_counted_row(monkeypatch):
    for name, value in dict(DEVICE="cpu", CAPACITY=192, DEEPSEEK_EP8=Shape("fp8_block", 128, 128, 2)).items():
        monkeypatch.setattr(calls, name, value)
    header, *rows = calls.batched(Ceilings(1e9, 1e9, 1e9))
    assert len(rows) == 4 and all(len(row) == len(header) for row in rows)
    monkeypatch.setattr(calls.briskmoe, "batched_moe", lambda x, *_, out, expected_rows: out.zero_())
    with pytest.raises(RuntimeError, match="a row differs"):
        list(calls.batched(Ceilings(1e9, 1e9, 1e9)))


def test_the_dense_table_checks_its_peer(monkeypatch):
    sizes = {"FP8": (True, [(192, 256)]), "bf16": (False, [(64, 64)])}
    for name, value in dict(DEVICE="cpu", PROJECTIONS=sizes, PROJECTION_ROWS=[2]).items():
        monkeypatch.setattr(calls, name, value)
    _, *rows = calls.dense(Ceilings(1e9, 1e9, 1e9))
    assert [row[2].split(" / ")[1:-1] != [] for row in rows] == [False, True]
    assert rows[1][2].endswith(" / 8.7")  # 8,704 bytes
    monkeypatch.setattr(calls.dispatch, "dense", lambda layer, x, *_: x.new_ones(2, layer.spec.up.rows))
    with pytest.raises(RuntimeError, match="two ways differ"):
        list(calls.dense(Ceilings(1e9, 1e9, 1e9)))


def test_serve_cancels_drift_and_reports_a_failed_model(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PACED_CLOCK", str(tmp_path))
    options = ["--out", str(tmp_path), "--rounds", "2", "--models", "qwen3-30b-fp8", "gpt-oss-20b"]
    assert serve.compare(serve.parse_arguments(options), PacedEngine) == 1
    printed = capsys.readouterr()
    assert "gpt-oss-20b with BRISKMOE_VLLM=1 stopped" in printed.err and "out of memory" in printed.err
    assert "H200, vLLM 0.36.0, torch 2.11.0, Triton 3.6.0." in printed.out
    assert "Missing from a full install: flashinfer." in printed.out
    assert "2 layers, with 4 linear layers and 0 shared experts served" in printed.out
    assert printed.out.count("150 / 75 (2.00)") == 5 and "| ≤2.00 / ≤3.00 (1.50) |" in printed.out
    assert "decode: 2.000× by the clock and 1.500× by GPU time (geometric mean of 4 cells)" in printed.out
    records = json.loads((tmp_path / "serve.json").read_text())
    assert [record["correlation"] for record in records] == pytest.approx([1, 0.5])
