"""Which plan a call gets when tables agree, disagree, lack a row or hold a bad one."""

import os
import warnings
from dataclasses import replace

import pytest

import briskmoe
from briskmoe.activation import Activation
from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.nvidia.mma import limits
from briskmoe.plans import tables
from briskmoe.plans.candidates import candidates
from briskmoe.plans.choice import choose
from briskmoe.plans.shape import DENSE, Shape, key_of
from briskmoe.plans.table_file import write_table
from briskmoe.specs import ARCHITECTURES
from support.tuning_helpers import H100, H200, SMALL, problem, row

pytestmark = [pytest.mark.usefixtures("shipped"), pytest.mark.filterwarnings("error::UserWarning")]


def table(path, *rows):
    write_table(path, rows)
    return path


def chosen(target=H100, **options):
    return choose(*problem(target=target, **options), target).plan.name


def test_an_unseen_shape_gets_the_rules_first_choice(shipped):
    table(shipped / "a.csv", row(1))
    unseen = problem(replace(SMALL, hidden=512))
    plan, origin = choose(*unseen, H100)
    assert plan == candidates(*unseen, H100)[0]
    assert origin.startswith("rules")


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_one_token_is_never_sorted_and_a_long_batch_always(arch):
    target, shape = ARCHITECTURES[arch], Shape("fp8_block", 4096, 512, 128, 8)
    paths = [choose(*problem(shape, bucket, target), target).plan.path for bucket in (1, 128)]
    assert paths == ["direct", "grouped"]


def test_kernels_that_start_programs_for_other_ranks_slots_sort_sooner():
    target, shape = ARCHITECTURES["gfx942"], Shape("fp8_block", 1024, 512, 32, 8)
    shapes = shape, replace(shape, expert_ranks=8)
    assert [choose(*problem(each, 32, target), target).plan.path for each in shapes] == [
        "small_batch",
        "grouped",
    ]


def test_another_card_of_the_architecture_borrows(shipped):
    table(shipped / "a.csv", row(1))
    plan, origin = choose(*problem(), H200)
    assert plan.name == row(1).plan
    assert f"shipped table, borrowed from {H100.card}" in origin and "a.csv, line 2" in origin
    ada = ARCHITECTURES["sm_89"]
    assert choose(*problem(target=ada), ada).origin.startswith("rules")


def test_a_cards_own_row_wins_over_a_borrowed_one(shipped, tmp_path):
    table(shipped / "a.csv", row(1))
    briskmoe.load_tables(table(tmp_path / "mine.csv", row(2, target=H200)))
    assert (chosen(H100), chosen(H200)) == (row(1).plan, row(2).plan)


def test_the_users_row_wins_and_loading_writes_nothing(shipped, tmp_path):
    table(shipped / "a.csv", row(1, us=1))
    mine = table(tmp_path / "mine.csv", row(2, us=99))
    assert chosen() == row(1).plan

    def listing():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    before = listing()
    assert briskmoe.load_tables(mine) == 1
    assert chosen() == row(2).plan
    assert listing() == before


def test_duplicates_among_shipped_tables_do_not_stop_a_server(shipped):
    table(shipped / "a.csv", row(1, us=9))
    table(shipped / "b.csv", row(2, us=8))
    assert chosen() == row(2).plan


def test_later_loads_and_earlier_environment_entries_win(tmp_path, monkeypatch):
    files = [table(tmp_path / f"{rank}.csv", row(rank)) for rank in (1, 2, 3)]
    monkeypatch.setenv("BRISKMOE_TABLES", os.pathsep.join(map(str, files[:2])))
    assert chosen() == row(1).plan
    briskmoe.load_tables(files[2])
    assert chosen() == row(3).plan


def test_a_bad_environment_entry_warns_and_the_others_serve(tmp_path, monkeypatch):
    good = table(tmp_path / "good.csv", row(1))
    monkeypatch.setenv("BRISKMOE_TABLES", f"{tmp_path / 'absent.csv'}{os.pathsep}{good}")
    with pytest.warns(UserWarning, match="BRISKMOE_TABLES: ignoring .*absent.csv"):
        assert chosen() == row(1).plan


@pytest.mark.parametrize("data", [b"", b"name,age\nx,3\n", b"PK\0\0", b"hidden,intermediate,plan\n1,2,3,4\n"])
def test_a_bad_file_in_a_folder_of_the_environment_costs_only_itself(data, tmp_path, monkeypatch):
    table(tmp_path / "good.csv", row(1))
    (tmp_path / "bad.csv").write_bytes(data)
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "shapes.csv").write_text('M,N,K\n"')
    monkeypatch.setenv("BRISKMOE_TABLES", str(tmp_path))
    with pytest.warns(UserWarning, match="ignoring .*bad.csv") as caught:
        assert chosen() == row(1).plan
    assert len(caught) == 1


