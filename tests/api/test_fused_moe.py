"""What `fused_moe` promises, on the CPU path."""

import subprocess
import sys

import pytest
import torch

import briskmoe
from briskmoe.calls.cpu_gemm import CpuGemm
from support.layers import STORAGES, in_fp8, random_inputs, random_model
from support.oracles import oracle
from support.public import assert_same_bits, experts_of, run

NAN = float("nan")


@pytest.fixture(scope="module")
def model():
    return random_model("fp8_channel", 6, 96, 64, biases=True)


@pytest.fixture
def inputs(model):
    return random_inputs(model, 8, 3)


def check(model, inputs, **options):
    __tracebackhide__ = True
    out = run(experts_of(model), inputs, **options)
    oracle.assert_rows_match(out, oracle.moe(model, inputs))
    return out


@pytest.mark.parametrize("storage", STORAGES)
def test_every_format_at_sizes_that_no_tile_divides(storage):
    model = random_model(storage, 5, 160, 224)
    check(model, random_inputs(model, 9, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dtypes(model, inputs, dtype):
    inputs = inputs._replace(x=inputs.x.to(dtype), weights=inputs.weights.to(dtype), ids=inputs.ids.long())
    assert check(model, inputs).dtype == dtype


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 3), (8, 0)])
def test_no_slots(model, inputs, tokens, top_k):
    inputs = inputs._replace(weights=inputs.weights[:, :top_k], ids=inputs.ids[:, :top_k]).rows(slice(tokens))
    assert_same_bits(run(experts_of(model), inputs), torch.zeros(tokens, 96, dtype=torch.bfloat16))


@pytest.mark.parametrize("invalid", [-1, -7, 6, 2**32, -(2**63)])
def test_slots_without_an_expert_contribute_nothing(model, invalid):
    inputs = random_inputs(model, 2, 2)._replace(
        ids=torch.tensor([[2, invalid], [invalid, invalid]]), weights=torch.tensor([[1, NAN], [NAN, NAN]])
    )
    out = check(model, inputs)
    assert out[0].any() and not out[1].any()


def test_an_expert_may_fill_every_slot_of_a_long_batch(model):
    inputs = random_inputs(model, 600, 4)
    check(model, inputs._replace(ids=torch.zeros_like(inputs.ids)))


def test_top_9_of_257():
    model = random_model("mxfp4", 257, 32, 32)
    check(model, random_inputs(model, 7, 9, skew=0))


def test_expert_map(model, inputs):
    expert_map = torch.tensor([-1, 5, 0, 6, 3, 3, 1, -1], dtype=torch.int32)
    ids = torch.arange(-2, 22).view(8, 3) % 11 - 1  # from -1 to past the end of the map
    check(model, inputs._replace(ids=ids, expert_map=expert_map))


@pytest.mark.parametrize("count", [-1, 0, 5, 8, 2**32])
def test_rows_past_the_count_are_zero(model, inputs, count):
    live = max(count, 0)
    inputs.x[live:] = NAN
    out = check(model, inputs._replace(row_count=torch.tensor(count)))
    assert out[:live].any(1).all() and not out[live:].any()


@pytest.mark.parametrize(("storage", "precision"), [("bf16", "a16"), ("fp8_tensor", "a8"), ("mxfp4", "a4")])
def test_poison_next_door(storage, precision):
    model = random_model(storage, 3, 64, 64)
    experts, inputs = experts_of(model, precision=precision), random_inputs(model, 8, 2)
    inputs.x[5:] = 0
    clean = run(experts, inputs, path="grouped")
    assert not clean[5:].any()
    inputs.x[5:] = torch.tensor([[NAN], [torch.inf], [-torch.inf]])
    poisoned = run(experts, inputs, path="grouped")
    assert_same_bits(poisoned[:5], clean[:5])
    assert poisoned[5:].isnan().all()


def test_run_to_run(model):
    experts, inputs = experts_of(model), random_inputs(model, 300, 6)
    first = run(experts, inputs)
    for _ in range(20):
        assert_same_bits(run(experts, inputs), first)


