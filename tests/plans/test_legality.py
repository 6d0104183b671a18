"""A plan is legal if its schedule can run it, wherever the rules rank it."""

import itertools

import pytest
import torch

from briskmoe.formats.registry import FORMATS, LINEAR_FORMATS
from briskmoe.kernels.nvidia.mma import tiles
from briskmoe.kernels.operands import Batch
from briskmoe.plans.candidates import candidates
from briskmoe.plans.legality import legal_plan
from briskmoe.plans.shape import DENSE, Shape
from briskmoe.plans.table_file import read_table
from briskmoe.specs import ARCHITECTURES, CallSpec
from support.tuning_helpers import H100, problem

LAYER = Shape("fp8_channel", 4096, 512, 64, 8)
PIPELINED = "a8-256x64x128w4s5k1/a8-256x64x128w4s5k1"


@pytest.mark.parametrize("arch", ["sm_90", "sm_86", "gfx942", "gfx950"])
def test_every_suggestion_is_legal_under_its_own_name(arch):
    target = ARCHITECTURES[arch]
    sizes = [(6144, 512, 257, 9), (288, 160, 3, 2)]
    shapes = [Shape(name, *size, "a4", atomic=True) for name in FORMATS for size in sizes]
    shapes += [Shape(name, 6144, 2624, kind=DENSE) for name in LINEAR_FORMATS]
    for shape, bucket in itertools.product(shapes, (1, 4, 32, 512, 32768)):
        layer, call = problem(shape, bucket, target)
        plans = candidates(layer, call, target)
        assert plans and [legal_plan(plan.name, layer, call, target) for plan in plans] == [*plans]


def test_changing_the_rules_makes_no_plan_illegal(monkeypatch):
    layer, call = problem(LAYER, 512)
    before = candidates.__wrapped__(layer, call, H100)
    monkeypatch.setattr(tiles, "_WIDE", tiles._WIDE[:1])
    dropped = set(before) - set(candidates.__wrapped__(layer, call, H100))
    assert dropped and all(legal_plan(plan.name, layer, call, H100) == plan for plan in dropped)


@pytest.mark.parametrize(
    ("old", "stages", "new"),
    [
        ("grouped/{}", PIPELINED, "wgmma.pipelined"),
        ("grouped/{}", "a16-16x8x128w4s2k4/a16-128x8x128w4s1k1", "mma.streamed"),
        ("direct/{}", "a16-16x1x128w4s2k4/a16-16x1x256w4s2k4", "mma.direct"),
        ("small_batch/{}", "a16-16x2x128w4s2k4/a16-128x8x128w4s1k1", "mma.small_batch"),
        ("small_batch/{}", "a16-16x2x128w4s2k4/a16-16x1x256w4s2k4", "mma.small_batch_summed"),
        ("hopper.pipelined/{}/int8", "a8-256x64x128w4s5k1/a8-256x64x128w4s4k1", "wgmma.pipelined"),
        ("hopper.pipelined/{}/atomic", PIPELINED, "wgmma.pipelined"),
    ],
)
def test_an_earlier_releases_name_is_translated_as_its_row_is_read(old, stages, new, tmp_path):
    header = "version,arch,format,hidden,intermediate,experts,top_k,tokens,plan"
    (tmp_path / "old.csv").write_text(f"{header}\n1,sm_90,fp8_channel,4096,512,64,8,4,{old.format(stages)}")
    (row,) = read_table(tmp_path / "old.csv")
    assert row.plan == legal_plan(row.plan, *problem(LAYER), H100).name == f"{new}/{stages}"
    with pytest.raises(ValueError):
        legal_plan(old.format(stages), *problem(LAYER, atomic=True), H100)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        (f"wgmma.pipelined/{PIPELINED}", dict(precision="a16"), "rounds activations"),
        (f"wgmma.pipelined/{PIPELINED}/atomic", {}, "no fixed order"),
        (f"wgmma.pipelined/{PIPELINED.replace('s5', 's9')}", {}, "fewer stages"),
        (f"wgmma.pipelined/{PIPELINED.replace('x64x', 'x32x', 1)}", {}, "one block_m"),
        (f"wgmma.pipelined/{PIPELINED}", dict(path="direct"), "path cannot serve"),
        ("mma.direct/a16-16x1x128w4s2k4/a16-16x1x384w4s2k4", {}, "divides K"),
        ("mma.direct/a16-16x1x128w4s2k8/a16-16x1x128w4s2k4", {}, "split_k ≤ warps"),
        ("portable.grouped/a16-64x16x128w4s2k1/a16-64x16x128w4s2k1", {}, "packed as fragments"),
        (f"wgmma.unknown/{PIPELINED}", {}, "no schedule"),
        ("wgmma.pipelined/a8-256x64x128w4s5k1", {}, "expected 2 stages"),
    ],
)
def test_an_illegal_plan_is_refused_with_its_reason(name, options, reason):
    with pytest.raises(ValueError, match=reason):
        legal_plan(name, *problem(LAYER, **options), H100)


def test_the_spec_of_a_call_holds_every_tensor_of_its_batch():
    """Else calls that differ in that tensor would share a replay, and warm-up would miss their kernels."""
    layer, _ = problem(LAYER)
    full = CallSpec(8, 4, torch.float8_e4m3fn, torch.int64, torch.int32, 96, True, 2, torch.float16)
    batch = Batch.of_spec(layer, full, 7)
    assert all(torch.is_tensor(tensor) for tensor in batch[:-1])  # counts go with the batched path
    assert batch.spec(CallSpec(out_dtype=torch.float16)) == full
    assert all(batch._replace(**{name: None}).spec(full) != full for name in [*Batch._field_defaults][:-1])
