"""The main loops of the rules' first choice for real layers. With -s, it prints their counts."""

from dataclasses import replace

import pytest
import torch

from briskmoe.calls.dispatch import launches_of
from briskmoe.compat.aiter._weights import Layout, Weights, borrow
from briskmoe.kernels.operands import Layer
from briskmoe.plans.candidates import candidates
from briskmoe.specs import ARCHITECTURES, BUCKETS
from briskmoe.tools.calls import LayerCall
from briskmoe.tools.tuning.presets import PRESETS
from simulator import loops
from support.stand_ins.simulated import ARCH
from support.tuning_helpers import problem

TARGET = ARCHITECTURES[ARCH]
LAYERS = {"gfx942": ["qwen3.5-fp8"], "gfx950": ["glm5-mxfp8", "glm5-mxfp4", "gptoss-120b"]}[ARCH]
each_layer = pytest.mark.parametrize("preset", LAYERS)
each_order = pytest.mark.parametrize(
    ("preset", "order"), [*((each, "packed") for each in LAYERS), (LAYERS[-1], "shuffled")]
)


def as_aiter_has_it(layer):
    def empty(dtype, *shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    format, dtype = layer.up.format, TARGET.fp8 if layer.up.bits == 8 else torch.uint8
    codes = [empty(dtype, s.experts, s.rows, s.columns * s.bits // 8) for s in layer.stacks]
    scales = [empty(torch.float32, s.experts * s.rows, 1) for s in layer.stacks]
    if format.is_mx:
        scales = [empty(torch.uint8, s.experts * s.rows, -(-s.columns // 256) * 8) for s in layer.stacks]
    biases = [empty(torch.float32, s.experts, s.rows) if s.bias_dtype else None for s in layer.stacks]
    specs, stacks = borrow(Weights(*codes, *scales, *biases), Layout(format.name, True, format.is_mx))
    return Layer(replace(layer, stacks=specs), stacks)


def launches(preset, tokens, target=TARGET, order="packed"):
    shape = replace(PRESETS[preset][-1], precision="a8")
    layer, call = problem(shape, tokens, target)
    if order == "shuffled":
        lent = as_aiter_has_it(layer)
        return launches_of(lent, call, candidates(lent.spec, call, target)[0], target)
    return LayerCall(shape, call, candidates(layer, call, target)[0], target).launches()


def gemms(launches):
    found = [launch for launch in launches if launch.variant.name in ("streamed_gemm", "tiled_gemm")]
    assert len(found) == 2
    return found


def counted(launch):
    gemm, compiled = launch.kernel.constant, launch.variant.compile()
    counts = loops.count(compiled.asm["amdgcn"])
    print(f"\n{gemm.role} {gemm.precision}-{gemm.tile.name}: {counts}")
    assert counts.is_loop and not counts.spills
    assert compiled.metadata.shared <= gemm.lds_bytes <= TARGET.shared_bytes
    # Every 16 bytes of weights that the loop's MFMAs take are one load into registers.
    depth = {"gfx942": (16, 32), "gfx950": (32, 128)}[ARCH][gemm.precision != "a16"]
    weight_bytes = counts.mfma // (gemm.tile.block_m // 16) * 16 * depth * gemm.stack.bits // 8
    assert counts.wide_loads >= weight_bytes // (64 * 16) > 0
    return gemm, counts


@each_order
def test_decode(preset, order):
    for launch in gemms(launches(preset, 32, order=order)):
        _, counts = counted(launch)
        assert counts.valu <= 8 * counts.mfma
        assert counts.barriers == counts.lds_fills == counts.full_waits == 0


@each_order
def test_prefill(preset, order):
    for launch in gemms(launches(preset, 8192, order=order)):
        gemm, counts = counted(launch)
        assert gemm.precision == "a8"
        assert counts.valu <= 1.5 * counts.mfma
        assert counts.mfma >= 32 * counts.barriers
        assert counts.load_distance >= 16


@each_layer
def test_launches(preset):
    assert all(len(launches(preset, tokens)) == 3 for tokens in (1, 2, 4, 8, 16, 32))
    for tokens in (64, 8192):
        names = [launch.variant.name for launch in launches(preset, tokens)]
        assert names[-3:] == ["tiled_gemm", "tiled_gemm", "_combine"]


@each_layer
@pytest.mark.parametrize("compute_units", [80, 256, 304])
def test_grids_fill_the_card(preset, compute_units):
    """But for one token's up GEMM, if its experts have fewer 16-row fragments than that."""
    for tokens in BUCKETS[:14]:
        for launch in gemms(launches(preset, tokens, replace(TARGET, sm_count=compute_units))):
            gemm = launch.kernel.constant
            fragments = tokens * gemm.top_k * gemm.stack.rows // 16
            assert launch.grid[0] * launch.grid[1] >= min(compute_units, fragments)
