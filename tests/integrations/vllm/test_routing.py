"""Which routers and gates the plug-in takes, and that they then choose as vLLM's own do."""

from unittest.mock import Mock

import pytest
import torch
from vllm import _custom_ops, envs
from vllm.config import WeightTransferConfig, get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from briskmoe import Experts
from briskmoe.integrations.vllm import _routing
from support import checkpoint_writers as writers
from support import engine_checkpoints as checkpoints
from support import vllm_layers as vllm
from support.tiny_models import distance, tiny_model

EXPERTS, HIDDEN = 16, 64
BIAS = torch.linspace(-0.2, 0.2, EXPERTS).flip(0)
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
RULES = {
    "qwen": {},
    "not renormalized": {"renormalize": False},
    "sigmoid": {"scoring_func": "sigmoid"},
    "a scale that vLLM ignores": {"routed_scaling_factor": 2.0},
    "minimax": {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 2.0},
    "ernie": {"e_score_correction_bias": BIAS, "routed_scaling_factor": 2.0},
    "deepseek v2": GROUPS | {"renormalize": False, "routed_scaling_factor": 2.0},
    "deepseek v3": GROUPS | {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS},
    "deepseek v4": {"scoring_func": "sqrtsoftplus", "e_score_correction_bias": BIAS},
}


@pytest.fixture(autouse=True)
def vllms_routers(monkeypatch):
    """Its compiled top-k kernels become its own PyTorch one with a single group."""
    in_torch = grouped_topk_router.grouped_topk.__wrapped__

    def kernel(scoring):
        def run(weights, ids, unused, logits, renormalize, bias=None, scale=1.0, is_padding=None):
            chosen = in_torch(logits, logits.float(), ids.shape[1], renormalize, 1, 1, scoring, scale, bias)
            weights[:], ids[:] = chosen
            if is_padding is not None:
                ids[is_padding] = -1

        return run

    def sqrt_softplus(weights, ids, unused, logits, renormalize, scale, bias, *others, **options):
        scores = torch.nn.functional.softplus(logits.float()).sqrt()
        ids[:] = (scores + bias).topk(ids.shape[1]).indices
        weights[:] = torch.nn.functional.normalize(scores.gather(1, ids.long()), 1) * scale

    monkeypatch.setattr(grouped_topk_router, "grouped_topk", in_torch)
    monkeypatch.setattr(_custom_ops, "topk_softmax", kernel("softmax"))
    monkeypatch.setattr(_custom_ops, "topk_sigmoid", kernel("sigmoid"))
    monkeypatch.setattr(_custom_ops, "topk_hash_softplus_sqrt", sqrt_softplus)


@pytest.fixture
def called(monkeypatch):
    """Gives the names of our calls that have routed since it was last asked."""
    spies = {name: Mock(wraps=getattr(_routing, name)) for name in ("moe_block", "fused_moe")}
    for name, spy in spies.items():
        monkeypatch.setattr(_routing, name, spy)

    def names():
        found = [name for name, spy in spies.items() if spy.called]
        for spy in spies.values():
            spy.reset_mock()
        return found

    return names


@pytest.fixture
def build(tmp_path):
    (tmp_path / "config.json").write_text("{}")

    def random_layer(**options):
        torch.manual_seed(0)
        options = {"custom_routing_function": None} | options
        layer = vllm.build_layer(tmp_path, EXPERTS, HIDDEN, 32, top_k=3, **options)
        for parameter in layer.parameters():
            if parameter.dim() > 1 or parameter.dtype == torch.bfloat16:
                parameter.data.normal_(0, HIDDEN**-0.5)
        return vllm.process(layer)

    with vllm.configured():
        yield random_layer


def linear(kind=GateLinear):
    """In float32, as vLLM would otherwise round the logits, and near ties could go the other way."""
    return kind(HIDDEN, EXPERTS, params_dtype=torch.float32, out_dtype=torch.float32)


class DoubledGate(GateLinear):
    def forward(self, x):
        return 2 * super().forward(x)[0], None


@torch.inference_mode()
def run(layer, tokens=12, **context):
    generator = torch.Generator().manual_seed(1)
    x, logits = (torch.randn(tokens, width, generator=generator) for width in (HIDDEN, EXPERTS))
    with set_forward_context(None, get_current_vllm_config(), **context):
        return layer(x.bfloat16(), logits)


def assert_as_vllm(layer, called, ours):
    called()
    output = run(layer)
    assert called() == [ours]
    del layer._forward_impl
    assert distance(output, run(layer)) < vllm.BF16_ROUNDING and not called()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("ours", ["moe_block", "fused_moe"])
def test_each_rule_chooses_as_vllms_router_does(build, called, rule, ours):
    assert_as_vllm(build(gate=linear() if ours == "moe_block" else None, **RULES[rule]), called, ours)


def test_a_gate_of_the_models_own_class_still_gives_the_logits(build, called):
    assert_as_vllm(build(gate=linear(DoubledGate)), called, "fused_moe")


