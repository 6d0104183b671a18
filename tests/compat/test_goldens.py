"""Every output of AITER's PyTorch reference, through the compat layer."""

import pytest
import torch

from briskmoe.compat import aiter
from support.oracles import goldens, oracle
from support.oracles.aiter_calls import DEVICES, model_arguments, moe_call, read, same_bytes

LAYERS = """q0_bf16 q0_g1u0 q1_fp8_tensor q2_doweight_stage1 q2_expert_mask q2_fnuz q2_fp16 q2_fp8_token
q2_gelu q3_fp8_int4 q4_mxfp4 q4_unshuffled q5_fp8_block q6_a16w4 q6_situv2 q7_a8w4 q7_padding
q7_silu_limit q7_swiglu_bias_interleave q8_a16wi4 q9_mxfp8""".split()  # noqa: SIM905
BOUNDS = {"q0": 0.01, "q6": 0.01, "q8": 0.01, "q4": 0.30}
TWO_QUANTIZERS = 0.09


def as_words(x, layout):
    shuffled = aiter.shuffle_weight(x, layout, use_int4=True)
    return aiter.rearrange_4bit_elements(aiter.convert_int8_to_uint32_int4(shuffled))


LAYOUTS = {
    **dict.fromkeys(["e8m0_shuffle", "e8m0_shuffle_padded"], aiter.e8m0_shuffle),
    "int4_packed": lambda x, layout: aiter.pack_int8_to_packed_int4(aiter.shuffle_weight(x, layout)),
    "int4_uint32": as_words,
    **dict.fromkeys(["shuffle_scale_a16w4", "shuffle_scale_a16w4_gate_up"], aiter.shuffle_scale_a16w4),
    "shuffle_scale_for_int4": aiter.shuffle_scale_for_int4,
    **dict.fromkeys(["shuffle_weight_a16w4", "shuffle_weight_a16w4_gate_up"], aiter.shuffle_weight_a16w4),
    **{f"shuffle_weight_{name}": aiter.shuffle_weight for name in ("bf16", "fp4", "fp8", "fp8_2d")},
}
QUANTIZERS = {
    **dict.fromkeys(["fp8_1x128", "fp8_1x128_fnuz"], aiter.get_torch_quant(aiter.QuantType.per_1x128)),
    **dict.fromkeys(["fp8_tensor", "fp8_tensor_fnuz"], aiter.per_tensor_quant),
    **dict.fromkeys(["fp8_token", "fp8_token_fnuz", "int4_token"], aiter.pertoken_quant),
    "int4_1x32": aiter.per_1x32_i4_quant,
    "mxfp4": aiter.per_1x32_f4_quant,
    "mxfp8": aiter.per_1x32_f8_scale_f8_quant,
}
ROUTERS = [
    router + suffix
    for router in ("biased_grouped", "fused_topk", "grouped_sigmoid", "grouped_softmax")
    for suffix in ("", "_renorm")
]
SORTINGS = ["expert_mask", "num_local_tokens", "plain"]


def assert_close(name, got, want):
    assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device)
    assert oracle.relative_error(got, want) <= BOUNDS.get(name[:2], TWO_QUANTIZERS)


def test_no_file_is_left_out(test_data):
    kinds = {
        "moe": LAYERS,
        "layout": LAYOUTS,
        "quant": QUANTIZERS,
        "routing": ROUTERS,
        "routing_sorting": SORTINGS,
    }
    tested = {f"{kind}_{name}" for kind, names in kinds.items() for name in names}
    assert tested == {path.stem for path in (test_data / "golden").glob("*.safetensors")}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(test_data, name, device):
    call, tensors = moe_call(test_data, name, device)
    assert_close(name, aiter.fused_moe(**call), tensors["out"])


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in LAYERS]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("q2_fp8_token", "q7_a8w4")],
)
def test_layer_with_rounded_activations(test_data, monkeypatch, name, device):
    monkeypatch.setenv("AITER_MOE_SMALL_BATCH", "0")
    monkeypatch.setenv("AITER_BF16_FP8_MOE_BOUND", "0")
    call, tensors = moe_call(test_data, name, device)
    assert_close(name, aiter.fused_moe(**call), tensors["out"])


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in LAYERS if name[1] in "123457"]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("q2_fp8_token", "q4_mxfp4")],
)
def test_layer_with_quantized_input(test_data, name, device):
    call, tensors = moe_call(test_data, name, device)
    call.update(hidden_states=tensors["a1_q"], a1_scale=tensors["a1_scale"], dtype=tensors["out"].dtype)
    assert_close(name, aiter.fused_moe(**call), tensors["out"])


