"""The options of `fused_moe` that no golden file exercises, or exercises too weakly."""

import dataclasses
import enum
import importlib
import inspect
import sys

import pytest
import torch

from briskmoe import Activation
from briskmoe.calls import dispatch
from briskmoe.compat import aiter
from briskmoe.compat.aiter import ActivationType, GateMode, QuantType
from briskmoe.formats.registry import FORMATS
from briskmoe.formats.stack import WeightStack
from briskmoe.specs import ARCHITECTURES
from support.layers import random_inputs, random_model
from support.oracles import goldens, oracle
from support.oracles.aiter_calls import moe_call, same_bytes

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def case(test_data, name):
    """The call, and the same layer and batch as the oracle takes them."""
    return moe_call(test_data, name)[0], *goldens.moe_case(*goldens.read(test_data, f"moe_{name}"))


def changed(record, **fields):
    return record._replace(**fields) if isinstance(record, tuple) else dataclasses.replace(record, **fields)


@pytest.fixture
def problems(monkeypatch):
    """What each call asks the planner for."""
    asked = []
    run = dispatch._run
    monkeypatch.setattr(dispatch, "_run", lambda *call: asked.append(call[2]) or run(*call))
    return asked


def test_the_signature_is_aiters():
    parameters = inspect.signature(aiter.fused_moe).parameters.values()
    shown = [p.name if p.default in (None, p.empty) else f"{p.name}={p.default}" for p in parameters]
    assert " ".join(shown) == (
        "hidden_states w1 w2 topk_weight topk_ids expert_mask activation=ActivationType.Silu "
        "quant_type=QuantType.No doweight_stage1=False w1_scale w2_scale a1_scale a2_scale block_size_M "
        "num_local_tokens moe_sorting_dispatch_policy=0 dtype hidden_pad=0 intermediate_pad=0 bias1 bias2 "
        "splitk=0 swiglu_limit beta linear_beta gate_mode=separated shared_w1 shared_w2 shared_w1_scale "
        "shared_w2_scale shared_expert_id=-1 stage2_scatter quant_dtype_a"
    )


@pytest.mark.parametrize(
    "path",
    [
        "fused_moe.fused_moe",
        "fused_moe.fused_topk",
        "fused_moe.moe_sorting",
        "fused_moe_bf16_asm.asm_moe_tkw1",
        "int4_utils.rearrange_4bit_elements",
        "ops.flydsl.moe_common.GateMode",
        "ops.quant.get_torch_quant",
        "ops.shuffle.shuffle_weight",
        "utility.fp4_utils.e8m0_shuffle",
    ],
)
def test_names_are_where_aiter_keeps_them(path):
    module, _, name = path.rpartition(".")
    reached = aiter
    for part in path.split("."):
        reached = getattr(reached, part)
    assert (
        reached
        is getattr(importlib.import_module(f"{aiter.__name__}.{module}"), name)
        is getattr(aiter, name)
    )
    assert sys.modules.get("aiter") is not aiter


def test_enums_and_dtypes():
    assert [str(QuantType(2)), f"{ActivationType(-1)}"] == ["QuantType.per_Token", "ActivationType.No"]
    assert (QuantType.per_128x128.value, ActivationType.Situv2.value) == (5, 3)
    assert GateMode("interleave") is GateMode.INTERLEAVE
    assert aiter.dtypes.fp8 in (FP8, torch.float8_e4m3fnuz)


def test_other_spellings_give_the_same_bits(test_data):
    call, _ = moe_call(test_data, "q5_fp8_block")
    want, foreign = aiter.fused_moe(**call), enum.Enum("QuantType", {"per_1x128": 4})
    for change in (
        {"quant_type": foreign.per_1x128, "activation": 0, "gate_mode": GateMode.SEPARATED},
        {"swiglu_limit": 0.0, "beta": 4.0, "block_size_M": 64, "splitk": 2, "moe_sorting_dispatch_policy": 1},
        {"w1_scale": call["w1_scale"].flatten(1), "topk_ids": call["topk_ids"].long()},
    ):
        assert same_bytes(aiter.fused_moe(**call | change), want)


