"""Under an expert map, the streamed GEMMs start programs only for a rank's usual share of the slots."""

from dataclasses import replace

import pytest
import torch

from briskmoe.kernels.runtime.launch import recording
from briskmoe.plans.candidates import candidates
from briskmoe.specs import CallSpec, bucket_of
from support.layers import random_inputs, random_model, seeded
from support.rig import DEVICE, MAIN, NEEDS_MMA, Rig, first_of_each

pytestmark = [pytest.mark.gpu, NEEDS_MMA]

STREAMED = [f"mma.{name}" for name in ("direct", "small_batch_summed", "small_batch", "streamed")]
EXPERTS, RANKS, TOKENS, TOP_K = 6, 64, 27, 3


@pytest.mark.parametrize("storage", [pytest.param("fp8_block", marks=pytest.mark.sanitizer), "mxfp4"])
@pytest.mark.parametrize("schedule", STREAMED)
def test_a_rank_may_get_any_share_of_the_slots(storage, schedule):
    model = random_model(storage, experts=EXPERTS, hidden=1056, inter=1056)
    rig = Rig(replace(MAIN, target=replace(MAIN.target, sm_count=1)), model)
    every = torch.arange(EXPERTS * RANKS)
    inputs = random_inputs(model, TOKENS, TOP_K)
    inputs = inputs._replace(expert_map=every.masked_fill(every >= EXPERTS, -1))
    call = CallSpec(bucket_of(TOKENS), TOP_K, map_dtype=every.dtype, global_experts=len(every))
    plans = [plan for plan in candidates(rig.spec, call, MAIN.target) if plan.schedule == schedule]
    assert plans
    for plan in first_of_each(plans, lambda plan: plan.up.tile.block_m):
        with recording() as launches:
            rig.launch(inputs.to(DEVICE), inputs.x.to(DEVICE), plan)
        heights = [launch.grid[1] for launch in launches if launch.variant.name == "_decode"]
        assert max(heights) < TOKENS * TOP_K / 8, "fewer than there are tiles, so that programs go on"

        for share in (1, 0.5, 0.05, 0):
            is_remote = torch.rand(TOKENS, TOP_K, **seeded(1)) >= share
            rig.check(inputs._replace(ids=inputs.ids + EXPERTS * is_remote.int()), plan)
