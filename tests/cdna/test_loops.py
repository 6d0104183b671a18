"""The main loops of the rules' first choice for real layers. With -s, it prints their counts."""

from dataclasses import replace

import pytest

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


def launches(preset, tokens, target=TARGET):
    shape = replace(PRESETS[preset][-1], precision="a8")
    layer, call = problem(shape, tokens, target)
    return LayerCall(shape, call, candidates(layer, call, target)[0], target).launches()


def gemms(launches):
    return [launch for launch in launches if launch.variant.name.endswith("_gemm")]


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


@each_layer
def test_decode(preset):
    for launch in gemms(launches(preset, 32)):
        _, counts = counted(launch)
        assert counts.valu <= 8 * counts.mfma
        assert counts.barriers == counts.lds_fills == counts.full_waits == 0


@each_layer
def test_prefill(preset):
    for launch in gemms(launches(preset, 8192)):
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
