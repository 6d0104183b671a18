"""Layers of real models' widths, long batches, and tensors with more than 2^31 elements."""

import gc

import pytest
import torch
from filelock import FileLock

from briskmoe.activation import Activation
from briskmoe.kernels.operands import Routing
from briskmoe.kernels.ops.chunking import scratch_bytes
from briskmoe.kernels.runtime.launch import recording
from briskmoe.kernels.schedules import SCHEDULES
from briskmoe.specs import BUCKETS, DIRECT, GROUPED, SMALL_BATCH, CallSpec
from support.layers import map_tensors, random_inputs, random_model, seeded
from support.oracles import oracle
from support.rig import BACKENDS, MAIN, Rig, case, cases, same_bits, scratch_taken

pytestmark = pytest.mark.gpu

TOKENS = {DIRECT: 1, SMALL_BATCH: 32, GROUPED: 2000}


@pytest.fixture
def one_at_a_time(tmp_path_factory):
    """For tests that take 14 to 20 GB of the GPU, which all workers share."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large_tests.lock"):
        yield
        gc.collect()  # a reference cycle would hold the tensors into the next turn
        torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("backend", "storage", "path"),
    [
        *cases(["fp8_channel"]),
        *cases(["fp8_block", "mxfp8", "mxfp4", "int4_group", "int8_channel", "bf16"], [GROUPED], [MAIN]),
    ],
)
def test_7168_columns_with_outlier_channels(backend, storage, path):
    """Hopper's FP8 accumulator is short: after a large product, it drops the small ones."""
    model = random_model(storage, experts=16, hidden=7168, inter=256, device="cuda")
    rig, inputs = Rig(backend, model), random_inputs(model, TOKENS[path], top_k=8)
    plan = rig.plans(inputs, path)[0]
    outliers = inputs.x.clone()
    outliers[:, [3, 1000, 4097]] = 64 * inputs.x.abs().amax(1, keepdim=True)
    outliers[:, 1000] *= -0.5
    for batch in (inputs, inputs._replace(x=outliers)):
        out = rig.check(batch, plan)
        assert same_bits(out, rig.run(batch, plan))
        bound = max(oracle.WHOLE_ERROR[precision] for precision in plan.precisions)
        error = oracle.relative_error(out, oracle.moe(model, batch).values)
        assert error <= (bound if len(out) >= 32 else 2 * bound)


@pytest.mark.parametrize("sigma", [1.0, 1.5, 3.0])
def test_every_output_channel_keeps_the_bound_however_large_its_neighbours_are(sigma):
    model = random_model("fp8_channel", experts=16, hidden=7168, inter=256, device="cuda")
    model.down.scale.mul_((sigma * torch.randn(7168, 1, **seeded(3, "cuda"))).exp())
    rig, inputs = Rig(MAIN, model), random_inputs(model, TOKENS[GROUPED], top_k=8)
    exact = oracle.moe(model, inputs).values
    errors = (rig.run(inputs, rig.plans(inputs)[0]) - exact).norm(dim=0) / exact.norm(dim=0)
    assert errors.max() <= oracle.WHOLE_ERROR["a8"]


@pytest.mark.parametrize(("backend", "storage", "path"), cases(["mxfp4"], backends=[MAIN]))
def test_gpt_oss_without_padding(backend, storage, path):
    activation = Activation("swiglu", limit=7.0)
    model = random_model(storage, 8, 2880, 2880, biases=True, activation=activation, device="cuda")
    rig, inputs = Rig(backend, model), random_inputs(model, TOKENS[path], top_k=4)
    rig.check(inputs, rig.plans(inputs, path)[0])


@pytest.mark.parametrize("backend", [case(backend) for backend in BACKENDS])
def test_long_batches_fit_their_scratch_and_reach_the_last_token(backend, one_at_a_time):
    model = random_model("fp8_channel", experts=16, hidden=7168, inter=256, device="cuda")
    rig, longest = Rig(backend, model), random_inputs(model, 300_001, top_k=8)
    assert longest.x.numel() > 2**31
    for tokens in (70_000, 163_840, 300_001):
        inputs = longest.rows(slice(tokens))
        plan, out = rig.plans(inputs)[0], torch.full_like(inputs.x, float("nan"))
        call = CallSpec(BUCKETS[-1], 8)
        promised = scratch_bytes(
            call, plan, SCHEDULES[plan.schedule].bytes_per_token(rig.spec, call, plan), tokens
        )
        assert scratch_taken(rig.launch, inputs, out, plan) <= promised < 2 << 30
        assert out.sum(1, dtype=torch.float32).isfinite().all()
        with recording() as launches:
            rig.launch(inputs, out, plan)
        starts = {each.first_token for one in launches for each in one.arguments if isinstance(each, Routing)}
        edges = [row for start in starts - {0} for row in (start - 1, start)]
        assert edges
        sample = [*range(0, tokens, 997), *edges, tokens - 1]
        oracle.assert_rows_match(out[sample], rig.expected(inputs.rows(sample), plan), plan.name)
        del out


@pytest.mark.parametrize(("backend", "storage", "path"), cases(["fp8_channel"]))
def test_the_last_expert_of_a_stack_past_2_to_the_31(backend, storage, path, one_at_a_time):
    few = random_model(storage, experts=7, hidden=7168, inter=1024, device="cuda")
    up, down = (map_tensors(stack, lambda tensor: torch.cat([tensor] * 43)) for stack in (few.up, few.down))
    model = few.replace(up=up, down=down)
    assert model.down.codes.numel() > 2**31
    rig = Rig(backend, model)
    inputs = random_inputs(model, 2, top_k=3)
    inputs.ids[:] = torch.tensor([[300, 0, 147], [293, 300, 292]])
    rig.check(inputs, rig.plan(inputs, path))
