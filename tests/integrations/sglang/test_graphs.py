"""SGLang's real layers under CUDA graphs. Without a GPU, a replay is another call."""

from unittest.mock import Mock

import pytest
import torch

import briskmoe
from briskmoe.calls import dispatch
from briskmoe.formats.registry import FORMATS
from briskmoe.integrations.engines import shared_expert
from support import engine_checkpoints
from support.oracles import oracle
from support.stand_ins.sglang_cpu import (
    DEVICE,
    batch,
    build_layer,
    forward,
    layer_of,
    load_layer,
    load_model,
    quant_config_of,
    updater_of,
)

if DEVICE == "cuda":  # for the self-check, SGLang builds its own kernels with nvcc, which takes minutes
    pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900, method="thread")]

# A convention for each format. The last two are built alone, with the method that SGLang takes on a GPU.
LAYERS = dict.fromkeys(("bf16", "fp8_static", "compressed_channel", "fp8_block", "modelopt_mxfp8"))
LAYERS |= dict.fromkeys(("quark_mxfp4", "modelopt_nvfp4", "compressed_int4", "compressed_int8"))
LAYERS |= {"gptq_channel": "gptq_marlin", "compressed_w8a8": "w8a8_int8"}
assert {engine_checkpoints.CONVENTIONS[name].format for name in LAYERS} == set(FORMATS)


def captured(call):
    if DEVICE == "cpu":
        return call
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        result = call()
    return lambda keeps_inputs_alive=call: graph.replay() or result


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_each_format(name, reasons, tmp_path):
    first, second = (engine_checkpoints.save(name, tmp_path / str(seed), seed) for seed in (0, 1))
    if method := LAYERS[name]:
        with torch.device(DEVICE):
            layer = build_layer(quant_config_of(tmp_path / "0", method))
        load_layer(layer, tmp_path / "0")
    else:
        layer = layer_of(model := load_model(tmp_path / "0"))
    assert f"briskmoe serves {first.format} experts" in reasons()
    replays = {}
    for tokens in (3, 200):
        x, weights, ids = batch(tokens)
        ids[-1] = -1  # padding
        held = [torch.zeros_like(each, device=DEVICE) for each in (x, weights, ids)]
        replays[captured(lambda held=held: forward(layer, *held))] = x, weights, ids
        for each, values in zip(held, (x, weights, ids)):
            each.copy_(values)

    def assert_replays(saved):
        bound = oracle.WHOLE_ERROR[layer.quant_method._packed.experts.precision]
        for replay, (x, *routing) in replays.items():
            got = replay().cpu()
            assert oracle.relative_error(got, briskmoe.fused_moe(x.float(), saved, *routing)) < bound
            assert not got[-1].any()

    assert_replays(first)
    if method:
        layer.quant_method.restore_weights_before_loading(layer)
        load_layer(layer, tmp_path / "1")
    else:
        assert updater_of(model, tmp_path / "0").update_weights_from_disk(str(tmp_path / "1"), "auto")[0]
    assert_replays(second)


@pytest.mark.parametrize("name", ["bf16", "gpt_oss"])
@torch.no_grad()
def test_a_block_routes_a_padded_batch(name, tmp_path):
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    block = load_model(engine_checkpoints.save_model(name, tmp_path)).model.layers[0].mlp
    x, real_rows = batch(8)[0].to(DEVICE), torch.tensor(8, dtype=torch.int32, device=DEVICE)
    with forward_context(ForwardContext(None, moe_num_token_non_padded=lambda: real_rows)):
        replay = captured(lambda: block(x))
        real_rows.fill_(5)
        got = replay().cpu()
    gate = block.router if name == "gpt_oss" else block.gate
    logits = x.float() @ gate.weight.float().T + (0 if gate.bias is None else gate.bias)
    top, ids = logits.cpu().topk(block.topk.topk_config.top_k)
    saved = briskmoe.Experts.from_checkpoint(tmp_path, 0)
    expected = briskmoe.fused_moe(x.cpu().float(), saved, top.softmax(-1), ids)
    assert oracle.relative_error(got[:5], expected[:5]) < oracle.WHOLE_ERROR["a16"] and not got[5:].any()


@pytest.mark.parametrize("kind", ["", "+fp8_block", "+compressed_channel", "+fp8_dynamic"])
@torch.no_grad()
def test_linear_layers_and_the_shared_expert(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "dense", Mock(wraps=dispatch.dense))
    monkeypatch.setattr(shared_expert, "run_block", Mock(wraps=shared_expert.run_block))
    if DEVICE == "cpu":  # compressed-tensors asks for it
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *unused: (9, 0))
    folders = [engine_checkpoints.save_model(f"qwen2_moe{kind}", tmp_path / str(n), n) for n in (0, 1)]
    model, x = load_model(folders[0]), batch(8)[0]
    layer, held = model.model.layers[0], x.to(DEVICE)
    project, block = captured(lambda: layer.self_attn.qkv_proj(held)[0]), captured(lambda: layer.mlp(held))

    def assert_replays(folder):
        expected = engine_checkpoints.projected(x, folder, "self_attn", "qkv")
        assert oracle.relative_error(project().cpu(), expected) < oracle.WHOLE_ERROR["a16"]
        bound = oracle.WHOLE_ERROR[layer.mlp.experts.quant_method._packed.experts.precision]
        assert oracle.relative_error(block().cpu(), engine_checkpoints.block_in_float32(x, folder)) < bound

    assert_replays(folders[0])
    assert dispatch.dense.called and shared_expert.run_block.called
    if kind in ("", "+fp8_block"):  # SGLang cannot load into the weights that it has transposed
        assert updater_of(model, folders[0]).update_weights_from_disk(str(folders[1]), "auto")[0]
        assert_replays(folders[1])
