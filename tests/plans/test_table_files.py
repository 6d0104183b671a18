"""Tables as they are written, and as spreadsheets hand them back."""

import csv
import io
import re
from dataclasses import replace

import pytest

from briskmoe.activation import Activation
from briskmoe.plans.csv_file import MAX_ROWS
from briskmoe.plans.files import decode
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.plans.table_file import Row, fastest_rows, format_table, read_table, write_table

PLAIN = Row(
    "sm_90", "NVIDIA H200", Shape("mxfp4", 6144, 512, 257, 9), 2048, "portable.grouped/a/b", 812.5, 900.25
)
DETAILED = Shape("int4_group", 256, 128, 8, 2, group=64, activation=Activation("swiglu", 5), zero_points=True)
ROWS = [
    Row(
        "gfx942",
        "",
        Shape("fp8_block", 256, 384, kind=DENSE, element="e4m3fnuz"),
        1,
        "portable.small_batch/a",
    ),
    replace(PLAIN, shape=DETAILED),
    PLAIN,
]
CLEAN = format_table(ROWS)


def cells():
    return list(csv.reader(io.StringIO(CLEAN)))


def joined(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": joined(cells(), "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "decimal commas": ("sep=;\n" + re.sub(r"(?<=\d)\.", ",", joined(cells(), ";"))).encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n").encode(),
    "stray spaces": CLEAN.replace(",", " ,\u00a0 ").encode(),
    "upper case": CLEAN.upper().encode(),
    "column order": joined(row[::-1] for row in cells()).encode(),
    "title": ("Tuned on Montée, run 2\n\n" + CLEAN).encode("cp1252"),
    "notes in another code page": ("# メモ、その1\n" + CLEAN).encode("shift_jis"),
    "all quoted": joined(cells(), quoting=csv.QUOTE_ALL).encode(),
    "thousands": CLEAN.replace("6144", '"6,144"').replace("2048", "2048.0").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_files_read_like_clean_ones(name, tmp_path):
    (tmp_path / "t.csv").write_bytes(SAVED[name])
    assert read_table(tmp_path / "t.csv") == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("note", ["é", "€", "6’144", "– 5 µs", "™\u00a0®", "½±×", "coding: latin_1 …"])
def test_a_short_file_keeps_its_few_special_characters(note, encoding, tmp_path):
    text = f"M,N,K,notes\n1,256,128,{note}\n"
    assert decode(tmp_path / "t.csv", text.encode(encoding))[0] == text


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("format", ""),
        ("hidden", "6.144"),
        ("hidden", "9" * 5000),
        ("experts", "-1"),
        ("top_k", ""),
        ("gated", "maybe"),
        ("plan", ""),
        ("us", "nan"),
        ("us", "1,234"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_cell_is_reported_with_file_line_and_column(column, cell, tmp_path):
    rows = cells()
    position = rows[0].index(column)
    rows[3][position] = cell
    (tmp_path / "t.csv").write_text("A title\n" + joined(rows))
    with pytest.raises(ValueError, match=rf"t\.csv, line 5, column {position + 1} \({column}\): got"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("version", "2"),
        ("arch", "hopper"),
        ("kind", "attention"),
        ("format", "fp6"),
        ("hidden", "131072"),
        ("precision", "a2"),
        ("activation", "tanh"),
        ("tokens", "65536"),
    ],
)
def test_a_row_of_another_release_is_named_and_the_others_are_read(column, cell, tmp_path):
    rows = cells()
    position = rows[0].index(column)
    rows[3][position] = cell
    (tmp_path / "t.csv").write_text(joined(rows))
    with pytest.warns(
        UserWarning, match=rf"t\.csv, line 4, column {position + 1} \({column}\): got '{cell}'"
    ):
        assert [row.key for row in read_table(tmp_path / "t.csv")] == [row.key for row in ROWS[:2]]


def with_notes(*notes, first=False):
    lines = zip(CLEAN.splitlines(), ["notes", *notes])
    return "".join(f"{note},{line}\n" if first else f"{line},{note}\n" for line, note in lines)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("notes", "line"),
    [
        (['"big one', "", ""], 2),
        (["", "", '"last'], 4),
        (['"big one', "", 'a 5" disk'], 2),
        (["", '"big one', '"another'], 3),
        (['"big one', 'small one"', ""], 2),
        (['"' + "long " * 15_000, "long " * 15_000, ""], 2),
    ],
    ids=range(6),
)
def test_a_stray_quote_never_swallows_rows(notes, line, first, tmp_path):
    (tmp_path / "t.csv").write_text(with_notes(*notes, first=first).rstrip())
    with pytest.raises(ValueError, match=f't.csv, line {line}: got a " that'):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("first", [False, True])
