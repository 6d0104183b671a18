"""Linear layers and shared experts, on vLLM's own parameters."""

import contextlib
import re
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from vllm import _custom_ops, envs
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config import CompilationConfig, CompilationMode, WeightTransferConfig, get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import PlatformEnum

from briskmoe.calls import dispatch
from briskmoe.integrations.engines import dense, shared_expert
from briskmoe.integrations.vllm import _dense, _ranges, register
from briskmoe.kernels.nvidia.mma import limits
from serve_engine import count_dense_layers, count_shared_experts
from support import engine_checkpoints as checkpoints
from support import vllm_layers as vllm
from support.stand_ins import cutlass
from support.tiny_models import distance
from support.tuning_helpers import H100

MODELS = {
    "glm4_moe": "unquantized",
    "glm4_moe+fp8_block": "fp8_block",
    "glm4_moe+compressed_channel": "fp8_channel",
    "glm4_moe+fp8_dynamic": "fp8_tensor",
}
FP8_ROUNDING = 2**-4  # of vLLM's activations


@pytest.fixture(autouse=True)
def vllms_kernels(monkeypatch):
    cutlass.install(monkeypatch)
    monkeypatch.setattr(grouped_topk_router, "grouped_topk", grouped_topk_router.grouped_topk.__wrapped__)

    def topk_softmax(weights, ids, unused, logits, renormalize, **padding):
        assert renormalize
        top, ids[:] = logits.float().topk(ids.shape[1])
        weights[:] = top.softmax(-1)

    monkeypatch.setattr(_custom_ops, "topk_softmax", topk_softmax)


@pytest.fixture
def spies(monkeypatch):
    spies = Mock(dense=Mock(wraps=dispatch.dense), block=Mock(wraps=shared_expert.run_block))
    monkeypatch.setattr(dispatch, "dense", spies.dense)
    monkeypatch.setattr(shared_expert, "run_block", spies.block)
    return spies


@pytest.fixture
def load(tmp_path):
    def model(name="glm4_moe", **settings):
        checkpoints.save_model(name, tmp_path)
        stack.enter_context(vllm.configured(model_config=vllm.model_config(tmp_path), **settings))
        return vllm.load_model()

    with contextlib.ExitStack() as stack, torch.inference_mode():
        yield model


def rows(count):
    return torch.randn(200, 256, generator=torch.Generator().manual_seed(0))[:count].bfloat16()


def run_block(model, count):
    with set_forward_context(None, get_current_vllm_config()):
        return model.model.layers[0].mlp(rows(count))


def assert_qkv_matches(linear, folder, count):
    expected = checkpoints.projected(rows(count), folder, "self_attn", "qkv")
    assert distance(linear(rows(count))[0], expected) < vllm.BF16_ROUNDING


@pytest.mark.parametrize("name", MODELS)
def test_short_batches_are_ours_and_long_ones_vllms(name, load, spies, logged, tmp_path):
    model = load(name)
    linear = model.model.layers[0].self_attn.qkv_proj
    assert f"briskmoe runs short batches of {MODELS[name]} linear layers" in logged()
    assert count_dense_layers(model) == 4
    most = dense.MOST_ROWS["sm_90"][8 * linear.weight.itemsize]
    for count in (1, most):
        assert_qkv_matches(linear, tmp_path, count)
    assert spies.dense.call_args.args[0].up.codes.data_ptr() == linear.weight.data_ptr()
    long = linear(rows(most + 1))[0]
    assert spies.dense.call_count == 2
    del linear.quant_method.apply
    assert torch.equal(long, linear(rows(most + 1))[0])


@pytest.mark.parametrize("name", MODELS)
def test_one_compiled_graph_serves_both(name, load, spies):
    linear, graphs = load(name).model.layers[0].self_attn.qkv_proj, []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled, long = torch.compile(linear, fullgraph=True, backend=backend), rows(100)
    torch._dynamo.mark_dynamic(long, 0)
    outputs = [compiled(x)[0] for x in (long, rows(3))]
    assert len(graphs) == 1 and spies.dense.call_count == 1
    for output in outputs:
        assert distance(output, linear(rows(len(output)))[0]) < vllm.BF16_ROUNDING


