"""A call reads the caller's weights as they are now, and keeps nothing of them."""

import weakref

import pytest
import torch

import briskmoe
from briskmoe.calls import dispatch
from briskmoe.compat import aiter
from support.oracles.aiter_calls import DEVICES, model_arguments, moe_call, same_bytes

WEIGHTS = "w1", "w2", "w1_scale", "w2_scale"


def layer(test_data, device="cpu"):
    return moe_call(test_data, "q2_fp8_token", device)[0]


@pytest.mark.parametrize(
    "name",
    ["q0_bf16", "q1_fp8_tensor", "q3_fp8_int4", "q4_unshuffled", "q5_fp8_block", "q7_a8w4", "q8_a16wi4"],
)
def test_kernels_get_the_callers_own_memory(test_data, name, monkeypatch):
    call, layers, run = moe_call(test_data, name)[0], [], dispatch.moe
    monkeypatch.setattr(dispatch, "moe", lambda *each: layers.append(each[0]) or run(*each))
    aiter.fused_moe(**call)
    given = {each.data_ptr() for each in call.values() if torch.is_tensor(each)}
    assert {each.data_ptr() for each in layers[0].tensors() if each is not None} <= given


def test_slices_of_one_buffer(test_data):
    call = layer(test_data)
    for experts in slice(0, 2), slice(2, 4), slice(0, 4, 2):
        part = {key: call[key][experts] for key in WEIGHTS}
        copies = {key: each.clone() for key, each in part.items()}
        assert same_bytes(aiter.fused_moe(**call | part), aiter.fused_moe(**call | copies))


def test_a_change_of_layout_is_followed(test_data):
    call, _ = moe_call(test_data, "q4_mxfp4")
    first = aiter.fused_moe(**call)
    assert not same_bytes(aiter.fused_moe(**call | {"gate_mode": "interleave"}), first)
    call["w1"].is_shuffled = call["w2"].is_shuffled = False
    assert not same_bytes(aiter.fused_moe(**call), first)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inference", [False, True])
def test_writes_through_data_are_served_and_nothing_is_kept(test_data, inference, device):
    with torch.inference_mode(inference):
        call = layer(test_data, device)
        before = aiter.fused_moe(**call)
        call["w2"].data.view(torch.uint8).bitwise_xor_(0x80)
        call["w2_scale"].data.mul_(2)
        assert torch.equal(aiter.fused_moe(**call), before * -2)
    storages = [weakref.ref(call.pop(key).untyped_storage()) for key in WEIGHTS]
    assert all(storage() is None for storage in storages)


@pytest.mark.parametrize("name", ["q2_doweight_stage1", "q4_unshuffled", "q7_swiglu_bias_interleave"])
def test_to_experts_keeps_nothing_of_the_caller(test_data, name):
    call = moe_call(test_data, name)[0]
    x, weights, ids = (call[key] for key in ("hidden_states", "topk_weight", "topk_ids"))
    experts, want = aiter.to_experts(**model_arguments(call)), aiter.fused_moe(**call)
    storages = [weakref.ref(call[key].untyped_storage()) for key in WEIGHTS]
    del call
    assert all(storage() is None for storage in storages)
    assert same_bytes(briskmoe.fused_moe(x, experts, weights, ids), want)


@pytest.mark.gpu
def test_a_captured_graph_follows_an_update(test_data):
    call = layer(test_data, "cuda")
    before, graph = aiter.fused_moe(**call), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = aiter.fused_moe(**call)
    graph.replay()
    assert same_bytes(out, before)
    call["w2_scale"].data.mul_(2)
    graph.replay()
    assert same_bytes(out, before * 2)