@pytest.mark.parametrize("name", ["q6_a16w4", "q6_situv2", "q7_a8w4", "q9_mxfp8"])
def test_schemes_without_plain_kernels_need_no_mark(test_data, name):
    call, _ = moe_call(test_data, name)
    unmarked = {key: call[key].data for key in ("w1", "w2")}
    assert same_bytes(aiter.fused_moe(**call | unmarked), aiter.fused_moe(**call))


def test_int4_scales_may_be_plain_float32(test_data):
    call, tensors = moe_call(test_data, "q8_a16wi4")
    plain = {key: aiter.shuffle_scale_for_int4(tensors[key].float()) for key in ("w1_scale", "w2_scale")}
    assert same_bytes(aiter.fused_moe(**call | plain), aiter.fused_moe(**call))


@pytest.mark.parametrize(
    ("name", "options", "activation"),
    [
        ("q0_bf16", {"activation": ActivationType.Gelu, "swiglu_limit": 0.25}, Activation("gelu", 0.25)),
        ("q6_a16w4", {"swiglu_limit": 0.25}, Activation("swiglu", 0.25)),
        ("q6_a16w4", {"swiglu_limit": 0}, Activation("swiglu", 7)),
        ("q6_situv2", {"beta": None, "linear_beta": None, "swiglu_limit": 0.25}, Activation("situv2")),
        ("q0_g1u0", {"swiglu_limit": 0.25}, Activation("silu")),
    ],
)
def test_activation_parameters(test_data, name, options, activation):
    call, model, inputs = case(test_data, name)
    expected = oracle.moe(changed(model, activation=activation), inputs)
    oracle.assert_rows_match(aiter.fused_moe(**call | options), expected)


def test_only_the_local_tokens_are_routed(test_data):
    call, _ = moe_call(test_data, "q2_expert_mask")
    whole = aiter.fused_moe(**call)
    call["hidden_states"][4:] = torch.nan
    got = aiter.fused_moe(**call, num_local_tokens=torch.tensor([4], dtype=torch.int32))
    torch.testing.assert_close(got[:4], whole[:4])
    assert not got[4:].any()


@pytest.mark.parametrize("name", ["q1_fp8_tensor", "q4_mxfp4", "q7_a8w4"])
def test_an_empty_batch(test_data, name):
    call, _ = moe_call(test_data, name)
    call |= {key: call[key][:0] for key in ("hidden_states", "topk_weight", "topk_ids")}
    assert aiter.fused_moe(**call, a2_scale=torch.ones(1)).shape == call["hidden_states"].shape


@pytest.mark.parametrize(("name", "dtype"), [("q2_fp16", torch.bfloat16), ("q0_bf16", torch.float16)])
def test_the_output_type_may_differ(test_data, name, dtype):
    call, model, inputs = case(test_data, name)
    got = aiter.fused_moe(**call, dtype=dtype)
    assert got.dtype == dtype
    oracle.assert_rows_match(got, oracle.moe(model, inputs))


def test_mxfp4_input_is_decoded_exactly(test_data):
    call, tensors = moe_call(test_data, "q4_mxfp4")
    codes, scale = tensors["a1_q"], tensors["a1_scale"]
    values = oracle.matrix(
        WeightStack(FORMATS["mxfp4"], *(t.view(torch.uint8)[None] for t in (codes, scale))), 0
    )
    got = aiter.fused_moe(**call | {"hidden_states": codes}, a1_scale=scale, dtype=torch.bfloat16)
    assert same_bytes(got, aiter.fused_moe(**call | {"hidden_states": values.bfloat16()}))


@pytest.mark.parametrize("given", [["a1_scale"], ["a2_scale"], ["a1_scale", "a2_scale"]])
def test_static_scales_saturate(test_data, monkeypatch, given):
    monkeypatch.setenv("AITER_MOE_SMALL_BATCH", "0")
    call, model, inputs = case(test_data, "q1_fp8_tensor")
    small, wide = torch.tensor([2.0**-10]), torch.tensor([2.0**-2])
    first, second = (small if key in given else wide for key in ("a1_scale", "a2_scale"))
    static = changed(model, input_scale=first, intermediate_scale=second)
    want = oracle.moe(static, inputs, oracle.Rounding("a8", "a8")).values
    assert oracle.relative_error(aiter.fused_moe(**call), want) > 0.3
    assert oracle.relative_error(aiter.fused_moe(**call | dict.fromkeys(given, small)), want) < 0.09


