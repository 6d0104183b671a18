"""Tables that earlier releases could have written. Add files to `released/`; never change one.

Each holds the first, a middle and the last legal plan of some layers, with that place as the card's name.
"""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from briskmoe.kernels.layouts.row_major import NAME as ROWS
from briskmoe.plans.choice import choose
from briskmoe.plans.table_file import read_table
from briskmoe.plans.tables import load_tables
from briskmoe.specs import ARCHITECTURES
from briskmoe.tools.synthetic import meta_layer
from support.tuning_helpers import command_line, problem

FILES = sorted(Path(__file__).with_name("released").glob("*.csv"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_every_row_is_read_and_still_legal_for_its_layout(file, child_env):
    rows = read_table(file)
    assert len(rows) == len(file.read_text().splitlines()) - 1
    # In a process of its own, because the interpreter has other plans.
    done = subprocess.run(
        command_line("info", "--check", file), env=child_env, capture_output=True, text=True
    )
    *faults, summary = done.stdout.splitlines()
    assert summary.startswith(f"{len(rows)} rows"), done.stdout + done.stderr
    assert [fault.partition(": '")[0] for fault in faults] == [row.place for row in no_longer_portable(rows)]


def no_longer_portable(rows):
    """Earlier releases ran these layers on the portable kernels, which do not read today's layouts."""
    layouts = (meta_layer(row.shape, row.arch).spec.up.layout for row in rows)
    return [row for row, layout in zip(rows, layouts) if layout != ROWS and row.plan.startswith("portable.")]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_rows_for_layers_with_faster_kernels_give_way_to_the_rules(file, shipped):
    load_tables(file)
    rows = no_longer_portable(read_table(file))
    with pytest.warns(UserWarning, match="not a legal plan") as warnings:
        for row in rows:
            target = replace(ARCHITECTURES[row.arch], card=row.card)
            choice = choose(*problem(row.shape, row.bucket, target), target)
            assert choice.plan.schedule.startswith(("cdna.", "mma.")) and choice.origin.startswith("rules")
    assert len(warnings) == 1


@pytest.mark.parametrize(("kind", "schedule"), [("moe", "pipelined"), ("batched", "batched")])
def test_a_tile_that_lost_a_stage_keeps_its_row(kind, schedule, child_env, tmp_path):
    tile = "a8-256x160x128w4s6k1"
    (file := tmp_path / "table.csv").write_text(
        "version,arch,card,kind,format,hidden,intermediate,experts,top_k,precision,tokens,plan\n"
        f"1,sm_90,,{kind},int4_channel,2048,512,8,1,a8,128,hopper.{schedule}/{tile}/{tile}\n"
    )
    assert [row.plan for row in read_table(file)] == [f"wgmma.{schedule}" + "/a8-256x160x128w4s5k1" * 2]
    assert subprocess.run(command_line("info", "--check", file), env=child_env).returncode == 0
