"""What each dispatcher delivers, and what the model expects back."""

import pytest
import torch
import torch.nn.functional as F

import briskmoe
from support import engine_checkpoints
from support.oracles import oracle
from support.stand_ins import deep_ep
from support.stand_ins.sglang_cpu import as_rank, batch, build_layer, forward, load_layer, quant_config_of


def loaded(name, folder, intermediate=256, **options):
    saved = engine_checkpoints.save(name, folder, intermediate=intermediate)
    return load_layer(
        build_layer(quant_config_of(folder), intermediate=intermediate, **options), folder
    ), saved


def by_hand(saved, x, ids, gate=lambda g, u: F.silu(g) * u, inner=1.0):
    """Each slot's result, [T, k, H]."""
    w1, w2 = (matrix.double()[ids.clamp(min=0)] for matrix in saved.dequantize())
    hidden = gate(*(torch.einsum("th,tkih->tki", x.double(), w1) * inner).chunk(2, -1))
    return torch.einsum("tki,tkhi->tkh", hidden, w2) * (ids >= 0)[..., None]


def assert_close(got, want, precision="a16"):
    assert got.shape == want.shape and oracle.relative_error(got, want) < oracle.WHOLE_ERROR[precision]


@pytest.mark.parametrize("on_input", [False, True])
def test_the_routed_scaling_factor_and_padding_rows(on_input, tmp_path):
    layer, saved = loaded("bf16", tmp_path, routed_scaling_factor=2.5, apply_router_weight_on_input=on_input)
    x, weights, ids = batch()
    ids[-2:] = -1
    each = weights[..., None]
    slots = by_hand(saved, x, ids, inner=each) if on_input else by_hand(saved, x, ids) * each
    x[-1] = torch.nan
    got = forward(layer, x, weights, ids)
    assert not layer.should_fuse_routed_scaling_factor_in_topk and not got[-2:].any()
    assert_close(got, 2.5 * slots.sum(1))
    assert forward(layer, *batch(0)).shape == (0, 256)


def test_no_combine_gives_each_slot_unweighted(tmp_path):
    layer, saved = loaded("bf16", tmp_path, no_combine=True, inplace=False, routed_scaling_factor=2.5)
    x, weights, ids = batch()
    assert_close(forward(layer, x, weights, ids), by_hand(saved, x, ids))
    layer.moe_runner_config.no_combine_keep_router_weight = True
    assert_close(forward(layer, x, weights, ids), by_hand(saved, x, ids) * weights[..., None])


def triton_runners(name, *arguments):
    """One of the activations that SGLang's Triton runner writes in PyTorch."""

    def gate(g, u):
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

        return getattr(fused_moe, name).__wrapped__(torch.cat([g, u], -1), *arguments)

    return gate


GATES = {
    "step": (dict(gemm1_clamp_limit=0.5), triton_runners("_swiglu_silu_clamp_mul", 0.5)),
    "minimax": (
        dict(gemm1_alpha=1.5, gemm1_clamp_limit=0.5, gate_up_interleaved=False),
        triton_runners("swiglu_no_interleaved_with_alpha_and_limit", 1.5, 0.5),
    ),
    "gpt_oss": (
        dict(gemm1_alpha=1.5, gemm1_clamp_limit=0.5),
        triton_runners("swiglu_gpt_oss_sigmoid_alpha", 1.5, 0.5),
    ),
    "deepseek_v4": (dict(swiglu_limit=0.5), lambda g, u: F.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)),
    "kimi_k3": (
        dict(activation="situ", gemm1_alpha=2.0, gemm1_clamp_limit=0.5),
        lambda g, u: 2 * (g / 2).tanh() * g.sigmoid() * 0.5 * (u / 0.5).tanh(),
    ),
    "gemma": (dict(activation="gelu_tanh"), lambda g, u: F.gelu(g, approximate="tanh") * u),
}


@pytest.mark.parametrize("name", GATES)
def test_activations(name, tmp_path):
    options, gate = GATES[name]
    layer, saved = loaded("bf16", tmp_path, **options)
    x, weights, ids = batch()
    assert_close(forward(layer, x, weights, ids), (by_hand(saved, x, ids, gate) * weights[..., None]).sum(1))


@pytest.mark.parametrize(
    ("name", "intermediate", "split"),
    [
        ("bf16", 96, dict(tp=4)),  # shards of 24, padded to 32
        ("modelopt_nvfp4", 96, dict(tp=2)),
        ("compressed_mxfp4", 192, dict(tp=2)),  # SGLang pads 96 to 128
        ("fp8_block", 384, dict(tp=4)),  # blocks of 32
        ("fp8_block", 256, dict(ep=2)),
        ("compressed_int4", 256, dict(tp=2, ep=2)),
    ],
    ids=str,
)
def test_the_ranks_shares_add_up(name, intermediate, split, tmp_path):
    x, weights, ids = batch()
    total = torch.zeros(x.shape)
    for rank in range(split.get("tp", 1) * split.get("ep", 1)):
        with as_rank(rank, **split):
            layer, saved = loaded(name, tmp_path, intermediate)
            total += forward(layer, x, weights, ids)
    assert_close(total, (by_hand(saved, x, ids) * weights[..., None]).sum(1), saved.precision)


@pytest.mark.parametrize("mode", ["normal", "low_latency"])
@pytest.mark.parametrize(
    ("name", "packs_scales"),
    [("bf16", False), ("compressed_int4", False), ("fp8_block", False), ("fp8_block", True)],
)
def test_deepep(name, packs_scales, mode, tmp_path, monkeypatch):
    """The model applies the routed scaling factor after the combine, so it must not be applied before."""
    x, weights, ids = batch()
    ids[-1] = -1
    total = torch.zeros(x.shape)
    for rank in range(2):
        with as_rank(rank, ep=2), deep_ep.installed(monkeypatch, mode, rank, packs_scales) as buffer:
            layer, saved = loaded(name, tmp_path, routed_scaling_factor=2.5)
            total += forward(layer, x, weights, ids)
            assert not forward(layer, x, weights, torch.full_like(ids, -1)).any()
        assert buffer.sent == {(mode, torch.float8_e4m3fn if name == "fp8_block" else torch.bfloat16)}
    assert_close(total, (by_hand(saved, x, ids) * weights[..., None]).sum(1), saved.precision)


def test_deterministic_inference_is_batch_invariant(tmp_path):
    from sglang.srt.runtime_context import get_exec

    with get_exec().deterministic.override(enable_deterministic_inference=True):
        layer, saved = loaded("fp8_block", tmp_path)
    x, weights, ids = batch(64)
    among_others = forward(layer, x, weights, ids)
    assert torch.equal(among_others, briskmoe.fused_moe(x, saved, weights, ids, batch_invariant=True))
    assert torch.equal(forward(layer, x[:1], weights[:1], ids[:1]), among_others[:1])
