"""The layer and the router against the outputs of AITER's PyTorch reference."""

import math

import pytest
import torch

import briskmoe
from briskmoe.calls import unpacking
from briskmoe.formats import groups, reference
from briskmoe.specs import PATHS
from support.oracles import goldens, oracle
from support.public import experts_of, run

LAYERS = [
    "q0_bf16",
    "q0_g1u0",
    "q1_fp8_tensor",
    "q2_doweight_stage1",
    "q2_expert_mask",
    "q2_fnuz",
    "q2_fp16",
    "q2_fp8_token",
    "q2_gelu",
    "q3_fp8_int4",
    "q4_mxfp4",
    "q4_unshuffled",
    "q5_fp8_block",
    "q6_a16w4",
    "q6_situv2",
    "q7_a8w4",
    "q7_padding",
    "q7_silu_limit",
    "q7_swiglu_bias_interleave",
    "q8_a16wi4",
    "q9_mxfp8",
]
ROUTERS = [
    name + ending
    for name in ("biased_grouped", "fused_topk", "grouped_sigmoid", "grouped_softmax")
    for ending in ("", "_renorm")
]


def precision_of(meta):
    return {"none": "a16", "mxfp4": "a4"}.get(meta["act_quant"], "a8")


def load(test_data, name):
    tensors, meta = goldens.read(test_data, f"moe_{name}")
    return *goldens.moe_case(tensors, meta), tensors, meta


def test_no_file_is_left_out(test_data):
    names = {path.stem for path in (test_data / "golden").glob("*.safetensors")}
    wanted = {name for name in names if name.startswith(("moe_", "routing_")) and "sorting" not in name}
    assert wanted == {f"moe_{name}" for name in LAYERS} | {f"routing_{name}" for name in ROUTERS}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_on_the_cpu(test_data, name):
    model, inputs, tensors, meta = load(test_data, name)
    out = run(experts_of(model), inputs)
    oracle.assert_rows_match(out, oracle.moe(model, inputs))
    # The golden rounds its activations and this call does not.
    assert oracle.relative_error(tensors["out"], out) <= oracle.WHOLE_ERROR[precision_of(meta)]


def aiter_rounding(scheme, fp8, whole):
    """The golden's own activation quantizer; `whole` is all that the stage sees."""

    def rounding(rows):
        rows = rows.to(whole.dtype).float()
        if scheme in ("fp8_1x128", "mxfp8"):
            codes, scale = (
                groups.quantize_mxfp8(rows) if scheme == "mxfp8" else groups.quantize_fp8(rows, fp8, 128)
            )
            return groups.apply_scale(codes.float(), scale)
        static_scale = groups.quantize_fp8(whole.flatten(), fp8)[1] if scheme == "fp8_tensor" else None
        return reference.rounding_to(precision_of({"act_quant": scheme}), fp8, static_scale)(rows)

    return rounding


@pytest.mark.parametrize("name", LAYERS)
def test_reference_matches_row_by_row_when_it_rounds_as_aiter_does(test_data, name):
    model, inputs, tensors, meta = load(test_data, name)
    layer = experts_of(model)._layer
    scheme, want = (meta["act_quant"], tensors["out"])
    if "out_act_quant" in tensors:
        scheme, want = "mxfp8", tensors["out_act_quant"]
    up, down = (
        reference.Projection(
            unpacking.exact_gemm(spec, packed, torch.float32),
            packed.bias,
            aiter_rounding(scheme, getattr(torch, meta["fp8"]), whole),
        )
        for spec, packed, whole in (
            (layer.spec.up, layer.up, inputs.x),
            (layer.spec.down, layer.down, tensors["stage1_out"]),
        )
    )
    ids = reference.local_ids(inputs.ids, model.experts, inputs.expert_map, None)
    options = dict(activation=model.activation, gated=model.up.gated, weight_on_input=model.weight_on_input)
    out = reference.moe(inputs.x, inputs.weights, ids, up, down, **options)
    assert ((out - want).norm(dim=1) <= 0.003 * want.float().norm(dim=1)).all()  # the golden's final rounding


@pytest.mark.parametrize("name", ["q1_fp8_tensor", "q2_fp8_token", "q2_fnuz", "q5_fp8_block", "q7_a8w4"])
def test_input_that_aiter_has_quantized(test_data, name):
    model, inputs, tensors, _ = load(test_data, name)
    scale = tensors["a1_scale"]
    out = run(experts_of(model), inputs._replace(x=tensors["a1_q"], x_scale=scale))
    factors = torch.atleast_2d(2.0 ** (scale.double() - 127) if scale.dtype == torch.uint8 else scale)
    oracle.assert_rows_match(out, oracle.moe(model, inputs._replace(x=tensors["a1_q"], x_scale=factors)))
    assert oracle.relative_error(tensors["out"], out) <= oracle.WHOLE_ERROR["a8"]


@pytest.mark.parametrize(("name", "path"), [(name, PATHS[i % len(PATHS)]) for i, name in enumerate(LAYERS)])
def test_layer_through_the_kernels(test_data, kernel_device, name, path):
    model, inputs, tensors, meta = load(test_data, name)
    experts = experts_of(model, device=kernel_device, precision=precision_of(meta))
    out = run(experts, inputs, path=path).cpu()
    plan = briskmoe.explain(experts, *inputs.ids.shape, path=path)
    assert plan.path == path
    our_error = max(oracle.WHOLE_ERROR[precision] for precision in plan.precisions)
    assert oracle.relative_error(out, oracle.moe(model, inputs).values) <= our_error
    assert oracle.relative_error(tensors["out"], out) <= math.hypot(
        our_error, oracle.WHOLE_ERROR[experts.precision]
    )


def check_router(test_data, name, device):
    tensors, meta = goldens.read(test_data, f"routing_{name}")
    options, bias = meta["kwargs"], tensors.get("correction_bias")
    weights, ids = briskmoe.route(
        tensors["gating_output"].to(device),
        options["topk"],
        scoring="softmax" if options.get("is_softmax", bias is None) else "sigmoid",
        bias=None if bias is None else bias.to(device),
        groups=options.get("num_expert_group", 1),
        top_groups=options.get("topk_group"),
        renormalize=options.get("renormalize", options.get("need_renorm")),
        scale=options.get("routed_scaling_factor", 1.0),
    )
    (ids, order), (want_ids, want_order) = ids.cpu().sort(), tensors["topk_ids"].sort()
    assert ids.tolist() == want_ids.tolist()
    torch.testing.assert_close(weights.cpu().gather(1, order), tensors["topk_weights"].gather(1, want_order))


@pytest.mark.parametrize("name", ROUTERS)
def test_router_on_the_cpu(test_data, name):
    check_router(test_data, name, "cpu")


@pytest.mark.parametrize("name", ROUTERS)
def test_router_through_the_kernel(test_data, kernel_device, name):
    check_router(test_data, name, kernel_device)
