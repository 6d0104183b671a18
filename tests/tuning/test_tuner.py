"""The search, and the command around it, with made-up times."""

import time
from dataclasses import replace

import pytest

import briskmoe
from briskmoe.cli import tune
from briskmoe.cli.main import main
from briskmoe.plans.candidates import candidates, give_same_bits
from briskmoe.plans.choice import choose
from briskmoe.plans.shape import BLOCK, INVARIANT, MOE
from briskmoe.plans.table_file import Row, read_table, write_table
from briskmoe.specs import ARCHITECTURES, BATCHED
from briskmoe.tools.tuning import search
from briskmoe.tools.tuning.tuner import Limits, Rejected, Timed, Tuner, Untuned
from support.stand_ins.tuning_fakes import TOO_MANY_EXPERTS, cost, fake_jobs
from support.tuning_helpers import H100, SMALL, problem

CARD = replace(ARCHITECTURES["sm_89"], card="=A card")
SHAPE = replace(SMALL, hidden=4096, intermediate=1024, precision="a16")
RANKED = candidates(*problem(SHAPE, 4, CARD), CARD)


def events(work=None, limits=None, **fakes):
    with fake_jobs(**fakes):
        return list(Tuner(CARD, "cpu", limits or Limits(2, candidates=1000)).tune(work or {SHAPE: {4}}))


def of_kind(kind, found):
    return [event for event in found if isinstance(event, kind)]


def test_the_best_pair_is_found_without_timing_every_pair():
    found = events()
    (row,) = of_kind(Row, found)
    assert row.plan == min(RANKED, key=cost).name
    assert (row.us, row.rules_us) == (min(map(cost, RANKED)), cost(RANKED[0]))
    assert len({event.plan for event in of_kind(Timed, found)}) < 0.6 * len(RANKED)


def test_a_short_list_starts_with_the_rules_choice_and_sees_every_path():
    plans = search.shortlist(RANKED, 5)
    assert len(plans) == 5 and plans[0] == RANKED[0]
    assert {plan.path for plan in plans} == {plan.path for plan in RANKED}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "off by"),
        ("fault", "illegal memory access"),
        ("crash", "died"),
        ("hang", "no answer"),
        ("compiler crash", "does not compile"),
    ],
)
def test_a_failing_candidate_is_rejected_and_the_search_goes_on(fault, reason):
    found = events(limits=Limits(2, candidates=3, hang_seconds=2), faults={RANKED[0].name: fault})
    rejected, (row,) = of_kind(Rejected, found), of_kind(Row, found) or [None]
    assert rejected[0].plan == RANKED[0].name and reason in rejected[0].reason
    if fault == "compiler crash":  # the kernels that plans share were first asked for by this one
        assert all("does not compile" in event.reason for event in rejected)
    else:
        assert len(rejected) == 1 and row.plan != RANKED[0].name and row.rules_us is None


def test_a_fast_wrong_candidate_does_not_win():
    fastest = min(RANKED, key=cost).name
    (row,) = of_kind(Row, events(faults={fastest: "wrong"}))
    assert row.plan != fastest


def test_a_shape_without_kernels_is_named_and_the_rest_are_tuned():
    found = events({replace(SHAPE, hidden=100): {4}, SHAPE: {4}}, Limits(2, candidates=2))
    (untuned,) = of_kind(Untuned, found)
    assert "hidden: got size 100" in untuned.reason
    assert [row.shape for row in of_kind(Row, found)] == [SHAPE]


def test_a_layer_that_does_not_fit_is_named_and_no_plan_is_blamed():
    found = events({replace(SHAPE, experts=TOO_MANY_EXPERTS): {4, 8}, SHAPE: {4}}, Limits(2, candidates=2))
    assert ["out of memory" in event.reason for event in of_kind(Untuned, found)] == [True, True]
    assert [row.shape for row in of_kind(Row, found)] == [SHAPE] and not of_kind(Rejected, found)


def test_precisions_of_one_layer_share_their_times():
    found = events({SHAPE: {4}, replace(SHAPE, precision="a8"): {4}}, Limits(2, candidates=1))
    assert len(of_kind(Row, found)) == 2 and len(of_kind(Timed, found)) == 1


def test_an_invariant_call_shares_the_times_of_the_ordinary_one():
    work = {shape: {4096} for shape in (SHAPE, SHAPE.as_kind(INVARIANT))}
    found = events(work, Limits(2, candidates=1))
    assert [row.shape for row in of_kind(Row, found)] == list(work) and len(of_kind(Timed, found)) == 1


