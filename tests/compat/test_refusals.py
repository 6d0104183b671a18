"""What cannot be honoured, and bad input, are refused by the name that the caller used."""

import pytest
import torch

from briskmoe.compat import aiter
from briskmoe.compat.aiter import ActivationType, QuantType
from support.oracles.aiter_calls import moe_call

ONE = torch.ones(1)
FP8 = torch.float8_e4m3fn
SHARED = {
    "shared_w1": torch.zeros(1, 256, 256, dtype=FP8),
    "shared_w2": torch.zeros(1, 256, 128, dtype=FP8),
    "shared_w1_scale": torch.zeros(256, 8, dtype=torch.uint8),
    "shared_w2_scale": torch.zeros(256, 8, dtype=torch.uint8),
    "shared_expert_id": 2,
}


def refused(error, layer, name, value, **others):
    return pytest.param(error, layer, name, others | {name: value}, id=f"{layer}-{name}")


@pytest.mark.parametrize(
    ("error", "layer", "name", "changes"),
    [
        refused(NotImplementedError, "q0_bf16", "stage2_scatter", object()),
        refused(NotImplementedError, "q0_bf16", "activation", ActivationType.No),
        refused(NotImplementedError, "q5_fp8_block", "quant_type", QuantType.per_256x128),
        refused(NotImplementedError, "q7_a8w4", "gate_mode", "gate_only"),
        refused(NotImplementedError, "q1_fp8_tensor", "w1", lambda w: w.view(torch.int8)),
        refused(NotImplementedError, "q2_doweight_stage1", "a2_scale", torch.ones(3, 1, 64), swiglu_limit=2),
        refused(NotImplementedError, "q0_bf16", "quant_dtype_a", FP8),
        refused(NotImplementedError, "q7_a8w4", "quant_dtype_a", torch.int8),
        refused(ValueError, "q0_bf16", "quant_type", 8),
        refused(ValueError, "q0_bf16", "gate_mode", 1),
        refused(ValueError, "q0_bf16", "w1_scale", ONE),
        refused(ValueError, "q0_bf16", "swiglu_limit", -1.0),
        refused(ValueError, "q0_bf16", "hidden_pad", -1),
        refused(ValueError, "q0_bf16", "dtype", torch.float32),
        refused(TypeError, "q0_bf16", "doweight_stage1", "no"),
        refused(ValueError, "q0_g1u0", "activation", ActivationType.Swiglu),
        refused(TypeError, "q2_gelu", "w1", lambda w: w.bfloat16()),
        refused(TypeError, "q2_gelu", "w1", None),
        refused(ValueError, "q2_gelu", "w1", lambda w: w[0]),
        refused(ValueError, "q2_gelu", "w2", lambda w: w[:2]),
        refused(ValueError, "q2_gelu", "w2", lambda w: w.to("meta")),
        refused(TypeError, "q2_gelu", "w2_scale", None),
        refused(ValueError, "q2_gelu", "w1_scale", lambda scale: scale.transpose(0, 1)),
        refused(ValueError, "q2_gelu", "a1_scale", ONE),
        refused(ValueError, "q5_fp8_block", "a2_scale", ONE),
        refused(ValueError, "q1_fp8_tensor", "a1_scale", torch.ones(9)),
        refused(ValueError, "q2_gelu", "dtype", None, hidden_states=torch.zeros(7, 128, dtype=FP8)),
        refused(
            TypeError,
            "q2_gelu",
            "a1_scale",
            None,
            hidden_states=torch.zeros(7, 128, dtype=FP8),
            dtype=torch.half,
        ),
        refused(TypeError, "q2_gelu", "hidden_states", lambda x: x.float()),
        refused(ValueError, "q2_gelu", "hidden_states", lambda x: x[:, :64]),
        refused(ValueError, "q2_gelu", "topk_weight", lambda weights: weights[:, :1]),
        refused(TypeError, "q2_gelu", "topk_ids", lambda ids: ids.float()),
        refused(TypeError, "q2_expert_mask", "expert_mask", lambda mask: mask.float()),
        refused(ValueError, "q2_gelu", "num_local_tokens", torch.tensor([1, 2])),
        refused(ValueError, "q6_a16w4", "w1_scale", torch.zeros(768, 4, dtype=torch.uint8)),
        refused(ValueError, "q6_a16w4", "bias1", lambda bias: bias[:, :128]),
        refused(ValueError, "q4_mxfp4", "shared_w2", None, **SHARED),
        refused(ValueError, "q4_mxfp4", "shared_expert_id", 1, **SHARED),
        refused(ValueError, "q4_mxfp4", "shared_w1_scale", torch.zeros(8, 8, dtype=torch.uint8), **SHARED),
        refused(
            ValueError, "q4_mxfp4", "shared_w1", SHARED["shared_w1"], activation=ActivationType.Gelu, **SHARED
        ),
        refused(ValueError, "q7_a8w4", "bias1", lambda bias: bias, **SHARED),
    ],
)
def test_the_layer(test_data, error, layer, name, changes):
    call, _ = moe_call(test_data, layer)
    call |= {key: value(call[key]) if callable(value) else value for key, value in changes.items()}
    with pytest.raises(error, match=rf"^{name}\b"):
        aiter.fused_moe(**call)


