"""The packed copy: made once, never stale, and gone with the caller's tensors."""

import gc
import weakref

import pytest
import torch

import briskmoe
from briskmoe.compat import aiter
from briskmoe.compat.aiter import _cache
from briskmoe.kernels import packing
from support.oracles.aiter_calls import DEVICES, model_arguments, moe_call, same_bytes

WEIGHTS = "w1", "w2", "w1_scale", "w2_scale"


@pytest.fixture
def packed(monkeypatch):
    """Weak references to the codes of each stack that gets packed."""
    made, pack = [], packing.pack

    def recording(*arguments):
        spec, stack = pack(*arguments)
        made.append(weakref.ref(stack.codes))
        return spec, stack

    monkeypatch.setattr(packing, "pack", recording)
    return made


@pytest.fixture
def counters_only(monkeypatch):
    """Treats CPU tensors as GPU tensors are treated."""
    monkeypatch.setattr(_cache, "_needs_checksum", torch.Tensor.is_inference)


def layer(test_data, device="cpu"):
    return moe_call(test_data, "q2_fp8_token", device)[0]


def uncached(call):
    return aiter.fused_moe(**call | {key: call[key].clone() for key in WEIGHTS})


def swap_experts(tensor):
    data = tensor.view(torch.uint8)
    data.copy_(data.flip(0))


@pytest.mark.parametrize("device", DEVICES)
def test_views_and_wrappers_share_one_copy(test_data, packed, device):
    call = layer(test_data, device)
    want = aiter.fused_moe(**call)
    for wrap in torch.Tensor.detach, lambda t: t.data, lambda t: t[:], lambda t: torch.nn.Parameter(t, False):
        assert same_bytes(aiter.fused_moe(**call | {key: wrap(call[key]) for key in WEIGHTS}), want)
    assert len(packed) == 2


def test_options_and_biases_share_one_copy(test_data, packed):
    call, _ = moe_call(test_data, "q7_a8w4")
    changes = [{}, {"activation": aiter.ActivationType.Gelu}, {"doweight_stage1": True}, {"bias1": None}]
    results = [aiter.fused_moe(**call | change) for change in changes]
    call["bias2"].data.add_(1)
    results.append(aiter.fused_moe(**call))
    assert len({float(result.float().sum()) for result in results}) == len(results)
    assert len(packed) == 2


def test_slices_of_one_buffer_are_told_apart(test_data):
    call = layer(test_data)
    for experts in slice(0, 2), slice(2, 4), slice(0, 4, 2):
        part = call | {key: call[key][experts] for key in WEIGHTS}
        assert same_bytes(aiter.fused_moe(**part), uncached(part))


def test_a_change_of_layout_is_followed(test_data):
    call, _ = moe_call(test_data, "q4_mxfp4")
    first = aiter.fused_moe(**call)
    assert not same_bytes(aiter.fused_moe(**call | {"gate_mode": "interleave"}), first)
    call["w1"].is_shuffled = call["w2"].is_shuffled = False
    assert not same_bytes(aiter.fused_moe(**call), first)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("key", WEIGHTS)
def test_the_copy_is_freed_with_any_of_its_sources(test_data, packed, key, device):
    call = layer(test_data, device)
    aiter.fused_moe(**call)
    storage = weakref.ref(call[key].untyped_storage())
    assert all(codes() is not None for codes in packed)
    gc.disable()
    try:
        del call[key]
        assert storage() is None
        assert all(codes() is None for codes in packed)
    finally:
        gc.enable()


@pytest.mark.usefixtures("counters_only")
def test_a_new_tensor_at_an_old_address_is_repacked(test_data):
    call = layer(test_data)
    first, memory = aiter.fused_moe(**call), call.pop("w2_scale").numpy()
    for factor in 1, 2, 4:
        assert same_bytes(aiter.fused_moe(**call, w2_scale=torch.from_numpy(memory)), first * factor)
        memory *= 2


@pytest.mark.usefixtures("counters_only")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("key", WEIGHTS)
def test_an_update_in_place_is_served(test_data, packed, key, inference, device):
    with torch.inference_mode(inference):
        call = layer(test_data, device)
        before = aiter.fused_moe(**call)
        swap_experts(call[key])
        after = aiter.fused_moe(**call)
        assert same_bytes(aiter.fused_moe(**call), after)
        assert [codes() is not None for codes in packed] == [True, True, False, False], (
            "the first copy is kept"
        )
        assert same_bytes(after, uncached(call))
        assert not same_bytes(after, before)