@pytest.mark.parametrize("name", LAYERS)
def test_repacking_changes_no_value(test_data, name):
    """The bounds on the output are too wide to show a few misplaced weights."""
    call, _ = moe_call(test_data, name)
    model, _ = goldens.moe_case(*goldens.read(test_data, f"moe_{name}"))
    experts = aiter.to_experts(**model_arguments(call))
    assert experts.activation == model.activation
    for got, stack in zip(experts.dequantize(), (model.up, model.down), strict=True):
        assert torch.equal(got, torch.stack([oracle.matrix(stack, e) for e in range(len(got))]).float())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(test_data, name, device):
    tensors, meta = read(test_data, f"layout_{name}", device)
    got, want = LAYOUTS[name](tensors["input"], **meta["kwargs"]), tensors["output"]
    assert getattr(got, "is_shuffled", False) == meta["is_shuffled"]
    if "defined" in tensors:
        got, want = ((t.view(torch.uint8) * tensors["defined"]).view(t.dtype) for t in (got, want))
    assert same_bytes(got, want)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantizer(test_data, name, device):
    tensors, meta = read(test_data, f"quant_{name}", device)
    options = {k: getattr(torch, v) if isinstance(v, str) else v for k, v in meta["kwargs"].items()}
    codes, scale = QUANTIZERS[name](tensors["input"], **options)
    assert same_bytes(codes, tensors["quantized"])
    assert same_bytes(scale, tensors["scale"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ROUTERS)
def test_router(test_data, name, device):
    tensors, meta = read(test_data, f"routing_{name}", device)
    logits, options = tensors["gating_output"], meta["kwargs"]
    if meta["fn"] == "fused_topk":
        weights, ids = aiter.fused_topk(logits, logits, **options)
    else:
        weights, ids = torch.zeros_like(tensors["topk_weights"]), torch.zeros_like(tensors["topk_ids"])
        inputs = [tensors[key] for key in ("gating_output", "correction_bias") if key in tensors]
        del options["topk"]
        getattr(aiter, meta["fn"])(*inputs, weights, ids, **options)
    got, want = ids.sort(), tensors["topk_ids"].sort()
    assert same_bytes(got.values, want.values)
    torch.testing.assert_close(
        weights.gather(1, got.indices), tensors["topk_weights"].gather(1, want.indices)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SORTINGS)
def test_sorting(test_data, name, device):
    tensors, meta = read(test_data, f"routing_sorting_{name}", device)
    optional = {key: tensors.get(key) for key in ("expert_mask", "num_local_tokens")}
    *lists, counts, buffer = aiter.moe_sorting(
        tensors["topk_ids"],
        tensors["topk_weights"],
        model_dim=64,
        moebuf_dtype=torch.float16,
        **optional,
        **meta["kwargs"],
    )
    assert same_bytes(counts, tensors["num_valid_ids"])
    used = int(counts[0])
    lengths = {
        "sorted_ids": used,
        "sorted_weights": used,
        "sorted_expert_ids": used // meta["kwargs"]["block_size"],
    }
    for got, (key, length) in zip(lists, lengths.items(), strict=True):
        assert got.shape == tensors[key].shape
        assert same_bytes(got[:length], tensors[key][:length])
    assert same_bytes(buffer, torch.zeros(len(tensors["topk_ids"]), 64, dtype=torch.float16))
