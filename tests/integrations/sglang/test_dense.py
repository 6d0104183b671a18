"""Which batches of linear layers and shared experts stay with SGLang. test_graphs.py has the others."""

from unittest.mock import Mock

import pytest
import torch
from sglang.srt.runtime_context import get_exec, get_parallel

from briskmoe.calls import dispatch
from briskmoe.integrations.engines import shared_expert
from serve_engine import count_dense_layers
from support import engine_checkpoints
from support.stand_ins.sglang_cpu import batch, load_model
from support.tiny_models import distance


@pytest.fixture
def folder(tmp_path):
    return engine_checkpoints.save_model("qwen2_moe", tmp_path)


@torch.no_grad()
def test_one_compiled_graph_serves_short_and_long_batches(folder, monkeypatch):
    monkeypatch.setattr(dispatch, "dense", Mock(wraps=dispatch.dense))
    linear, graphs = load_model(folder).model.layers[0].self_attn.qkv_proj, []
    compiled = torch.compile(
        lambda x: linear.quant_method.apply(linear, x, linear.bias),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, inputs: graphs.append(graph) or graph,
    )
    for x in (batch(100)[0], batch(3)[0]):
        assert distance(compiled(x), engine_checkpoints.projected(x, folder, "self_attn", "qkv")) < 2**-7
    assert len(graphs) == dispatch.dense.call_count == 1


@torch.no_grad()
def test_a_long_batch_has_sglangs_shared_expert_and_the_same_sum(folder, monkeypatch):
    from sglang.srt.models import qwen2_moe

    def gate_and_add(x, gate, shared, routed):
        routed += (x @ gate).sigmoid()[:, None] * shared

    monkeypatch.setattr(qwen2_moe, "fused_gate_sigmoid_mul_add", gate_and_add)  # a GPU's kernel
    monkeypatch.setattr(shared_expert, "run_block", Mock(wraps=shared_expert.run_block))
    block, x = load_model(folder).model.layers[0].mlp, batch(129)[0]
    block.topk.forward = block.topk.forward_native
    block.shared_expert.act_fn.forward = block.shared_expert.act_fn.forward_native
    assert distance(block(x[:8]), block(x)[:8]) < 2**-6 and shared_expert.run_block.call_count == 1


def test_a_dummy_start_is_served(folder):
    assert count_dense_layers(load_model(folder, "dummy")) == 4


def test_weights_that_are_cut_while_decoding_stay_with_sglang(folder, reasons):
    with get_parallel().override(enable_cp_decode_attn_tp=True):
        assert not count_dense_layers(load_model(folder))
    assert any("cuts their weights anew" in each for each in reasons())


def test_deterministic_inference_leaves_both(folder, reasons):
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        model = load_model(folder)
    assert not count_dense_layers(model) and "forward" not in vars(model.model.layers[0].mlp)
    assert "briskmoe leaves linear layers to SGLang: deterministic inference is on" in reasons()
