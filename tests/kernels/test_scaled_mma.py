"""The emulation of block-scaled MMAs is right for code that Triton wrote, whose result is known."""

import pytest
import torch
import triton
import triton.language as tl

from briskmoe.kernels.runtime.launch import Kernel, Launch
from briskmoe.specs import ARCHITECTURES
from support.layers import random_stack
from support.oracles import oracle
from support.rig import NEEDS_HOPPER
from support.stand_ins import other_cards

pytestmark = [pytest.mark.gpu, NEEDS_HOPPER]
ROWS, COLUMNS = tl.constexpr(128), tl.constexpr(128)


@triton.jit
def _load(pointer, WIDTH: tl.constexpr):
    return tl.load(pointer + tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def product(a, a_scale, b, b_scale, out, S: tl.constexpr):
    WIDTH: tl.constexpr = COLUMNS * S.bits // 8
    ELEMENT: tl.constexpr = "e4m3" if S.bits == 8 else "e2m1"
    left, right = _load(a_scale, COLUMNS // S.group), _load(b_scale, COLUMNS // S.group)
    result = tl.dot_scaled(_load(a, WIDTH), left, ELEMENT, _load(b, WIDTH).T, right, ELEMENT)
    tl.store(out + tl.arange(0, ROWS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :], result)


@pytest.mark.parametrize(("storage", "scales"), [("mxfp8", "1X"), ("mxfp4", "2X"), ("nvfp4", "4X")])
def test_dot_scaled(storage, scales, monkeypatch):
    a, b = (random_stack(storage, 1, ROWS.value, COLUMNS.value, seed=seed, device="cuda") for seed in (1, 2))
    arguments = a.codes, a.scale, b.codes, b.scale, torch.zeros(ROWS.value, ROWS.value, device="cuda")
    monkeypatch.setattr("pkgutil.resolve_name", lambda name: product)  # this module has no importable name
    compiled = Launch(Kernel(product, a.format, ARCHITECTURES["sm_120"]), (1, 1), arguments).variant.compile()
    assert f"block_scale.scale_vec::{scales}" in compiled.asm["ptx"]
    other_cards.bind(compiled, a.format)((1, 1), torch.cuda.current_stream().cuda_stream, arguments)
    whole_scale = 1 if a.global_scale is None else a.global_scale.item() * b.global_scale.item()
    assert (
        oracle.relative_error(arguments[-1] * whole_scale, oracle.matrix(a, 0) @ oracle.matrix(b, 0).T) < 1e-4
    )
