"""Kernels and the CPU path on a caller's own tensors, in each order that they may lie in."""

import json
from dataclasses import astuple

import pytest
import torch

from briskmoe.calls import borrowing, dispatch
from briskmoe.kernels.operands import Layer
from briskmoe.specs import PATHS, LayerSpec
from support.layers import random_inputs, random_model
from support.oracles import oracle
from support.rig import DEVICE, MAIN, NEEDS_MMA, NEEDS_WGMMA, Rig, case, shuffled


def interleaved(rows):
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def sliced(w):
    """With gaps between its rows, and a start that is not aligned."""
    wider = w.new_zeros(len(w), w.shape[1] + 1, w.shape[2] + 16)
    return wider[:, 1:, 1 : 1 + w.shape[2]].copy_(w)


ORDERS = {"rows": lambda w: w, "transposed": lambda w: w.mT.contiguous().mT, "sliced": sliced}
CASES = [
    ("bf16", "rows", "halves"),
    ("bf16", "transposed", "interleaved"),
    ("fp16", "transposed", "halves"),
    ("float32", "rows", "ungated"),
    ("fp8_tensor", "sliced", "halves"),
    ("fp8_channel", "rows", "interleaved"),
    ("fp8_block", "rows", "halves"),
    ("fp8_block32_e8m0", "transposed", "halves"),
    ("mxfp8", "rows", "halves"),
    ("mxfp4", "sliced", "interleaved"),
]


def lent(storage, order, gate, device, sizes=(160, 96)):
    """A model, and `borrowed_moe`'s arguments for it."""
    model = random_model(storage.replace("float32", "bf16"), 3, *sizes, gated=gate != "ungated", biases=True)
    given = {"format": model.up.format.name, "block_size": model.up.block or None, "weight_on_input": False}
    given |= {"interleaved": gate == "interleaved", "activation": json.dumps(astuple(model.activation))}
    for name, stack, bias in ("w1", model.up, model.up_bias), ("w2", model.down, model.down_bias):
        codes = stack.codes.float() if storage == "float32" else stack.codes
        for key, tensor in (name, codes), (f"{name}_scale", stack.scale), (f"{name}_bias", bias):
            if tensor is not None:
                tensor = (interleaved(tensor) if name == "w1" and given["interleaved"] else tensor).to(device)
                given[key] = ORDERS[order](tensor) if tensor.dim() == 3 else tensor
    return model, given


@pytest.mark.parametrize(("storage", "order", "gate"), CASES)
def test_on_the_cpu(storage, order, gate):
    model, given = lent(storage, order, gate, "cpu")
    inputs = random_inputs(model, 9, top_k=2)
    got = borrowing.borrowed_moe(inputs.x.float(), inputs.weights, inputs.ids, given)
    assert oracle.relative_error(got, oracle.moe(model, inputs).values) < 1e-5


@pytest.mark.parametrize(
    ("backend", "storage", "order", "gate", "path"),
    [case(MAIN, *each, PATHS[-1 - at % 3]) for at, each in enumerate(CASES)],
)
def test_in_kernels(backend, storage, order, gate, path, monkeypatch):
    rig = borrowing_rig(*lent(storage, order, gate, DEVICE), monkeypatch)
    inputs = random_inputs(rig.model, 9, top_k=2)
    rig.check(inputs, rig.plan(inputs, path))


def borrowing_rig(model, given, monkeypatch):
    rig = Rig(MAIN, model)
    monkeypatch.setattr(dispatch, "moe", lambda layer, *call: layer)
    rig.layer = borrowing.borrowed_moe(*random_inputs(model, 1, top_k=1).to(DEVICE)[:3], given)
    rig.spec = rig.layer.spec
    return rig