def test_shared_experts_and_the_runners_scale_stay_with_vllm(build, called):
    shared = torch.nn.Linear(HIDDEN, HIDDEN, dtype=torch.bfloat16)
    scale = {"apply_routed_scale_to_output": True, "routed_scaling_factor": 2.5}
    if modes := getattr(moe_config, "RoutedScaleMode", None):
        scale = {"routed_scale_mode": modes.OUTPUT, "routed_scaling_factor": 2.5}
    layer = build(gate=linear(), shared_experts=shared, **RULES["deepseek v3"], **scale)
    assert_as_vllm(layer, called, "moe_block")


def test_a_gate_that_moves_after_loading_is_followed(build, called):
    layer = build(gate=linear())
    layer.gate.weight.data = layer.gate.weight.flip(0)
    assert_as_vllm(layer, called, "moe_block")


class OwnRunner(MoERunner):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"custom_routing_function": vllm.route_with_padding}, "the router is a CustomRoutingRouter"),
        ({"hash_indices_table": torch.zeros(8, 3, dtype=torch.int32)}, "it reads the token ids"),
        (GROUPS | {"num_expert_group": EXPERTS, "topk_group": 4}, "its groups have one expert each"),
        (GROUPS | {"num_expert_group": 3}, "groups: got 3; expected a divisor of the 16 experts"),
        ({"enable_eplb": True}, "load balancing is on"),
        ({"runner_cls": OwnRunner}, "the model has a runner of its own"),
    ],
)
def test_other_routing_stays_with_vllm(build, logged, options, reason):
    assert "_forward_impl" not in vars(build(**options))
    assert f"briskmoe leaves routing to vLLM: {reason}" in logged()


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("VLLM_BATCH_INVARIANT", True, "batch invariance is on"),
        ("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random", "the router is a RoutingSimulatorRouter"),
    ],
)
def test_settings_that_need_vllms_router(build, logged, monkeypatch, variable, value, reason):
    monkeypatch.setitem(vars(envs), variable, value)
    assert "_forward_impl" not in vars(build())
    assert f"briskmoe leaves routing to vLLM: {reason}" in logged()


def test_vllm_records_the_experts_that_it_chose(build, called):
    layer, captured = build(gate=linear()), []
    layer.router.set_capture_fn(captured.append)
    run(layer)
    assert [ids.shape for ids in captured] == [(12, 3)] and not called()


@pytest.mark.parametrize("ours", ["moe_block", "fused_moe"])
@pytest.mark.parametrize("skips", [True, False])
def test_padding_reads_no_expert_where_vllm_skips_it(build, called, ours, skips, monkeypatch):
    monkeypatch.setitem(vars(envs), "VLLM_MOE_SKIP_PADDING", skips)
    layer, is_padding = build(gate=linear() if ours == "moe_block" else None), torch.arange(130) % 5 == 3
    output, whole = run(layer, 128, is_padding=is_padding), run(layer, 128)
    assert called() == [ours]
    assert torch.equal(output, whole.masked_fill(is_padding[:128, None] & skips, 0))


def save(family, folder, seed=0):
    if family == "qwen3":
        return checkpoints.save("fp8_block", folder, seed)
    model = tiny_model("gpt_oss", torch.bfloat16)
    torch.manual_seed(seed)
    for parameter in model.model.layers[0].mlp.router.parameters():
        parameter.data.normal_(0, parameter.shape[-1] ** -0.5)
    return Experts.from_checkpoint(writers.save_gpt_oss_model(model, folder), 0)


def assert_block_matches(model, folder, experts, **options):
    x, output = vllm.run_block(model, **options)
    expected = vllm.block_in_float32(x, folder, experts)
    assert distance(output, expected) < vllm.BF16_ROUNDING


@pytest.mark.parametrize("mode", vllm.RELOAD_MODES)
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_a_models_gate_is_ours_and_is_updated_in_place(family, mode, called, logged, tmp_path):
    experts, transfer = save(family, tmp_path), WeightTransferConfig() if mode == "direct" else None
    with vllm.configured(model_config=vllm.model_config(tmp_path), weight_transfer_config=transfer):
        model = vllm.load_model()
        assert "briskmoe runs the gate and the top-k of short batches" in logged()
        assert_block_matches(model, tmp_path, experts)
        captured = _routing.moe_block.call_args.args[1]  # as a graph holds it
        experts = save(family, tmp_path, seed=1)
        vllm.reload_model(model, tmp_path, mode)
        assert_block_matches(model, tmp_path, experts)
        assert _routing.moe_block.call_args.args[1] is captured and called() == ["moe_block"]
        assert_block_matches(model, tmp_path, experts, repeats=11)  # a long batch
        assert not called()


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_a_block_compiles_to_vllms_op_without_a_gemm_or_logits(family, called, tmp_path, monkeypatch):
    monkeypatch.setattr(MoERunner, "_select_forward", lambda runner: torch.ops.vllm.moe_forward)  # a GPU's
    experts, graphs = save(family, tmp_path), []
    with vllm.configured(model_config=vllm.model_config(tmp_path)):
        model = vllm.load_model()
        block = model.model.layers[0].mlp
        block.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
        assert_block_matches(model, tmp_path, experts)
    assert called() == ["moe_block"]
    (op,) = (node for node in graphs[0].graph.nodes if node.target is torch.ops.vllm.moe_forward)
    assert op.args[1].meta["example_value"].numel() == 0 and "weight" not in graphs[0].code
