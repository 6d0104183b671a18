"""With `batch_invariant=True`, a row has the same bits alone and in any batch."""

import pytest
import torch

import briskmoe
from briskmoe.formats.registry import FORMATS
from briskmoe.plans.choice import choose
from briskmoe.plans.legality import why_not
from briskmoe.plans.shape import Shape
from briskmoe.plans.table_file import write_table
from briskmoe.specs import ARCHITECTURES, BUCKETS
from support.layers import STORAGES, random_inputs, random_model
from support.oracles import oracle
from support.public import assert_same_bits, experts_of, run
from support.tuning_helpers import H100, problem, row, shipped  # noqa: F401

ON_GPU = torch.cuda.is_available()
ONE_OF_EACH_FORMAT = {options["format"]: name for name, options in reversed(STORAGES.items())}.values()


def assert_invariant(model, experts, parts, **options):
    inputs = random_inputs(model, parts[0].stop, top_k=2)
    whole = run(experts, inputs, batch_invariant=True, **options)
    assert oracle.relative_error(whole.cpu(), oracle.moe(model, inputs).values) <= oracle.WHOLE_ERROR["a8"]
    for part in parts[1:]:
        assert_same_bits(run(experts, inputs.rows(part), batch_invariant=True, **options), whole[part])


@pytest.mark.parametrize("storage", ONE_OF_EACH_FORMAT)
def test_on_the_cpu(storage):
    model = random_model(storage, experts=3, hidden=288, inter=160, biases=True)
    assert_invariant(model, experts_of(model), [slice(40), slice(7, 8), slice(20, 25)])


@pytest.mark.parametrize("storage", [*ONE_OF_EACH_FORMAT, "fp8_block32_e8m0"] if ON_GPU else ["fp8_block"])
def test_in_kernels(kernel_device, storage):
    model = random_model(storage, experts=3, hidden=288, inter=160)
    parts = [slice(230 if ON_GPU else 40), slice(7, 8), slice(20, 25)]
    assert_invariant(model, experts_of(model, device=kernel_device), parts, precision="a8")


@pytest.mark.parametrize("arch", ["sm_90", "sm_89", "gfx942", "gfx950"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_bucket_has_a_legal_plan_with_the_same_precisions(format, arch):
    target, precisions = ARCHITECTURES[arch], set()
    for bucket in BUCKETS:  # glm5's shipped rows are among them
        layer, call = problem(Shape(format, 6144, 512, 257, 9, "a8"), bucket, target, invariant=True)
        plan = choose(layer, call, target).plan
        assert plan.path == "grouped" and why_not(layer, call, plan, target) is None
        precisions.add(plan.precisions)
    assert len(precisions) == 1


@pytest.mark.usefixtures("shipped")
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_row_that_would_change_the_bits_is_passed_over(tmp_path):
    write_table(tmp_path / "mine.csv", [row(0)])
    briskmoe.load_tables(tmp_path / "mine.csv")
    assert choose(*problem(), H100).origin.startswith("user")
    assert choose(*problem(invariant=True), H100).origin.endswith("is not batch-invariant")


@pytest.mark.parametrize("option", [dict(deterministic=False), dict(path="direct")])
def test_options_that_contradict_it_are_refused(option):
    model = random_model("bf16", 3, 64, 32)
    with pytest.raises(ValueError, match=f"{next(iter(option))}: got .* with batch_invariant=True"):
        run(experts_of(model), random_inputs(model, 2, 2), batch_invariant=True, **option)