def check_every_schedule(rig, dtype=torch.bfloat16):
    narrow, wide = ("direct", "small_batch_summed"), ("small_batch", "streamed")
    for tokens, schedules in (2, narrow), (19, wide), (110, ["prefill"]):
        inputs = random_inputs(rig.model, tokens, top_k=2, dtype=dtype)
        for name in schedules:
            rig.check(inputs, next(plan for plan in rig.plans(inputs) if plan.schedule == f"mma.{name}"))


STRIDED = [
    ("bf16", "rows", "halves"),
    ("fp16", "sliced", "ungated"),
    ("fp8_tensor", "sliced", "interleaved"),
    ("fp8_block", "rows", "halves"),
    ("mxfp4", "rows", "interleaved"),
]


def shuffled_rig(storage, sizes, is_interleaved):
    rig = Rig(MAIN, random_model(storage, 3, *sizes, biases=True))
    specs, stacks = shuffled(rig.model, is_interleaved)
    rig.spec = LayerSpec(specs)
    rig.layer = Layer(rig.spec, stacks)
    return rig


def check_prefill(rig, block_m, schedule="wgmma.pipelined"):
    """Experts have whole tiles and ragged ones, and the last block of rows is not full."""
    inputs = random_inputs(rig.model, 300, top_k=2)
    plans = (plan for plan in rig.plans(inputs) if plan.schedule == schedule)
    rig.check(inputs, next(plan for plan in plans if plan.up.tile.block_m == block_m))


@pytest.mark.gpu
@NEEDS_WGMMA
@pytest.mark.parametrize(("layer", "block_m"), list(zip(STRIDED, (128, 32, 64, 96, 16))))
def test_strided_weights_in_the_pipelined_gemm(layer, block_m, monkeypatch):
    check_prefill(borrowing_rig(*lent(*layer, DEVICE, (640, 384)), monkeypatch), block_m)


@pytest.mark.gpu
@NEEDS_WGMMA
@pytest.mark.parametrize(
    ("storage", "is_interleaved", "block_m"),
    [("fp8_channel_fnuz", False, 128), ("fp8_block", False, 32), ("mxfp4", False, 64), ("mxfp4", True, 128)],
)
def test_shuffled_weights_in_the_pipelined_gemm(storage, is_interleaved, block_m):
    check_prefill(shuffled_rig(storage, (640, 384), is_interleaved), block_m)


@pytest.mark.gpu
@NEEDS_MMA
@pytest.mark.parametrize(("storage", "order", "gate"), STRIDED)
def test_strided_weights_in_the_mma_kernels(storage, order, gate, monkeypatch):
    rig = borrowing_rig(*lent(storage, order, gate, DEVICE, (416, 160)), monkeypatch)
    check_every_schedule(rig, torch.float16 if storage == "fp16" else torch.bfloat16)


@pytest.mark.gpu
@NEEDS_MMA
@pytest.mark.parametrize(
    ("storage", "sizes", "is_interleaved"),
    [
        ("fp8_channel_fnuz", (416, 160), False),
        ("fp8_block", (384, 256), False),
        ("mxfp4", (416, 160), False),
        ("mxfp4", (512, 256), True),
    ],
)
def test_shuffled_weights_in_the_mma_kernels(storage, sizes, is_interleaved):
    check_every_schedule(shuffled_rig(storage, sizes, is_interleaved))


@pytest.mark.gpu
@NEEDS_MMA
@pytest.mark.parametrize("layer", STRIDED[::3])
def test_strided_weights_in_the_widest_mma_tile(layer, monkeypatch):
    check_prefill(borrowing_rig(*lent(*layer, DEVICE, (416, 160)), monkeypatch), 96, "mma.prefill")


@pytest.mark.gpu
@NEEDS_MMA
@pytest.mark.parametrize(("storage", "is_interleaved"), [("fp8_channel_fnuz", False), ("mxfp4", True)])
def test_shuffled_weights_in_the_widest_mma_tile(storage, is_interleaved):
    check_prefill(shuffled_rig(storage, (512, 256), is_interleaved), 96, "mma.prefill")