@pytest.mark.parametrize("variable", ["AITER_MOE_SMALL_BATCH", "AITER_BF16_FP8_MOE_BOUND"])
def test_a_misspelt_variable(test_data, monkeypatch, variable):
    monkeypatch.setenv(variable, "off")
    with pytest.raises(ValueError, match=f"^{variable}: got 'off'"):
        aiter.fused_moe(**moe_call(test_data, "q7_a8w4")[0])


MATRIX, BYTES = torch.zeros(32, 64), torch.zeros(32, 8, dtype=torch.uint8)
SORTING = torch.zeros(4, 2, dtype=torch.int32), torch.ones(4, 2), 8, 64, torch.bfloat16


@pytest.mark.parametrize(
    ("error", "name", "call"),
    [
        (NotImplementedError, "layout", lambda: aiter.shuffle_weight(MATRIX, (32, 32))),
        (NotImplementedError, "NLane", lambda: aiter.shuffle_weight_a16w4(BYTES, 32, False)),
        (NotImplementedError, "pack_dim", lambda: aiter.per_1x32_f4_quant(MATRIX, pack_dim=0)),
        (NotImplementedError, "qType", lambda: aiter.get_torch_quant(QuantType.per_1024x128)),
        (NotImplementedError, "output_aux", lambda: aiter.moe_sorting(*SORTING, output_aux=True)),
        (NotImplementedError, "output", lambda: aiter.moe_sorting(*SORTING, output=MATRIX)),
        (NotImplementedError, "moe_sum", lambda: aiter.moe_sum(MATRIX, MATRIX)),
        (NotImplementedError, "get_2stage_cfgs", lambda: aiter.fused_moe.get_2stage_cfgs(1, token=2)),
        (NotImplementedError, "routing", lambda: aiter.ops.triton.moe.moe_routing.routing.routing(MATRIX, 2)),
        (NotImplementedError, "a16", lambda: aiter.asm_moe_tkw1(*[MATRIX] * 5, a16=True)),
        (ValueError, "x", lambda: aiter.shuffle_weight(MATRIX[:24])),
        (ValueError, "x", lambda: aiter.shuffle_weight(MATRIX[:, :48])),
        (ValueError, "pad_k_to", lambda: aiter.shuffle_weight(MATRIX, pad_k_to=1 << 40)),
        (ValueError, "src", lambda: aiter.shuffle_scale_a16w4(BYTES, 2, True)),
        (TypeError, "experts_cnt", lambda: aiter.shuffle_scale(BYTES, is_guinterleave=True)),
        (ValueError, "x", lambda: aiter.per_1x32_f4_quant(MATRIX[:, :48])),
        (ValueError, "quant_dtype", lambda: aiter.pertoken_quant(MATRIX, quant_dtype=torch.int32)),
        (ValueError, "block_size", lambda: aiter.moe_sorting(*SORTING, block_size=1 << 40)),
        (
            ValueError,
            "expert_mask",
            lambda: aiter.moe_sorting(*SORTING, expert_mask=torch.ones(7, dtype=torch.int32)),
        ),
    ],
)
def test_the_other_calls(error, name, call):
    with pytest.raises(error, match=f"^{name}: "):
        call()
