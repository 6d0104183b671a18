"""The dense product."""

import functools

import pytest
import torch

from briskmoe.kernels import packing
from briskmoe.kernels.layouts.row_major import NAME as ROWS
from briskmoe.kernels.operands import Batch, Layer
from briskmoe.plans.candidates import candidates
from briskmoe.specs import CallSpec, LayerSpec, bucket_of
from support.layers import in_fp8, random_activations, random_stack, seeded
from support.oracles import oracle
from support.rig import (
    BACKENDS,
    DEVICE,
    MAIN,
    case,
    first_of_each,
    narrowest,
    run_guarded,
    run_plan,
    same_bits,
)

# Dense weights have one layout, so there is one backend for each target.
TARGETS = first_of_each(BACKENDS, lambda backend: backend.target)


class Dense:
    def __init__(self, backend, storage, rows, columns, bias=False):
        self.backend, self.stack = backend, random_stack(storage, 1, rows, columns, device=DEVICE)
        self.bias = torch.randn(1, rows, **seeded(3, DEVICE)) if bias else None
        self.spec, packed = packing.pack(self.stack, ROWS, self.bias)
        self.layer = Layer(LayerSpec((self.spec,)), (packed,))

    def plans(self, tokens, precision="a8"):
        plans = candidates(
            self.layer.spec, CallSpec(bucket_of(tokens), precision=precision), self.backend.target
        )
        assert plans
        return plans

    def run(self, x, plan, x_scale=None):
        def launch(out):
            run_plan(self.layer, Batch(x, None, None, out, x_scale), plan, self.backend.target)

        return run_guarded(launch, len(x), self.spec.rows, x.dtype if x_scale is None else torch.bfloat16)

    def check(self, x, plan, x_scale=None):
        out = self.run(x, plan, x_scale)
        product = functools.partial(oracle.dense, self.stack, self.bias, x, x_scale)
        expected = oracle.closest(out, product, self.backend.rounding(plan), x_scale)
        oracle.assert_rows_match(out, expected, plan.name)
        return out


def kind_of(plan):
    return plan.schedule, plan.up.precision, plan.up.tile.split_k > 1


@pytest.mark.parametrize(
    ("backend", "storage", "tokens"),
    [
        case(backend, storage, tokens, marks=[pytest.mark.sanitizer] * (storage == "fp8_channel"))
        for backend in TARGETS
        for storage, counts in (("fp8_channel", (1, 19, 150)), ("fp8_block", (3, 150)))
        for tokens in (counts if backend is MAIN else counts[-1:])
    ],
)
def test_each_kind_of_plan_on_a_ragged_matrix(backend, storage, tokens):
    dense = Dense(backend, storage, rows=160, columns=1056, bias=storage == "fp8_channel")
    x = random_activations(tokens, 1056, device=DEVICE)
    if storage == "fp8_block":
        x = x.half()
    for plan in first_of_each(dense.plans(tokens), kind_of):
        assert same_bits(dense.check(x, plan), dense.run(x, plan))
    assert {plan.up.precision for plan in dense.plans(tokens, "a16")} == {"a16"}


@pytest.mark.parametrize(
    ("backend", "storage", "tokens", "groups"),
    [
        case(backend, *values)
        for backend in TARGETS
        for values in (("fp8_channel", 70, 1), ("fp8_block", 70, 3), ("fp8_block", 2, 3))
    ],
)
def test_input_that_is_already_fp8(backend, storage, tokens, groups):
    dense = Dense(backend, storage, rows=96, columns=384)
    x = random_activations(tokens, 384, device=DEVICE)
    x, x_scale = in_fp8(x, (tokens, groups), backend.target.fp8 or torch.float8_e4m3fn)
    dense.check(x, narrowest(dense.plans(tokens)), x_scale)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "columns", "tokens"), [(2624, 6144, 8), (6144, 3072, 32768), (7168, 512, 300_001)]
)
def test_real_shapes(rows, columns, tokens):
    dense = Dense(MAIN, "fp8_channel", rows, columns)
    x, plan = random_activations(tokens, columns, device=DEVICE), dense.plans(tokens)[0]
    out = dense.run(x, plan)
    sample = [*range(0, tokens, 1 + tokens // 500), tokens - 1]
    expected = oracle.dense(dense.stack, None, x[sample], rounding=MAIN.rounding(plan))
    oracle.assert_rows_match(out[sample], expected, plan.name)
    assert out.sum(1, dtype=torch.float32).isfinite().all()