def test_only_the_experts_in_use_are_dequantized(model, inputs, monkeypatch):
    experts, decoded, decode = experts_of(model), [], CpuGemm._decode_and_multiply
    monkeypatch.setattr(
        CpuGemm, "_decode_and_multiply", lambda *call: decoded.append(call[2]) or decode(*call)
    )
    run(experts, inputs._replace(ids=torch.tensor([[4, 1, -1]] * 8)))
    assert sorted(decoded) == [1, 1, 4, 4]


@pytest.mark.parametrize("shape", [(1, 1), (8, 1), (8, 3), (1, 3)])
def test_fp8_input(model, inputs, shape):
    x, scale = in_fp8(inputs.x, shape)
    inputs = inputs._replace(x=x, x_scale=scale)
    out = check(model, inputs)
    assert out.dtype == torch.bfloat16
    assert check(model, inputs, out=torch.empty(8, 96, dtype=torch.float16)).dtype == torch.float16
    for spelling in (scale.T.contiguous().T, scale.squeeze() if shape[1] == 1 else scale):
        assert_same_bits(check(model, inputs, x_scale=spelling), out)


def test_gradients_and_autocast_change_nothing(model, inputs):
    want = check(model, inputs)
    with torch.autocast("cpu"):
        out = run(experts_of(model), inputs, x=inputs.x.clone().requires_grad_())
    assert_same_bits(out, want)


def test_meta_tensors_give_a_shape(model, inputs):
    out = run(experts_of(model, device="meta"), inputs)
    assert (out.shape, out.device.type) == ((8, 96), "meta")


def off_by_one_element(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def check_layouts(model, inputs, device):
    experts, inputs = experts_of(model, device=device), inputs.to(device)
    want = run(experts, inputs)
    oracle.assert_rows_match(want.cpu(), oracle.moe(model, inputs))
    for change in (off_by_one_element, lambda tensor: tensor.T.contiguous().T):
        out = change(torch.full_like(want, NAN))
        assert briskmoe.fused_moe(change(inputs.x), experts, *map(change, inputs[1:3]), out=out) is out
        assert_same_bits(out, want)
    for shift in (0, 1):  # the output is the input, then overlaps it
        rows = torch.cat([inputs.x, inputs.x[:1]])
        assert_same_bits(run(experts, inputs, x=rows[:8], out=rows[shift : 8 + shift]), want)


def test_strided_unaligned_and_overlapping_tensors(model, inputs):
    check_layouts(model, inputs, "cpu")


def test_strided_unaligned_and_overlapping_tensors_in_the_kernels(inputs, kernel_device):
    check_layouts(random_model("bf16", 6, 96, 64), inputs, kernel_device)


def test_the_cpu_path_works_without_triton(child_env):
    script = """
import sys
sys.modules["triton"] = None
import torch, briskmoe
experts = briskmoe.Experts.from_float(torch.ones(2, 64, 32), torch.ones(2, 32, 32), "mxfp4")
print(briskmoe.fused_moe(torch.ones(1, 32), experts, *briskmoe.route(torch.ones(1, 2), 2))[0, 0].item())
print(briskmoe.explain(experts, 1, 2).path)
"""
    result = subprocess.run([sys.executable, "-c", script], env=child_env, capture_output=True, text=True)
    assert result.stdout.split() == [str(32.0**3), "torch"], result.stderr


@pytest.mark.parametrize("path", ["direct", "small_batch"])
def test_calls_that_are_alike_take_their_own_experts_and_inputs(kernel_device, path):
    for seed in range(3):  # on a GPU, all but the first are replayed
        model = random_model("fp8_channel", 3, 288, 160, seed=seed)
        inputs = random_inputs(model, 2, 2, seed=seed)
        out = run(experts_of(model, device=kernel_device), inputs, precision="a16", path=path)
        oracle.assert_rows_match(out.cpu(), oracle.moe(model, inputs))
