"""Hopper's decoding of each format, weight by weight. It needs no GPU."""

import pytest
import torch

from briskmoe.kernels.layouts.fragments import NAME as FRAGMENTS
from briskmoe.kernels.packing import pack, unpack
from support.layers import STORAGES, random_stack, seeded
from support.oracles import oracle
from support.stand_ins import lanes


def stack_of(storage):
    return random_stack(storage, 1, 256, 384, gated=True)


FOLDED = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp4", "int4_channel"]
ROUNDED_TO_BF16 = {"fp16": 2.0**-8, "int4_group": 2.0**-8, "int8_group": 2.0**-8}
# The scales of these are rounded too.
ROUNDED_TO_BF16 |= dict.fromkeys(("fp8_block", "int4_group128_zeros", "int8_group128_zeros"), 2.0**-7)


@pytest.mark.parametrize("storage", lanes.IN_FRAGMENTS)
def test_to_bf16(storage, monkeypatch):
    stack = stack_of(storage)
    got = lanes.decoded(*pack(stack, FRAGMENTS), "a16", monkeypatch)
    torch.testing.assert_close(got, oracle.matrix(stack, 0), rtol=ROUNDED_TO_BF16.get(storage, 0), atol=0)


@pytest.mark.parametrize("storage", FOLDED)
def test_to_fp8_is_exact(storage, monkeypatch):
    stack = stack_of(storage)
    spec, packed = pack(stack, FRAGMENTS)
    assert spec.folds_to_fp8
    assert torch.equal(lanes.decoded(spec, packed, "a8", monkeypatch), oracle.matrix(stack, 0))


def mxfp8_with_every_code(drop):
    """In each row, all groups but the first lie `drop` exponents lower. Each group holds a 448."""
    stack = random_stack("mxfp8", 1, 32, 384)
    codes = stack.codes.view(torch.uint8)
    codes[:] = torch.randint(256, codes.shape, **seeded(0))
    codes[codes & 0x7F == 0x7F] = 0
    codes[..., ::32] = 0x7E
    stack.scale[:] = 120 - drop
    stack.scale[..., 0] = 120
    return stack


@pytest.mark.parametrize("drop", range(7))
def test_mxfp8_to_fp8_changes_only_weights_that_are_tiny_in_their_group(drop, monkeypatch):
    stack = mxfp8_with_every_code(drop)
    spec, packed = pack(stack, FRAGMENTS)
    assert spec.folds_to_fp8
    want = oracle.matrix(stack, 0).view(32, -1, 32)
    error = (lanes.decoded(spec, packed, "a8", monkeypatch).view_as(want) - want).abs()
    peak = want.abs().amax(2, keepdim=True)
    assert (error <= 2.0**-9 * peak * (drop > 0)).all()
    assert not error[want.abs() >= 2.0**-8 * peak].any()


def test_mxfp8_keeps_16_bits_where_folding_would_lose_more():
    assert not pack(mxfp8_with_every_code(7), FRAGMENTS)[0].folds_to_fp8
    small_codes = mxfp8_with_every_code(1)
    small_codes.codes[0, 3, 32:64] = 1.0
    assert not pack(small_codes, FRAGMENTS)[0].folds_to_fp8


@pytest.mark.parametrize("drop", [15, 16])
def test_mxfp8_groups_of_zeros_stay_zero_if_they_fold(drop, monkeypatch):
    stack = mxfp8_with_every_code(drop)
    stack.codes[..., 32:] = 0.0
    spec, packed = pack(stack, FRAGMENTS)
    is_exact = torch.equal(lanes.decoded(spec, packed, "a8", monkeypatch), oracle.matrix(stack, 0))
    assert is_exact or not spec.folds_to_fp8
    assert spec.folds_to_fp8 == (drop == 15)


def test_every_finite_nvfp4_scale_is_exact(monkeypatch):
    stack = random_stack("nvfp4", 1, 32, 128)
    scales = stack.scale.view(torch.uint8)
    scales[:] = torch.arange(256).view(1, 32, 8)
    scales[scales & 0x7F == 0x7F] = 0
    assert torch.equal(lanes.decoded(*pack(stack, FRAGMENTS), "a16", monkeypatch), oracle.matrix(stack, 0))


@pytest.mark.parametrize("group", [32, 64, 256])
@pytest.mark.parametrize("format", ["int4_group", "int8_group"])
def test_zero_points_of_other_groups(format, group, monkeypatch):
    options = dict(format=format, group=group, scale_dtype=torch.bfloat16, zero_points=True)
    monkeypatch.setitem(STORAGES, "zeros", options)
    stack = random_stack("zeros", 1, 64, 512, gated=True)
    spec, packed = pack(stack, FRAGMENTS)
    got = lanes.decoded(spec, packed, "a16", monkeypatch)
    torch.testing.assert_close(got, oracle.matrix(stack, 0), rtol=2.0**-8, atol=0)
    assert torch.equal(unpack(spec, packed).zero_point, stack.zero_point)