def test_tkw1_smooths_the_intermediate(test_data):
    call, model, inputs = case(test_data, "q2_doweight_stage1")
    arguments = [
        call[key] for key in ("hidden_states", "w1", "w2", "topk_weight", "topk_ids", "w1_scale", "w2_scale")
    ]
    oracle.assert_rows_match(aiter.asm_moe_tkw1(*arguments), oracle.moe(model, inputs))
    smooth = torch.rand(3, 1, 64, generator=torch.Generator().manual_seed(0)) * 4
    down = torch.stack([oracle.matrix(model.down, e) for e in range(3)]) * smooth
    expected = oracle.moe(changed(model, down=WeightStack(FORMATS["unquantized"], down.float())), inputs)
    oracle.assert_rows_match(aiter.asm_moe_tkw1(*arguments, torch.zeros(3, 1, 128), smooth), expected)


@pytest.mark.parametrize("name", ["q4_mxfp4", "q7_a8w4"])
def test_a_shared_expert_replaces_the_placeholder(test_data, name):
    call, model, inputs = case(test_data, name)
    call.update(bias1=None, bias2=None, shared_expert_id=2)
    generator, stacks = torch.Generator().manual_seed(0), []
    for key, stack, shape in ("w1", model.up, (1, 256, 256)), ("w2", model.down, (1, 256, 128)):
        values = torch.randn(shape, generator=generator) / 16
        codes, scale = aiter.per_1x32_f8_scale_f8_quant(values, scale_type=E8M0)
        gate_up = key == "w1" and call["gate_mode"] == "interleave"
        call[f"shared_{key}"] = aiter.shuffle_weight_a16w4(codes, 16, gate_up)
        call[f"shared_{key}_scale"] = aiter.shuffle_scale_a16w4(scale, 1, gate_up)
        call[f"{key}_scale"].view(torch.uint8)[512:] = 255  # NaN
        shared = oracle.matrix(WeightStack(FORMATS["mxfp8"], codes, scale.view(torch.uint8)[None]), 0)
        matrices = torch.stack([oracle.matrix(stack, 0), oracle.matrix(stack, 1), shared])
        stacks.append(WeightStack(FORMATS["unquantized"], matrices.float(), gated=stack.gated))
    assert (inputs.ids == 2).any()
    expected = oracle.moe(changed(model, up=stacks[0], down=stacks[1], up_bias=None, down_bias=None), inputs)
    oracle.assert_rows_match(aiter.fused_moe(**call), expected)


@pytest.mark.parametrize(("value", "path"), [("0", "grouped"), ("1", None), ("", None)])
def test_the_small_batch_switch(test_data, monkeypatch, problems, value, path):
    monkeypatch.setenv("AITER_MOE_SMALL_BATCH", value)
    aiter.fused_moe(**moe_call(test_data, "q2_fp8_token")[0])
    assert [problem.path for problem in problems] == [path]


@pytest.mark.parametrize(
    ("name", "tokens", "variables", "precision"),
    [
        ("q0_bf16", 256, {}, "a16"),
        ("q3_fp8_int4", 1, {}, "a8"),
        ("q4_mxfp4", 1, {}, "a4"),
        ("q6_a16w4", 255, {}, "a16"),
        ("q6_a16w4", 256, {}, "a4"),
        ("q6_a16w4", 256, {"GPTOSS_SWIGLU_MXFP4_BF16_BOUND": "257"}, "a16"),
        ("q6_situv2", 256, {}, "a16"),
        ("q6_situv2", 1, {"AITER_SITUV2_A4W4": "1"}, "a4"),
        ("q6_situv2", 1, {"AITER_SITUV2_A4W4": "1", "AITER_SITUV2_A8W4": "1"}, "a8"),
        ("q7_swiglu_bias_interleave", 255, {}, "a16"),
        ("q7_swiglu_bias_interleave", 256, {}, "a8"),
        ("q7_a8w4", 1, {"AITER_BF16_FP8_MOE_BOUND": "0"}, "a8"),
        ("q8_a16wi4", 256, {}, "a16"),
        ("q9_mxfp8", 1, {}, "a8"),
    ],
)
def test_precision_follows_aiter(test_data, monkeypatch, problems, name, tokens, variables, precision):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    call, _ = moe_call(test_data, name)
    call |= {key: call[key][:1].repeat(tokens, 1) for key in ("hidden_states", "topk_weight", "topk_ids")}
    aiter.fused_moe(**call)
    assert [problem.precision for problem in problems] == [precision]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the golden files run these kernels on the GPU")
