"""Hopper's decoding of each format, weight by weight. It needs no GPU."""

import pytest
import torch

from briskmoe.kernels.packing import layout_for, pack
from briskmoe.kernels.specs import FRAGMENTS
from support import lanes, oracle
from support.layers import STORAGES, random_stack


def stack_of(storage):
    return random_stack(storage, 1, 256, 384, gated=True)


HELD = [storage for storage in STORAGES if layout_for(stack_of(storage), "sm_90") == FRAGMENTS]
FOLDED = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp4", "int4_channel"]
ROUNDED_TO_BF16 = {"fp16": 2.0**-8, "int4_group": 2.0**-8, "fp8_block": 2.0**-7}  # a block's scale is too


@pytest.mark.parametrize("storage", HELD)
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
