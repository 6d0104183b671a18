"""AMD's kernels in the simulator, and what plans do differently for 64-lane waves and for chiplets."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.ops.slots import tile_of_turn
from briskmoe.plans.candidates import candidates
from briskmoe.plans.shape import Shape
from briskmoe.specs import ARCHITECTURES, BUCKETS
from support.tuning_helpers import problem


@triton.jit
def list_tiles(out, tiles, CHIPLETS: tl.constexpr):
    tl.store(out + tl.program_id(0), tile_of_turn(tl.program_id(0), tiles, CHIPLETS))


@pytest.mark.parametrize("tiles", [1, 5, 8, 29])
def test_each_chiplet_gets_a_run_of_tiles_and_each_tile_one_turn(tiles):
    order = torch.empty(tiles, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    list_tiles[(tiles,)](order, tiles, 8)
    assert torch.cat([order[chiplet::8] for chiplet in range(8)]).tolist() == list(range(tiles))


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_every_wave_has_work_of_its_own(arch):
    target = ARCHITECTURES[arch]
    for format, bucket in itertools.product(FORMATS, BUCKETS):
        plans = candidates(*problem(Shape(format, 6144, 512, 257, 9, "a8"), bucket, target), target)
        assert plans
        for schedule, tile in {(plan.schedule, stage.tile) for plan in plans for stage in plan.stages}:
            parts = (
                tile.split_k if schedule.startswith("cdna.") else 1
            )  # the portable kernels split among programs
            assert parts * tile.block_n * tile.block_m >= 16 * 16 * tile.warps


# All of tests/cdna, one of the hazards, and static scales. docs/amd.md has the command that runs every one.
_OF_EACH_KERNEL = "test_plan or test_decode or test_prefill"
SAMPLES = {
    "each_kernel": _OF_EACH_KERNEL,
    "others": f"not ({_OF_EACH_KERNEL} or test_hazards.py or int4) or (name_no_expert and not direct)",
}


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.slow
def test_in_the_simulator(arch, sample, child_env):
    tests = Path(__file__).parent.parent
    files = tests / "cdna", tests / "kernels/test_hazards.py", tests / "kernels/test_static_scales.py"
    env = {name: value for name, value in child_env.items() if not name.startswith("PYTEST_")}
    env |= dict(BRISKMOE_SIMULATE=arch, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", SAMPLES[sample]]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