def compiled_ops(linear, compile_range):
    """What is left of the layer when vLLM hands its graph to Inductor for that range."""
    graphs, x = [], rows(100)
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph) or graph)
    torch._dynamo.reset()
    torch._dynamo.mark_dynamic(x, 0)
    with pass_context(compile_range):
        torch.compile(linear, fullgraph=True, backend=backend)(x)
    return [str(node.target) for node in graphs[0].graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("name", ["glm4_moe", "glm4_moe+fp8_block"])
def test_short_batches_get_a_range_and_long_ones_compile_to_vllms_own_steps(name, load):
    linear = load(name).model.layers[0].self_attn.qkv_proj
    short, long = get_current_vllm_config().compilation_config.get_compile_ranges()
    assert short.end == dense.MOST_ROWS["sm_90"][8 * linear.weight.itemsize]
    ours, others = (
        [op for op in compiled_ops(linear, each) if op != "aten.clone.default"] for each in (short, long)
    )
    assert ours[0] == "briskmoe.engine_linear.default" and set(ours[1:]) <= {"aten.add.Tensor"}
    del linear.quant_method.apply
    assert others == [op for op in compiled_ops(linear, long) if op != "aten.clone.default"]


@pytest.mark.parametrize(
    ("mode", "backend", "lacks"),
    [("VLLM_COMPILE", "inductor", False), ("VLLM_COMPILE", "eager", True), ("DYNAMO_TRACE_ONCE", "", True)],
)
def test_only_inductor_under_vllms_compiler_has_ranges(mode, backend, lacks):
    assert _ranges.lacks_ranges(CompilationConfig(mode=CompilationMode[mode], backend=backend)) == lacks


@pytest.mark.parametrize("name", [*MODELS, "qwen3_next"])
def test_the_shared_expert_is_in_the_block(name, load, spies, tmp_path):
    model = load(name)
    short, long = run_block(model, 12), run_block(model, 200)
    assert count_shared_experts(model) == spies.block.call_count == 1
    expected = checkpoints.block_in_float32(rows(200), tmp_path)
    assert distance(short, expected[:12]) < 2 * vllm.BF16_ROUNDING
    assert distance(long[:12], expected[:12]) < (FP8_ROUNDING if "+" in name else 2 * vllm.BF16_ROUNDING)


def test_a_block_compiles_to_one_op(load, spies):
    model, graphs = load(), []
    eager = run_block(model, 12)
    torch._dynamo.reset()
    block = model.model.layers[0].mlp
    block.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert torch.equal(run_block(model, 12), eager) and spies.block.call_count == 2
    assert "moe_forward(" in graphs[0].code and not re.search(r"weight| [+*]=? ", graphs[0].code)


@pytest.mark.parametrize("mode", vllm.RELOAD_MODES)
@pytest.mark.parametrize("name", MODELS)
def test_an_update_reaches_what_a_graph_holds(name, mode, load, spies, tmp_path):
    model = load(name, weight_transfer_config=WeightTransferConfig() if mode == "direct" else None)
    linear = model.model.layers[0].self_attn.qkv_proj
    before = linear(rows(2))[0], run_block(model, 2)
    captured = spies.dense.call_args.args[0], spies.block.call_args.args[1].shared
    vllm.reload_model(model, checkpoints.save_model(name, tmp_path, seed=1), mode)
    assert_qkv_matches(linear, tmp_path, 2)
    after = run_block(model, 2)
    assert distance(after, checkpoints.block_in_float32(rows(2), tmp_path)) < 2 * vllm.BF16_ROUNDING
    assert distance(after, before[1]) > 0.1 and distance(linear(rows(2))[0], before[0]) > 0.1
    assert (
        spies.dense.call_args.args[0] is captured[0] and spies.block.call_args.args[1].shared is captured[1]
    )


def test_a_weight_that_moves_is_followed(load):
    linear = load().model.layers[0].self_attn.qkv_proj
    before = torch.ops.briskmoe.engine_linear(rows(2), linear.weight, None, len(linear.weight))
    linear.weight.data = -linear.weight.data
    assert torch.equal(
        torch.ops.briskmoe.engine_linear(rows(2), linear.weight, None, len(linear.weight)), -before
    )


def test_a_size_without_a_kernel_stays_with_vllm():
    with vllm.configured():
        model, lines = torch.nn.Sequential(ReplicatedLinear(64, 40, params_dtype=torch.bfloat16)), []
    assert not dense.take_linears(model, ReplicatedLinear, _dense.matrix_of, lines.append, "vLLM")
    assert len(lines) == 1 and "40" in lines[0]


def test_weights_that_only_the_portable_kernels_read_stay_with_vllm(monkeypatch):
    monkeypatch.setattr(limits, "interpreting", lambda: False)
    monkeypatch.setattr(dispatch, "target_for", lambda device: H100)
    with vllm.configured():
        model, lines = torch.nn.Sequential(ReplicatedLinear(64, 64, params_dtype=torch.bfloat16)), []
    model[0].weight.data = model[0].weight.data.T
    assert not dense.take_linears(model, ReplicatedLinear, _dense.matrix_of, lines.append, "vLLM")
    assert len(lines) == 1 and "aligned runs of 16 bytes" in lines[0]


def test_only_kernels_that_keep_rows_are_known():
    for table, known in (
        (kernels._POSSIBLE_FP8_KERNELS, _dense._FP8_KERNELS),
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, _dense._BLOCK_KERNELS),
    ):
        makers = {_dense._maker_of(each.__name__) for each in table[PlatformEnum.CUDA]}
        assert {"Marlin", "Humming"} <= makers - set(known) and set(known) <= makers


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: patch.setitem(vars(envs), "VLLM_BATCH_INVARIANT", True), "batch invariance is on"),
        (
            lambda patch: patch.setattr(_ranges, "lacks_ranges", lambda config: True),
            "without Inductor's ranges",
        ),
        (lambda patch: patch.setattr(_dense, "_BLOCK_KERNELS", ()), "lays out their weights in its own way"),
        (lambda patch: patch.setattr(_dense, "_features", Mock(is_tested=lambda: False)), "is untested"),
        (
            lambda patch: patch.setattr(dense, "borrowed_layer", Mock(side_effect=OSError("odd"))),
            "OSError: odd",
        ),
    ],
)
def test_what_leaves_both_to_vllm(change, reason, load, logged, monkeypatch):
    change(monkeypatch)
    model = load("glm4_moe+fp8_block")
    assert count_dense_layers(model) == count_shared_experts(model) == 0
    (line,) = (each for each in logged() if "linear layers" in each)
    assert line.startswith("briskmoe leaves linear layers to vLLM") and reason in line


