"""`briskmoe info`."""

from dataclasses import replace

import pytest

from briskmoe.cli.main import main
from briskmoe.plans.table_file import read_table, write_table
from briskmoe.specs import ARCHITECTURES
from briskmoe.tools.tuning.presets import PRESETS
from support.tuning_helpers import H200, row

pytestmark = pytest.mark.usefixtures("shipped")


@pytest.fixture
def info(capsys):
    def run(*arguments):
        status = main(["info", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def test_it_says_which_plan_and_why(info, tmp_path):
    write_table(table := tmp_path / "t.csv", [row(1)])
    where = "--arch", "sm_90", "--card", H200.card
    status, text = info("--shapes", table, "--tables", table, "--tokens", 3, 5, *where)
    assert status == 0
    assert f"4 tokens  {row(1).plan}  (user table, borrowed from" in text
    assert f"8 tokens  {row(0, bucket=8).plan}  (rules: no table has a row" in text


@pytest.mark.parametrize(
    ("card", "arch"),
    [
        ("NVIDIA A100-SXM4-80GB", "sm_80"),
        ("NVIDIA A10G", "sm_86"),
        ("NVIDIA RTX A6000", "sm_86"),
        ("NVIDIA RTX 6000 Ada Generation", "sm_89"),
        ("NVIDIA GeForce RTX 4090", "sm_89"),
        ("NVIDIA L40S", "sm_89"),
        ("nvidia h200 nvl", "sm_90"),
        ("NVIDIA B200", "sm_100"),
        ("NVIDIA B300 SXM6 AC", "sm_103"),
        ("NVIDIA GB10", "sm_121"),
        ("DGX Spark", "sm_121"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120"),
        ("AMD Instinct MI325X", "gfx942"),
        ("AMD Instinct MI355X", "gfx950"),
    ],
)
def test_a_card_has_its_own_architecture(card, arch, info):
    status, text = info("--preset", "qwen3-30b", "--tokens", 1, "--card", card)
    assert status == 0 and text.startswith(f"{card} ({arch})")


@pytest.mark.parametrize("where", [["Tesla T4"], ["NVIDIA X900"], ["NVIDIA A100", "--arch", "sm_90"]])
def test_a_card_is_never_guessed(where, info):
    status, text = info("--preset", "qwen3-30b", "--card", *where)
    assert status == 2 and "--arch" in text


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_preset_has_a_plan_for_every_bucket(arch, info):
    status, text = info("--preset", "all", "--arch", arch)
    assert status == 0
    assert text.count(" tokens  ") == 16 * sum(map(len, PRESETS.values()))


def test_check_names_duplicate_and_illegal_rows(info, tmp_path):
    write_table(tmp_path / "a.csv", [row(0)])
    assert info("--check", tmp_path / "a.csv") == (0, "1 rows, 0 faults\n")
    write_table(tmp_path / "b.csv", [row(1), replace(row(0, bucket=8), plan="gone")])
    status, text = info("--check", tmp_path)
    assert status == 1
    assert (
        "b.csv, line 2: has the same key as" in text and "b.csv, line 3: 'gone' is not a legal plan" in text
    )


def test_merge_keeps_the_faster_row_and_what_was_there(info, tmp_path):
    rows = {"a": [row(0, us=5), row(0, bucket=8, us=5)], "b": [row(1, us=4)], "out": [row(0, bucket=1)]}
    for name in rows:
        write_table(tmp_path / f"{name}.csv", rows[name])
    assert info("--merge", tmp_path / "a.csv", tmp_path / "b.csv", "--out", tmp_path / "out.csv")[0] == 0
    assert read_table(tmp_path / "out.csv") == [*rows["out"], *rows["b"], rows["a"][1]]


def test_check_and_merge_name_a_row_of_another_release(info, tmp_path):
    write_table(table := tmp_path / "t.csv", [row(0), row(0, bucket=8)])
    table.write_text(table.read_text().replace("fp8_channel", "fp6", 1))
    status, text = info("--check", table)
    assert status == 1 and "line 2, column 5 (format)" in text and "2 rows, 1 faults" in text
    status, text = info("--merge", table, "--out", tmp_path / "out.csv")
    assert status == 1 and f"not merged: {table}, line 2" in text
    assert read_table(tmp_path / "out.csv") == [row(0, bucket=8)]


def test_alone_it_lists_the_presets(info):
    status, text = info()
    assert status == 0 and all(name in text for name in PRESETS)


@pytest.mark.parametrize("arguments", [("--tp", 2), ("--out", "x.csv"), ("--preset", "all", "--check")])
def test_options_that_would_be_dropped_are_refused(arguments, info):
    status, text = info(*arguments)
    assert status == 2 and "expected" in text


def test_no_escape_character_reaches_the_terminal(info, tmp_path):
    card = "H200\x1b[2J\x9b31m\u202e"
    write_table(table := tmp_path / "t.csv", [replace(row(1), card=card)])
    (shapes := tmp_path / "s.csv").write_text("M,N\x1b,K\n1,x,128\n")
    for arguments, spelt in (
        (["--tables", table], r"H200\x1b[2J\x9b31m\u202e"),
        (["--shapes", table, "--arch", "sm_90", "--card", card], r"H200\x1b[2J"),
        (["--shapes", shapes], r"(N\x1b)"),
    ):
        text = info(*arguments)[1]
        assert spelt in text and text.replace("\n", "").isprintable()
