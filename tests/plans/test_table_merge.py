"""Adding rows to a table loses nothing that was in it."""

import csv
import multiprocessing
import os
from dataclasses import replace
from unittest import mock

import pytest

from briskmoe.plans.shape import Shape
from briskmoe.plans.table_file import Row, format_table, read_table, write_table
from briskmoe.plans.table_merge import merge_into

SHAPE = Shape("mxfp4", 256, 128, 8, 2)
HEADER = "Notes;version;arch;kind;format;hidden;intermediate;experts;top_k;precision;tokens;plan;us"


def row(bucket, plan="new", us=5.0, card="", shape=SHAPE):
    return Row("sm_90", card, shape, bucket, plan, us)


def line(note, bucket, plan, us, format="mxfp4"):
    return f"{note};1;sm_90;moe;{format};256;128;8;2;{SHAPE.precision};{bucket};{plan};{us}"


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_only_the_rows_that_change_are_touched(encoding, end, tmp_path):
    def saved(*lines):
        return "".join(each + end for each in lines).encode(encoding)

    top = "Montée, run 2", HEADER + ";group;gated;atomic", "# small batches"
    kept, foreign = line(" as it is ", 1, "old", "1,5"), line("newer release", 4, "old", 9, "fp6")
    note = '"two; or\nthree"'
    (path := tmp_path / "t.csv").write_bytes(
        saved(*top, kept, "", "# large ones", line(note, 4, "old", 9), foreign, "# the end")
    )
    assert merge_into(path, [row(1), row(2), row(4)]) == 3
    added, updated = line("", 2, "new", "5.00") + ";0;1;0", line(note, 4, "new", "5.00") + ";0;1;0"
    assert path.read_bytes() == saved(*top, kept, added, "", "# large ones", updated, foreign, "# the end")


def test_columns_that_new_rows_need_go_last(tmp_path):
    (path := tmp_path / "t.csv").write_text(f"{HEADER}\n{line('mine', 1, 'old', 9)}\n{HEADER}")
    new = row(2, card="=H200", shape=replace(SHAPE, dtype="float16", gated=False))
    merge_into(path, [new])
    assert read_table(path) == [row(1, "old", 9), new]
    header, first, second, _ = csv.reader(path.read_text().splitlines(), delimiter=";")
    assert len(header) == len(first) == len(second) and first[0] == "mine" and "'=H200" in second


def test_a_replaced_row_keeps_nothing_of_its_old_plan(tmp_path):
    write_table(
        path := tmp_path / "t.csv",
        [replace(row(1, "old", 1, shape=replace(SHAPE, dtype="float16")), rules_us=2)],
    )
    merge_into(path, [row(1)], replace=True)
    assert read_table(path) == [row(1)]


def test_slower_duplicates_go_but_their_notes_stay(tmp_path):
    lines = HEADER, line("mine", 1, "a", 9), line("", 1, "b", 8), line("", 1, "c", 7)
    (path := tmp_path / "t.csv").write_text("\n".join(lines))
    merge_into(path, [])
    assert path.read_text() == f"{HEADER}\n# {lines[1]}\n{lines[3]}\n"


def test_a_sorted_table_stays_sorted(tmp_path):
    rows = [row(bucket, card=card) for bucket in (8, 1, 32, 2) for card in "bca"]
    for each in rows:
        merge_into(tmp_path / "t.csv", [each])
    assert (tmp_path / "t.csv").read_text() == format_table(rows)


@pytest.mark.parametrize("mode", [0o440, 0o600, 0o666])
def test_mode_owner_and_link_stay(mode, tmp_path):
    write_table(path := tmp_path / "t.csv", [row(1)])
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    path.chmod(mode)
    before = path.stat()
    (link := tmp_path / "link.csv").symlink_to(path)
    merge_into(link, [row(2)])
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert link.is_symlink() and read_table(path) == [row(1), row(2)]


def merge_one_by_one(path, card):
    for power in range(8):
        merge_into(path, [row(1 << power, card=card)])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_merges_at_once_all_arrive(tmp_path):
    path, fork = tmp_path / "new" / "t.csv", multiprocessing.get_context("fork")
    writers = [fork.Process(target=merge_one_by_one, args=(path, card)) for card in "abcd"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(read_table(path)) == 32


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 3), ("MAX_FILE_BYTES", 350)])
def test_a_table_past_a_limit_is_refused_before_it_is_written(limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(f"briskmoe.plans.table_file.{limit}", value)
    merge_into(path := tmp_path / "t.csv", [row(1), row(2)])
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"it would get 6 rows .* nothing was written"):
        merge_into(path, [row(4), row(8), row(16), row(32)])
    assert path.read_bytes() == before


@pytest.mark.parametrize("text", ["name,age\n", "format,hidden,intermediate\n"])
def test_a_file_of_another_kind_is_not_replaced(text, tmp_path):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match="expected"):
        merge_into(path, [row(1)])
    assert path.read_text() == text


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "t.csv")
    with pytest.raises(ValueError, match="expected a file"):
        merge_into(path, [row(1)])


def test_a_name_that_the_encoding_cannot_hold_changes_nothing(tmp_path):
    (path := tmp_path / "t.csv").write_bytes(data := f"{HEADER}\n{line('é', 1, 'old', 9)}\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"t\.csv: nothing was written.* cp1252, cannot hold '显卡'"):
        merge_into(path, [row(2, card="显卡")])
    assert path.read_bytes() == data


def test_a_merge_clears_what_a_killed_one_left_of_its_own_table(tmp_path):
    with mock.patch("os.replace"), mock.patch("pathlib.Path.unlink"):  # it never gets that far
        for name in "a.csv", "b.csv":
            merge_into(tmp_path / name, [row(1)])
    for name, left in ("a.csv", 1), ("b.csv", 0):
        merge_into(tmp_path / name, [row(1)])
        assert len(list(tmp_path.glob("*.partial"))) == left