def test_quotes_that_swallow_nothing_are_text(first, tmp_path):
    (tmp_path / "t.csv").write_text(
        with_notes('"tried 16,32,64,\nno gain" ', 'a 5" disk', '"big" one', first=first)
    )
    rows = read_table(tmp_path / "t.csv")
    assert rows == ROWS and [row.place[-1] for row in rows] == ["2", "4", "5"]


@pytest.mark.parametrize("us", [0.004, 1e-300, 0.125, 12.3456, 1234.5, 1e22])
def test_times_read_back_exactly(us, tmp_path):
    write_table(tmp_path / "t.csv", rows := [replace(PLAIN, us=us, rules_us=us)])
    assert read_table(tmp_path / "t.csv") == rows


@pytest.mark.parametrize(
    "change", [{"us": -1}, {"card": "a\0"}, {"bucket": 3}, {"plan": "x" * 200_000}], ids=range(4)
)
def test_what_would_not_read_back_is_not_written(change, tmp_path):
    with pytest.raises(ValueError, match="nothing was written"):
        write_table(tmp_path / "t.csv", [replace(PLAIN, **change)])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no header"),
        (b"PK\x03\x04\x00\x00", "binary file"),
        (CLEAN.replace("rules_us", "US").encode(), "each column once"),
        (CLEAN.replace("812.50", "812,50").encode(), "line 3: got .* cells"),
        (b"hidden,intermediate,plan\n" + b"1,1\n" * (MAX_ROWS + 1), "too many rows"),
        (b"hidden,intermediate,plan\n" + b"1" * 200_000, "line 2: field larger"),
        (CLEAN.replace("\n1,", "\n2,").encode(), "line 2, column 1 .* the table format"),
    ],
    ids=range(7),
)
def test_files_that_are_no_tables_are_refused(data, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "t.csv")


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with open(tmp_path / "t.csv", "wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(ValueError, match="too large"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("card", ["=1+1", "+1", "-1", "@SUM(A1)", "'quoted", 'a,"b";=c', "x\n=1"])
def test_written_text_is_no_formula_and_reads_back(card, tmp_path):
    write_table(tmp_path / "t.csv", [replace(PLAIN, card=card)])
    with open(tmp_path / "t.csv", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(file) for cell in row)
    assert read_table(tmp_path / "t.csv")[0].card == card


def test_a_failed_write_keeps_the_old_table(tmp_path, monkeypatch):
    def fail(*paths):
        raise OSError("disk full")

    write_table(tmp_path / "t.csv", ROWS)
    monkeypatch.setattr("os.replace", fail)
    with pytest.raises(OSError, match="disk full"):
        write_table(tmp_path / "t.csv", [PLAIN])
    assert read_table(tmp_path / "t.csv") == ROWS
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


def test_merging_keeps_the_faster_row():
    faster, untimed = replace(PLAIN, card="nvidia  h200", plan="b", us=1.0), replace(PLAIN, us=None)
    assert fastest_rows([untimed, PLAIN, faster]) == [faster]


def test_a_misspelt_column_is_named_and_a_users_own_is_not(tmp_path):
    (table := tmp_path / "t.csv").write_text(
        CLEAN.replace("precision", "Precison").replace("rules_us", "notes")
    )
    with pytest.warns(UserWarning, match="'Precison'; did you mean 'precision'") as caught:
        assert len(read_table(table)) == len(ROWS)
    assert len(caught) == 1
