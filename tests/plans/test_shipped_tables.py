"""The tables that come with the package."""

from dataclasses import replace

import pytest
import torch

from briskmoe.kernels.runtime.parallel import load_together
from briskmoe.plans import tables
from briskmoe.plans.legality import legal_plan
from briskmoe.plans.table_file import read_table
from briskmoe.specs import ARCHITECTURES, BUCKETS, target_of
from briskmoe.tools.calls import LayerCall
from briskmoe.tools.synthetic import meta_layer
from briskmoe.tools.tuning.benchmark import Benchmark
from briskmoe.tools.tuning.checking import faults_of
from briskmoe.tools.tuning.presets import HEADLINE, PRESETS, PUBLISHED

FILES = sorted(tables.SHIPPED_FOLDER.glob("*.csv"))


@pytest.mark.skipif(not FILES, reason="no tables are shipped")
def test_the_headline_and_published_layers_have_a_row_for_every_bucket():
    held = {(row.shape.key, row.bucket) for file in FILES for row in read_table(file)}
    wanted = {
        (shape.key, bucket)
        for name in (*HEADLINE, *PUBLISHED)
        for shape in PRESETS[name]
        for bucket in BUCKETS
    }
    assert wanted - held == set()


@pytest.mark.parametrize(
    ("card", "lender"),
    [("NVIDIA H200 NVL", "H200"), ("NVIDIA GH200 480GB", "H200"), ("NVIDIA H100 PCIe", "H100")],
)
def test_a_card_without_rows_borrows_those_of_its_model(card, lender):
    (_, best), *_ = tables.rows_for(PRESETS["glm5-fp8"][0].key, 1, replace(ARCHITECTURES["sm_90"], card=card))
    assert lender in best.card


def test_a_row_for_any_card_that_was_loaded_last_beats_one_for_this_card():
    row = read_table(FILES[0])[0]
    for_any_card = replace(row, card="")
    try:
        tables.add_rows(tables.USER, [row])
        tables.add_rows(tables.USER, [for_any_card])
        (_, best), *_ = tables.rows_for(
            row.shape.key, row.bucket, replace(ARCHITECTURES["sm_90"], card=row.card)
        )
    finally:
        tables.reset()
    assert best == for_any_card


def test_every_row_is_legal_and_has_a_key_of_its_own():
    assert list(faults_of(row for file in FILES for row in read_table(file))) == []


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_rows_were_measured_on_nvidia_cards(file):
    assert all(row.us and row.card and row.arch.startswith("sm_") for row in read_table(file))


def plan_of(row, layer, target):
    return legal_plan(row.plan, layer.spec, row.shape.call(row.bucket), target)


@pytest.mark.gpu
@pytest.mark.timeout(900, method="thread")  # a table has up to a hundred kernels
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_every_row_is_right_at_both_ends_of_its_bucket(file):
    target = target_of(torch.device("cuda", 0))
    rows = [row for row in read_table(file) if row.arch == target.arch]
    if not rows:
        pytest.skip(f"no rows for {target.arch}")
    # Compiling takes minutes, so it comes before the layers take memory that other workers need.
    calls = [
        LayerCall(
            row.shape,
            row.shape.call(row.bucket),
            plan_of(row, meta_layer(row.shape, target.arch), target),
            target,
        )
        for row in rows
    ]
    load_together(launch for call in calls for launch in call.launches())
    for shape in dict.fromkeys(row.shape for row in rows):
        benchmark = Benchmark(shape, max(row.bucket for row in rows), target, "cuda:0")
        for row in (row for row in rows if row.shape == shape):
            assert benchmark.time(row.bucket, plan_of(row, benchmark.copies[0], target)) > 0
        del benchmark