def test_loading_a_folder_passes_over_unrelated_files_but_not_damaged_tables(tmp_path):
    good = table(tmp_path / "good.csv", row(1))
    (tmp_path / "other.csv").write_text("name,age\n")
    with pytest.warns(UserWarning, match="ignoring .*other.csv"):
        assert briskmoe.load_tables(tmp_path) == 1
    (tmp_path / "other.csv").write_text(good.read_text() + '"')
    with pytest.raises(ValueError, match=r"other\.csv, line 3"):
        briskmoe.load_tables(tmp_path)


def test_a_bad_file_loads_nothing(tmp_path):
    (tmp_path / "bad.csv").write_text("nothing of use\n")
    with pytest.raises(ValueError, match="no header"):
        briskmoe.load_tables(table(tmp_path / "good.csv", row(1)), tmp_path / "bad.csv")
    with pytest.raises(TypeError, match="paths: got list"):
        briskmoe.load_tables([tmp_path])
    assert tables.known_rows() == []


def test_illegal_rows_are_skipped_with_one_warning(shipped, tmp_path):
    table(shipped / "a.csv", row(1))
    gone = [replace(row(0, bucket=bucket), plan="grouped/of-another-release") for bucket in (4, 8)]
    briskmoe.load_tables(table(tmp_path / "old.csv", *gone))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert chosen() == row(1).plan
        assert chosen(bucket=8) == row(0, bucket=8).plan
    assert len(caught) == 1 and "old.csv, line 2" in str(caught[0].message)


def test_a_forced_path_passes_over_a_row_for_another(tmp_path):
    briskmoe.load_tables(table(tmp_path / "mine.csv", row(0)))
    other = "direct" if choose(*problem(), H100).plan.path == "grouped" else "grouped"
    assert choose(*problem(path=other), H100).plan.path == other
    with pytest.raises(ValueError, match="path: got 'direct'"):
        choose(*problem(bucket=4096, path="direct"), H100)


def test_rows_are_found_by_content_not_by_file_name(tmp_path):
    block = Shape("fp8_block", 256, 128, 8, 2)
    folder = tmp_path / "tables"
    table(folder / "untuned_fmoe.csv", row(1), row(2, block))
    (folder / "tuned.csv").write_text("format,hidden,intermediate,experts,top_k\nfp8_channel,256,128,8,2\n")
    assert briskmoe.load_tables(folder) == 2
    assert (chosen(), chosen(shape=block)) == (row(1).plan, row(2, block).plan)
    with pytest.raises(ValueError, match="got a list of shapes"):
        briskmoe.load_tables(folder / "tuned.csv")


def test_activation_and_bias_share_rows_but_precision_does_not(shipped):
    table(shipped / "a.csv", row(1))
    assert chosen(shape=replace(SMALL, activation=Activation("swiglu"), bias_dtype="float32")) == row(1).plan
    assert choose(*problem(replace(SMALL, precision="a16")), H100).origin.startswith("rules")


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
@pytest.mark.parametrize(
    "shape",
    [
        *(Shape(format, 256, 128, 8, 2) for format in FORMATS),
        Shape("int4_group", 256, 128, 8, 2, group=128, gated=False, atomic=True),
        Shape("mxfp4", 256, 128, 8, 2, expert_ranks=4),
        Shape("fp8_block", 256, 384, kind=DENSE, group=64),
    ],
    ids=str,
)
def test_a_packed_layer_has_the_key_of_its_shape(shape, arch):
    assert key_of(*problem(shape, target=ARCHITECTURES[arch])) == shape.key


def test_rows_tell_a_rank_of_a_model_from_a_whole_layer(shipped, tmp_path):
    share = replace(SMALL, expert_ranks=8)
    table(shipped / "a.csv", row(1))
    assert choose(*problem(share), H100).origin.startswith("rules")
    briskmoe.load_tables(table(tmp_path / "whole.csv", row(2)))
    assert chosen(shape=share) == row(2).plan  # tables without the column have always served such calls
    briskmoe.load_tables(table(tmp_path / "share.csv", row(3, share)))
    assert (chosen(), chosen(shape=share)) == (row(2).plan, row(3, share).plan)
    assert "expert_ranks" not in (tmp_path / "whole.csv").read_text()


def test_tiles_follow_the_local_slots():
    whole = Shape("fp8_block", 7168, 2048, 32, 8)
    share = choose(*problem(replace(whole, expert_ranks=8), 512), H100).plan
    assert share == choose(*problem(whole, 64), H100).plan != choose(*problem(whole, 512), H100).plan


@pytest.mark.parametrize(("outputs", "warps"), [(4096, 16), (7168, 8), (14336, 4), (65536, 4)])
def test_a_dense_layer_with_more_rows_gives_each_fewer_warps(outputs, warps, monkeypatch):
    monkeypatch.setattr(limits, "interpreting", lambda: False)
    shape = Shape("fp8_block", 8192, outputs, kind=DENSE, precision="a16")
    tile = choose(*problem(shape, 1), H200).plan.up.tile
    assert (tile.warps, tile.stages) == (warps, 1)
