"""The public calls, and AITER's, from their arguments down to the CDNA kernels."""

import pytest
import torch

import briskmoe
from briskmoe.calls import dispatch
from briskmoe.compat import aiter
from briskmoe.kernels import packing
from briskmoe.kernels.cdna import dense
from briskmoe.kernels.runtime import replay
from briskmoe.kernels.runtime.launch import recording
from support.layers import random_inputs, random_model
from support.oracles import oracle
from support.oracles.aiter_calls import gemm_operands, moe_call
from support.rig import MAIN, same_bits
from support.tuning_helpers import layouts_of

ARCH = MAIN.target.arch
GOLDEN = {"gfx942": ("q2_fnuz", "streamed_gemm"), "gfx950": ("q7_swiglu_bias_interleave", "tiled_gemm")}


@pytest.fixture(autouse=True)
def card(monkeypatch):
    replay_of = replay.replay_of

    def recorded_only(*arguments):  # a replay passes bare addresses, which the simulator cannot bound
        assert replay_of(*arguments) is not None

    monkeypatch.setattr(packing, "layout_for", layouts_of(ARCH))
    monkeypatch.setattr(dispatch, "target_for", lambda device: MAIN.target)
    monkeypatch.setattr(replay, "replay_of", recorded_only)


def test_the_drop_in_on_aiters_own_vectors(test_data, monkeypatch):
    name, kernel = GOLDEN[ARCH]
    monkeypatch.setenv("AITER_BF16_FP8_MOE_BOUND", "0")
    monkeypatch.setenv("AITER_MOE_SMALL_BATCH", str(int(kernel == "streamed_gemm")))
    call, tensors = moe_call(test_data, name)
    with recording() as launches:
        aiter.fused_moe(**call)
    assert [launch.variant.name for launch in launches].count(kernel) == 2
    assert oracle.relative_error(aiter.fused_moe(**call), tensors["out"]) < oracle.WHOLE_ERROR["a8"]


@pytest.mark.parametrize(
    ("blocks", "tokens", "dtype"), [(False, 3, torch.float16), (True, 70, torch.bfloat16)]
)
def test_the_dense_gemms(blocks, tokens, dtype, monkeypatch):
    monkeypatch.setattr(dense, "_MOST_ITEMS", 66 * 640)
    x, w, x_scale, w_scale, want = gemm_operands(
        tokens, 160, 640 if blocks else 608, blocks, fp8=MAIN.target.fp8
    )
    gemm = aiter.gemm_a8w8_blockscale_bpreshuffle if blocks else aiter.gemm_a8w8_bpreshuffle
    arguments = x, aiter.shuffle_weight(w, pad_k_to=128), x_scale.T.contiguous().T, w_scale
    with recording() as launches:
        gemm(*arguments, dtype=dtype)
    assert [launch.variant.name for launch in launches] == ["dense_gemm"] * (1 + blocks)
    oracle.assert_rows_match(
        gemm(*arguments, dtype=dtype), oracle.Expected(want, torch.zeros_like(want[:, 0]))
    )


@pytest.mark.skipif(ARCH != "gfx950", reason="neither depends on the card")
def test_invariant_and_expert_major_calls():
    model = random_model("mxfp4", experts=2, hidden=128, inter=64)
    tensors = model.up.codes, model.down.codes, model.up.scale, model.down.scale
    experts = briskmoe.Experts.from_quantized(*tensors, "mxfp4", precision="a8")
    inputs = random_inputs(model, 6, top_k=1)._replace(weights=torch.ones(6, 1))
    inputs.ids[:, 0] = torch.tensor([0, 0, 0, 1, 1, 1])
    among, alone = (
        briskmoe.fused_moe(rows.x, experts, rows.weights, rows.ids, batch_invariant=True)
        for rows in (inputs, inputs.rows(slice(1)))
    )
    assert same_bits(alone, among[:1])
    counts = torch.tensor([3, 2], dtype=torch.int32)
    by_expert = briskmoe.batched_moe(inputs.x.view(2, 3, -1), experts, counts).flatten(0, 1)
    for got in (among, by_expert):
        assert oracle.relative_error(got[:5], oracle.moe(model, inputs).values[:5]) < oracle.WHOLE_ERROR["a8"]