def test_a_loader_with_other_parameters_still_loads(logged, monkeypatch):
    monkeypatch.setattr(BaseModelLoader, "load_model", lambda self, config: config)
    _dense.install()
    model = torch.nn.Module()
    assert BaseModelLoader.load_model(None, config=model) is model
    assert any(each.startswith("briskmoe leaves linear layers to vLLM") for each in logged())


def test_an_unmeasured_card_keeps_its_linear_layers(load, logged, monkeypatch):
    monkeypatch.setattr(dense, "is_forced", lambda: False)  # the experts stay forced
    monkeypatch.setattr(dense, "architecture_of", lambda device: "sm_89")
    assert count_dense_layers(load("glm4_moe+fp8_block")) == 0
    assert any("linear layers to vLLM: they have not been measured on sm_89" in each for each in logged())


def test_the_setting_turns_both_off_and_keys_the_compile_cache(load, monkeypatch):
    before = envs.compile_factors()
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setattr(BaseModelLoader, "load_model", BaseModelLoader.load_model.__wrapped__)
    monkeypatch.setenv("BRISKMOE_DENSE", "0")
    register()
    model = load()
    assert count_dense_layers(model) == count_shared_experts(model) == 0
    assert {key for key, value in envs.compile_factors().items() if value != before[key]} == {
        "BRISKMOE_DENSE"
    }
