"""Rows for batch-invariant and batched calls, beside those of ordinary calls."""

from dataclasses import replace

import pytest

import briskmoe
from briskmoe.cli.main import main
from briskmoe.plans import tables
from briskmoe.plans.candidates import give_same_bits
from briskmoe.plans.choice import choose
from briskmoe.plans.shape import INVARIANT, Shape, key_of
from briskmoe.plans.table_file import write_table
from briskmoe.specs import ARCHITECTURES, BATCHED
from briskmoe.tools.prebuild import Contents
from briskmoe.tools.tuning.checking import why_illegal
from briskmoe.tools.tuning.shape_list import read_shape_list
from support.tuning_helpers import H100, SMALL, problem, row

pytestmark = [pytest.mark.usefixtures("shipped"), pytest.mark.filterwarnings("error::UserWarning")]

BUCKET = 128
SAME_BITS, BY_EXPERT = SMALL.as_kind(INVARIANT), SMALL.as_kind(BATCHED)


@pytest.fixture
def load(tmp_path):
    def run(*rows):
        write_table(tmp_path / "mine.csv", rows)
        briskmoe.load_tables(tmp_path / "mine.csv")

    return run


def choice(shape):
    return choose(*problem(shape, BUCKET), H100)


@pytest.mark.parametrize("kind", [INVARIANT, BATCHED])
def test_a_call_has_the_key_of_its_kind(kind):
    shape = replace(SMALL, expert_ranks=4, atomic=True).as_kind(kind)
    assert key_of(*problem(shape)) == shape.key and shape.gated


def test_ordinary_calls_never_take_the_other_kinds_rows(load):
    load(row(1, SAME_BITS, BUCKET), row(1, BY_EXPERT, BUCKET))
    for shape in (SMALL, replace(SMALL, top_k=1)):
        assert choice(shape).origin == "rules: no table has a row for this shape and bucket"


def test_an_invariant_call_prefers_its_own_rows_to_ordinary_ones(load):
    ordinary, own = replace(row(1, SAME_BITS, BUCKET), shape=SMALL), row(2, SAME_BITS, BUCKET)
    load(ordinary)
    assert choice(SAME_BITS).plan.name == ordinary.plan
    load(own)
    assert (choice(SMALL).plan.name, choice(SAME_BITS).plan.name) == (ordinary.plan, own.plan)
    assert choice(replace(SAME_BITS, expert_ranks=8)).plan.name == own.plan


def test_an_invariant_row_with_other_bits_is_skipped_and_reported(load):
    usual = choice(SAME_BITS).plan
    wider = replace(row(0, replace(SAME_BITS, precision="a16"), BUCKET), shape=SAME_BITS)
    assert why_illegal(replace(wider, shape=SMALL)) is None
    assert "not batch-invariant" in why_illegal(wider)
    load(wider)
    with pytest.warns(UserWarning, match=r"mine\.csv, line 2: skipping"):
        assert choice(SAME_BITS).plan == usual
    assert not give_same_bits(usual, choice(replace(SAME_BITS, precision="a16")).plan)


def test_a_batched_row_must_name_a_batched_plan(load):
    sorting = replace(row(0, SMALL, BUCKET), shape=BY_EXPERT)
    assert "the grouped path cannot serve" in why_illegal(sorting)
    load(sorting)
    with pytest.warns(UserWarning, match=r"mine\.csv, line 2: skipping"):
        assert choice(BY_EXPERT).origin.startswith("rules")


@pytest.mark.parametrize("shape", [SAME_BITS, BY_EXPERT], ids=str)
def test_a_bundle_keeps_the_tuned_plan_where_the_table_is_absent(shape, load):
    load(tuned := row(1, shape, BUCKET))
    contents = Contents(ARCHITECTURES["sm_90"])
    contents.add_layer(shape, [BUCKET], [{}])
    assert any(tuned.plan in call for _, call in contents.kernels.values())
    tables.reset()
    tables.add_rows(tables.PREBUILT, contents.rows.values())
    assert choice(shape).plan.name == tuned.plan and choice(shape).origin.startswith("prebuilt")


def test_a_shape_list_names_the_fields_that_a_kind_cannot_have(tmp_path):
    lines = ["kind,top_k,atomic", "batched,,", "batched,8,", "invariant,2,1"]
    sizes = ["format,hidden,intermediate,experts", *["mxfp4,256,128,8"] * 3]
    (tmp_path / "s.csv").write_text("\n".join(map(",".join, zip(lines, sizes))))
    found = read_shape_list(tmp_path / "s.csv")
    assert list(found.buckets) == [Shape("mxfp4", 256, 128, 8, kind=BATCHED)]
    assert "top_k" in found.unserved[0] and "0 for the kind invariant" in found.unserved[1]


@pytest.mark.parametrize(("tokens", "largest"), [([], 1024), (["--tokens", "4096"], 4096)])
def test_batched_buckets_stop_at_what_fits_unless_they_are_asked_for(tokens, largest, capsys):
    assert main(["info", "--arch", "sm_90", "--preset", "dsv3-ep8", "--batched", *tokens]) == 0
    text = capsys.readouterr().out
    assert "E=32 a8 batched" in text and f" {largest} tokens  wgmma.batched/" in text.splitlines()[-1]