@pytest.mark.parametrize(
    "name",
    [
        "q0_g1u0",
        "q1_fp8_tensor",
        "q2_expert_mask",
        "q3_fp8_int4",
        "q4_mxfp4",
        "q4_unshuffled",
        "q5_fp8_block",
        "q7_swiglu_bias_interleave",
        "q8_a16wi4",
        "q9_mxfp8",
    ],
)
def test_the_portable_kernels_read_each_scheme_in_place(test_data, monkeypatch, name):
    pytest.importorskip("triton")
    call, _ = moe_call(test_data, name)
    call |= {key: call[key][:2] for key in ("hidden_states", "topk_weight", "topk_ids")}
    want = aiter.fused_moe(**call)
    monkeypatch.setattr(dispatch, "target_for", lambda device: ARCHITECTURES["sm_90"])
    assert oracle.relative_error(aiter.fused_moe(**call), want) < oracle.WHOLE_ERROR["a16"]


@pytest.mark.parametrize("name", ["q2_expert_mask", "q4_mxfp4", "q4_unshuffled", "q7_a8w4"])
def test_a_compiled_call_gives_the_same_bits_and_follows_updates(test_data, name):
    torch.compiler.reset()
    call, _ = moe_call(test_data, name)
    compiled = torch.compile(lambda: aiter.fused_moe(**call), fullgraph=True, backend="aot_eager")
    before = compiled()
    assert same_bytes(before, aiter.fused_moe(**call))
    call["w2"].view(torch.uint8)[0] = 0
    assert not same_bytes(compiled(), before)


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.bfloat16, "a16"), (FP8, "a8"), (torch.float4_e2m1fn_x2, "a4")]
)
def test_quant_dtype_a_sets_the_precision_of_mxfp4(test_data, problems, dtype, precision):
    aiter.fused_moe(**moe_call(test_data, "q7_a8w4")[0], quant_dtype_a=dtype)
    assert [problem.precision for problem in problems] == [precision]


def test_relu2(test_data):
    call, model, batch = case(test_data, "q0_g1u0")
    out = aiter.fused_moe(**call | {"activation": ActivationType.Relu2})
    oracle.assert_rows_match(out, oracle.moe(changed(model, activation=Activation("relu2")), batch))


@pytest.mark.parametrize(("shape", "dtype"), [((2, 6), torch.float32), ((2, 6, 4), torch.float8_e4m3fn)])
def test_interleave_gate_up_rows(shape, dtype):
    w = torch.randn(shape).to(dtype)
    got = aiter.interleave_gate_up_rows(w)
    assert got.dtype == dtype and torch.equal(got.float(), w.float()[:, [0, 3, 1, 4, 2, 5]])
    with pytest.raises(ValueError, match=r"expected .*\[E, 2I, \.\.\.\]"):
        aiter.interleave_gate_up_rows(w[:, 1:])


@pytest.mark.parametrize("input_is_quantized", [False, True])
def test_int8_weights(input_is_quantized):
    model = random_model("int8_channel", experts=3, hidden=128, inter=64)
    inputs = random_inputs(model, tokens=5, top_k=2)
    x, options = inputs.x, {"w1_scale": model.up.scale, "w2_scale": model.down.scale}
    if input_is_quantized:
        x, options["a1_scale"] = aiter.pertoken_quant(x, quant_dtype=torch.int8)
        options |= {"dtype": torch.bfloat16, "quant_dtype_a": torch.int8}
        inputs = inputs._replace(x=(x * options["a1_scale"]).bfloat16())
    w1, w2 = (aiter.shuffle_weight(stack.codes) for stack in (model.up, model.down))
    y = aiter.fused_moe(x, w1, w2, inputs.weights, inputs.ids, quant_type=QuantType.per_Token, **options)
    oracle.assert_rows_match(y, oracle.moe(model, inputs))