def test_a_time_limit_cuts_the_search_but_leaves_no_row_out():
    work = {replace(SHAPE, hidden=hidden): {4, 512} for hidden in (256, 512)}
    events(limits=Limits(1, candidates=1))  # starts the process that workers are forked from
    began = time.monotonic()
    found = events(work, Limits(2, candidates=1000, seconds=1.5), compile_seconds=0.25)
    assert len(of_kind(Row, found)) == 4
    assert time.monotonic() - began < 8  # all of the kernels would take 12 s


@pytest.fixture
def tune_command(tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "_gpu", lambda name: ("cpu", CARD))
    monkeypatch.setattr(tune, "require_compiler", lambda: None)
    monkeypatch.setattr(tune, "run", fake_jobs()(tune.run))
    shapes = tmp_path / "my_untuned.csv"
    shapes.write_text("format,hidden,intermediate,experts,top_k\nfp8_channel,256,128,8,2\n")
    common = [
        "tune",
        "--shapes",
        str(shapes),
        "--candidates",
        "3",
        "--jobs",
        "1",
        "--tokens",
        "1",
        "3",
        "100",
    ]
    return lambda out, *more: main([*common, "--out", str(out), *more])


def test_an_interrupted_run_resumes(tune_command, tmp_path, monkeypatch, capsys):
    table, add = tmp_path / "out" / "my_tuned.csv", tune.Results.add

    def add_then_stop(results, row):
        add(results, row)
        raise SystemExit(137)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(tune.Results, "add", add_then_stop)
        tune_command(table.parent)
    (first,) = read_table(table)
    elsewhere, gone = replace(first, card="Another card"), replace(first, bucket=128, plan="gone")
    write_table(table, [replace(first, us=1.0), elsewhere, gone])

    assert tune_command(table.parent) == 0
    assert "2 rows to tune, 1 already" in (printed := capsys.readouterr().out)
    assert "geometric mean of 3 buckets" in printed
    rows = read_table(table)
    assert replace(first, us=1.0) in rows and elsewhere in rows and gone not in rows and len(rows) == 4

    assert tune_command(table.parent, "--retune") == 0
    assert first in read_table(table)


@pytest.mark.usefixtures("shipped")
def test_each_kind_of_call_gets_rows_of_its_own_and_takes_them(tune_command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tune, "_gpu", lambda name: ("cpu", H100))
    table = tmp_path / "tuned.csv"
    assert tune_command(table) == 0
    ordinary = read_table(table)
    assert tune_command(table, "--batch-invariant", "--batched", "--block", "64", "--candidates", "16") == 0
    assert "9 rows to tune, 3 already" in capsys.readouterr().out
    assert main(["info", "--check", str(table)]) == 0
    rows = {(row.shape.kind, row.bucket): row for row in read_table(table)}
    assert [row for row in rows.values() if row.shape.kind == MOE] == ordinary

    briskmoe.load_tables(table)
    calls = {MOE: {}, INVARIANT: {"invariant": True}, BATCHED: {"path": BATCHED, "top_k": 1}}
    calls[BLOCK] = {"block": problem(replace(SMALL, kind=BLOCK, shared=64))[1].block}
    for (kind, bucket), row in rows.items():
        plan, origin = choose(*problem(SMALL, bucket, **calls[kind]), H100)
        assert (plan.name, origin) == (row.plan, f"user table: {row.place}")
    assert {row.shape.kind for row in rows.values() if row.us < row.rules_us} == set(calls)
    first, *others = (
        choose(*problem(SMALL, bucket, invariant=True), H100).plan for bucket in (1, 4, 128, 512)
    )
    assert all(give_same_bits(first, plan) for plan in others)


def test_a_card_without_batched_kernels_says_so_and_tunes_the_rest(
    tune_command, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(tune, "_gpu", lambda name: ("cpu", replace(ARCHITECTURES["gfx942"], card="MI300X")))
    assert tune_command(tmp_path / "tuned.csv", "--batched") == 1
    assert capsys.readouterr().out.count("batched_moe has no plans of its own for fp8_channel on gfx942") == 1
    assert [row.shape.kind for row in read_table(tmp_path / "tuned.csv")] == [MOE] * 3


def test_a_shape_list_is_never_overwritten(tune_command, tmp_path, capsys):
    before = (tmp_path / "my_untuned.csv").read_text()
    assert tune_command(tmp_path / "my_untuned.csv") == 2
    assert "got a list of shapes" in capsys.readouterr().err
    assert (tmp_path / "my_untuned.csv").read_text() == before
