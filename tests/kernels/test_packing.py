"""Packing changes no value and adds few bytes. The layouts are plain PyTorch, so any machine tests all."""

import dataclasses

import pytest
import torch

from briskmoe.kernels.layouts.fragments import NAME as FRAGMENTS
from briskmoe.kernels.layouts.mfma import NAME as MFMA
from briskmoe.kernels.layouts.row_major import NAME as ROWS
from briskmoe.kernels.packing import layout_for, pack, unpack
from support.layers import FN, FNUZ, STORAGES, legal_size, map_tensors, random_stack
from support.oracles import oracle

each_storage = pytest.mark.parametrize("storage", STORAGES)


def layouts(stack):
    return {ROWS, *(layout_for([stack], arch) for arch in ("sm_90", "gfx942", "gfx950"))}


def tensors(stack):
    return [value for value in vars(stack).values() if torch.is_tensor(value)]


def assert_same_values(got, want, layout):
    assert (got.format, got.gated, got.block) == (want.format, want.gated, want.block)
    assert got.codes.dtype == want.codes.dtype
    codes = want.codes.view(torch.uint8)
    if layout == MFMA and want.codes.dtype == FN:
        codes = codes * (codes != 0x80)  # zero loses its sign
    assert torch.equal(got.codes.view(torch.uint8), codes)
    for expert in range(len(want.codes)):
        assert torch.equal(oracle.matrix(got, expert), oracle.matrix(want, expert))


@each_storage
@pytest.mark.parametrize(
    ("rows", "columns", "gated"),
    [(32, 32, False), (64, 32, True), (320, 288, True), (288, 160, False), (256, 512, True)],
)
def test_round_trip(storage, rows, columns, gated):
    stack = random_stack(storage, 3, rows, legal_size(storage, columns), gated=gated)
    for layout in layouts(stack):
        spec, packed = pack(stack, layout)
        assert (spec.layout, spec.experts, spec.rows, spec.gated) == (layout, 3, rows, gated)
        assert_same_values(unpack(spec, packed), stack, layout)
        assert_same_values(
            unpack(spec, packed, slice(1, 3)), map_tensors(stack, lambda tensor: tensor[1:]), layout
        )


@each_storage
def test_packing_copies_and_stays_small(storage):
    stack = random_stack(storage, 2, 512, 2048, gated=True)
    original = map_tensors(stack, torch.clone)
    packs = [pack(stack, layout) for layout in layouts(stack)]
    for tensor in tensors(stack):
        tensor.view(torch.uint8).zero_()
    for spec, packed in packs:
        assert_same_values(unpack(spec, packed), original, spec.layout)
        assert sum(t.nbytes for t in packed if t is not None) <= 1.05 * sum(t.nbytes for t in tensors(stack))


@each_storage
def test_meta_tensors_pack_to_the_same_shapes(storage):
    stack = random_stack(storage, 2, 320, legal_size(storage, 288), gated=True)
    for layout in layouts(stack):
        real, meta = (pack(s, layout)[1] for s in (stack, map_tensors(stack, lambda t: t.to("meta"))))
        assert [t is None or (t.shape, t.dtype) for t in meta] == [
            t is None or (t.shape, t.dtype) for t in real
        ]


@pytest.mark.parametrize(
    ("storage", "dtype"), [("fp8_channel", FN), ("fp8_channel_fnuz", FNUZ), ("mxfp8", FN)]
)
def test_every_finite_fp8_code_survives(storage, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(1, 32, 1)
    codes[~codes.view(dtype).float().isfinite()] = 0
    stack = dataclasses.replace(random_stack(storage, 1, 32, 256), codes=codes.view(dtype))
    for layout in layouts(stack):
        assert_same_values(unpack(*pack(stack, layout)), stack, layout)


@pytest.mark.parametrize("storage", ["mxfp4", "mxfp8"])
def test_every_mx_exponent_survives(storage):
    stack = random_stack(storage, 1, 32, 256)
    stack.scale[:] = torch.arange(256).clamp(max=254).view(1, 32, 8)
    stack.scale[0, 5, :2] = torch.tensor([0, 254])
    for layout in layouts(stack):
        assert_same_values(unpack(*pack(stack, layout)), stack, layout)


def test_which_cards_have_a_layout_of_their_own():
    stack = random_stack("mxfp4", 1, 256, 256)
    assert {layout_for([stack], arch) for arch in ("sm_80", "sm_90", "sm_121", "sm_130")} == {FRAGMENTS}
    assert [layout_for([stack], arch) for arch in ("gfx950", "gfx942", None)] == [MFMA, ROWS, ROWS]


@pytest.mark.parametrize(
    ("arch", "others"),
    [("gfx942", {"fp8_channel_fnuz"}), ("gfx950", {"mxfp8", "mxfp8_span40", "mxfp4", "mxfp4_span40"})],
)
def test_the_formats_that_are_packed_in_mfma_order(arch, others):
    stacks = {storage: random_stack(storage, 1, 32, 128) for storage in STORAGES}
    packed = {storage for storage, stack in stacks.items() if layout_for([stack], arch) == MFMA}
    assert packed == {"fp8_tensor", "fp8_channel", "fp8_block", *others}
