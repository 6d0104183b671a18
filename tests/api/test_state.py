"""`Experts` as a module: saving, loading, copying and moving."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

from briskmoe import Activation, Experts, LinearWeight
from briskmoe.calls import dispatch
from briskmoe.kernels import packing
from briskmoe.kernels.layouts.fragments import NAME as FRAGMENTS
from briskmoe.specs import ARCHITECTURES
from support.layers import STORAGES, random_inputs, random_model
from support.public import arguments_of, assert_same_bits, experts_of, run


def full_model(storage, seed=0):
    """A model that uses every option which its format allows."""
    options = dict(activation=Activation("swiglu", 3, 1.1), weight_on_input=True)
    if "fp8" in storage:
        options.update(input_scale=torch.tensor([0.1 + seed]), intermediate_scale=torch.tensor([0.2 + seed]))
    return random_model(storage, 3, 128, 128, biases=True, seed=seed, **options)


def assert_same_state(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_same_bits(got[name], want[name])


def assert_same_layer(got, want, model):
    assert_same_state(got.state_dict(), want.state_dict())
    inputs = random_inputs(model, 4, 2)
    assert_same_bits(run(got, inputs, path="grouped"), run(want, inputs, path="grouped"))


def addresses(module):
    return [tensor.data_ptr() for tensor in module._operands if tensor is not None]


@pytest.mark.parametrize("storage", STORAGES)
def test_state_is_the_plain_tensors_that_were_given(storage):
    model = full_model(storage)
    given = {name: value for name, value in arguments_of(model).items() if torch.is_tensor(value)}
    assert_same_state(safetensors.torch.load(safetensors.torch.save(experts_of(model).state_dict())), given)


@pytest.mark.parametrize("storage", STORAGES)
def test_loading_replaces_the_values_and_keeps_the_addresses(storage):
    model = full_model(storage, seed=5)
    with torch.inference_mode():
        parent = torch.nn.Sequential(experts_of(full_model(storage)))
    before = addresses(parent[0])
    parent.load_state_dict(torch.nn.Sequential(experts_of(model)).state_dict())
    assert addresses(parent[0]) == before
    assert_same_layer(parent[0], experts_of(model), model)


def test_a_saved_state_survives_a_load():
    model = full_model("fp8_channel")
    experts = experts_of(model)
    saved = experts.state_dict()
    experts.load_state_dict(experts_of(full_model("fp8_channel", seed=5)).state_dict())
    experts.load_state_dict(saved)
    assert_same_layer(experts, experts_of(model), model)


@pytest.mark.parametrize("captured_at", [None, "a16", "a8"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scales_that_need_other_kernels_load_unless_a_graph_holds_the_old(device, captured_at, monkeypatch):
    if device == "cpu":  # Hopper's plans, which launch nothing
        monkeypatch.setattr(packing, "layout_for", lambda stack, arch: FRAGMENTS)
        monkeypatch.setattr(dispatch, "target_for", lambda device: ARCHITECTURES["sm_90"])
        monkeypatch.setattr(dispatch, "launcher_of", lambda *problem: lambda layer, batch: None)
        monkeypatch.setattr(dispatch, "capturing", lambda tensor: True)
    elif torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("only Hopper's layout depends on the range of the scales")
    model = full_model("mxfp4")
    experts, wide = experts_of(model, device=device), experts_of(full_model("mxfp4_span40"))
    # So small a layer gets an FP8 GEMM only in a long batch.
    inputs, before = random_inputs(model, 8192, 2).to(device), addresses(experts)
    if captured_at:
        run(experts, inputs, precision=captured_at)
        if device == "cuda":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                run(experts, inputs, precision=captured_at)
    if captured_at == "a8":
        with pytest.raises(RuntimeError, match="captured CUDA graph"):
            experts.load_state_dict(wide.state_dict())
        assert_same_state(experts.state_dict(), experts_of(model).state_dict())
        experts.load_state_dict(experts_of(full_model("mxfp4", seed=5)).state_dict())
    else:
        experts.load_state_dict(wide.state_dict())
        assert not experts._layer.spec.up.folds_to_fp8
        assert_same_state(experts.state_dict(), wide.state_dict())
    assert addresses(experts) == before


def test_loading_takes_the_forms_that_from_quantized_takes():
    model = full_model("fp8_tensor")
    experts, scale = experts_of(model), torch.tensor([1, 2, 3], dtype=torch.bfloat16)
    result = experts.load_state_dict({"w1_scale": scale, "w3": scale}, strict=False)
    assert result.unexpected_keys == ["w3"] and "w2" in result.missing_keys
    assert_same_layer(experts, experts_of(model, w1_scale=scale), model)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("w2", lambda tensor: tensor[:2], r"0\.w2: got shape \[2, 128, 64\]"),
        ("w2", lambda tensor: tensor.float(), r"0\.w2: got dtype torch\.float32"),
        ("w2", lambda tensor: tensor.to("meta"), r"0\.w2: got a tensor on meta"),
        ("w2_scale", lambda tensor: tensor.float() * 1.001, r"0\.w2_scale: got dtype"),
        ("w2_scale", lambda tensor: tensor / 0, r"0\.w2_scale: got NaN or infinity"),
        ("w2_bias", lambda tensor: None, r"0\.w2_bias: got NoneType"),
    ],
)
def test_a_refused_load_changes_nothing(name, damage, message):
    parent = torch.nn.Sequential(experts_of(full_model("int4_group")))
    before, state = parent.state_dict(), experts_of(full_model("int4_group", seed=5)).state_dict(prefix="0.")
    state[f"0.{name}"] = damage(state[f"0.{name}"])
    with pytest.raises(RuntimeError, match=message):
        parent.load_state_dict(state)
    assert_same_state(parent.state_dict(), before)


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), through_torch_save]
)
@pytest.mark.parametrize(
    "storage", ["fp16", "fp8_block32_e8m0", "fp8_channel_fnuz", "nvfp4", "int4_group128_zeros"]
)
def test_copies_are_equal_and_independent(storage, duplicate):
    model = full_model(storage)
    experts = experts_of(model, precision="a4").eval()
    experts.note = ["layer 3"]
    twin = duplicate(experts)
    assert twin.note == experts.note
    assert (twin.precision, twin.activation, twin.training) == ("a4", model.activation, False)
    assert twin._layer.spec == experts._layer.spec
    assert not set(addresses(twin)) & set(addresses(experts))
    assert_same_layer(twin, experts, model)


def test_a_linear_weight_can_be_pickled():
    weight = LinearWeight.from_float(torch.eye(96), "fp8_block", block_size=64, bias=torch.ones(96))
    assert_same_state(pickle.loads(pickle.dumps(weight)).state_dict(), weight.state_dict())


@pytest.mark.parametrize("storage", ["bf16", "fp8_channel", "nvfp4"])
def test_casts_of_a_parent_leave_the_weights_alone(storage):
    parent = torch.nn.Sequential(experts_of(full_model(storage)))
    before, places = parent.state_dict(), addresses(parent[0])
    parent.half().double().to("cpu", torch.bfloat16).type(torch.float16)
    assert_same_state(parent.state_dict(), before)
    assert addresses(parent[0]) == places


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("storage", ["fp8_tensor", "mxfp4", "nvfp4", "int4_group128_zeros"])
def test_a_layer_on_meta_can_be_filled_later(storage, assign):
    model = full_model(storage)
    real, shell = experts_of(model), experts_of(model).to("meta")
    assert shell.device.type == "meta" and shell.nbytes == real.nbytes
    (shell if assign else shell.to_empty(device="cpu")).load_state_dict(real.state_dict(), assign=assign)
    assert_same_layer(shell, real, model)


def test_a_real_size_on_meta_takes_no_memory():
    w1, w2 = torch.empty(128, 5760, 2880, device="meta"), torch.empty(128, 2880, 2880, device="meta")
    values = w1.numel() + w2.numel()
    assert values * 17 / 32 <= Experts.from_float(w1, w2, "mxfp4").nbytes <= 1.05 * values * 17 / 32


@pytest.mark.gpu
@pytest.mark.parametrize("storage", STORAGES)
def test_moving_to_a_gpu_and_back_changes_no_value(storage):
    model = full_model(storage)
    experts = experts_of(model)
    before = experts.state_dict()
    assert torch.nn.Sequential(experts).cuda()[0].device.type == "cuda"
    assert experts._layer.spec == experts_of(model, device="cuda")._layer.spec
    assert_same_state(copy.deepcopy(experts).state_dict(), before)
    assert_same_layer(experts.cpu(), experts_of(model), model)