@pytest.mark.parametrize(
    "name", ["q0_bf16", "q1_fp8_tensor", "q3_fp8_int4", "q5_fp8_block", "q7_a8w4", "q8_a16wi4"]
)
def test_on_a_cpu_an_uncounted_write_is_served(test_data, name):
    call, _ = moe_call(test_data, name)
    before = aiter.fused_moe(**call)
    swap_experts(call["w1"].data)
    after = aiter.fused_moe(**call)
    fresh, _ = moe_call(test_data, name)
    swap_experts(fresh["w1"])
    assert same_bytes(after, aiter.fused_moe(**fresh))
    assert not same_bytes(after, before)


@pytest.mark.usefixtures("counters_only")
@pytest.mark.parametrize("device", DEVICES)
def test_invalidating_serves_an_uncounted_write(test_data, device):
    call = layer(test_data, device)
    before = aiter.fused_moe(**call)
    call["w2_scale"].data.mul_(2)
    aiter.invalidate_cache()
    assert same_bytes(aiter.fused_moe(**call), before * 2)


def test_a_refused_update_is_not_hidden_by_the_old_copy(test_data):
    call = layer(test_data)
    before, good = aiter.fused_moe(**call), call["w1_scale"].clone()
    call["w1_scale"][0] = torch.nan
    for _ in range(2):
        with pytest.raises(ValueError, match="w1_scale"):
            aiter.fused_moe(**call)
    call["w1_scale"].copy_(good)
    assert same_bytes(aiter.fused_moe(**call), before)


def test_shuffled_weights_have_a_version_counter_even_from_inference_mode():
    with torch.inference_mode():
        values = torch.zeros(2, 32, 64, dtype=torch.int8)
        results = [
            aiter.shuffle_weight(values),
            aiter.pack_int8_to_packed_int4(values),
            aiter.rearrange_4bit_elements(aiter.convert_int8_to_uint32_int4(values)),
            aiter.e8m0_shuffle(values[0].view(torch.uint8)),
            aiter.shuffle_scale_for_int4(values.bfloat16()),
        ]
    assert not any(result.is_inference() for result in results)


@pytest.mark.parametrize("name", ["q2_doweight_stage1", "q4_unshuffled", "q7_swiglu_bias_interleave"])
def test_to_experts_keeps_nothing_of_the_caller(test_data, packed, name):
    call = moe_call(test_data, name)[0]
    x, weights, ids = (call[key] for key in ("hidden_states", "topk_weight", "topk_ids"))
    experts, want = aiter.to_experts(**model_arguments(call)), aiter.fused_moe(**call)
    storages = [weakref.ref(call[key].untyped_storage()) for key in WEIGHTS]
    del call
    assert all(storage() is None for storage in storages)
    assert same_bytes(briskmoe.fused_moe(x, experts, weights, ids), want)


@pytest.mark.gpu
def test_a_captured_graph_follows_an_update_after_one_eager_call(test_data):
    call = layer(test_data, "cuda")
    before, graph = aiter.fused_moe(**call), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = aiter.fused_moe(**call)
    graph.replay()
    assert same_bytes(out, before)
    call["w2_scale"].mul_(2)
    aiter.fused_moe(**call)
    graph.replay()
    assert same_bytes(out, before * 2)


@pytest.mark.gpu
def test_slow_checksums_are_announced(test_data, monkeypatch):
    monkeypatch.setattr(_cache, "_SLOW_CHECKSUM_BYTES", 1)
    with torch.inference_mode(), pytest.warns(UserWarning, match="inference tensors"):
        aiter.fused_moe(**layer(test_data, "cuda"))


def test_packing_during_a_capture_is_refused(test_data, monkeypatch):
    known, unknown = layer(test_data), layer(test_data)
    want = aiter.fused_moe(**known)
    monkeypatch.setattr(_cache, "capturing", lambda tensor: True)
    assert same_bytes(aiter.fused_moe(**known), want)
    known["w1_scale"].mul_(2)
    for call in known, unknown:
        with pytest.raises(RuntimeError, match="before the capture"):
            aiter.fused_moe(**call)
