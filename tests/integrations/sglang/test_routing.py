"""Which blocks the plug-in routes, and that they then choose as SGLang's own router does."""

import sys
from unittest.mock import Mock

import pytest
import torch
import transformers

import briskmoe
from briskmoe.integrations import sglang as plugin
from support import checkpoint_writers as writers
from support import engine_checkpoints
from support.stand_ins.sglang_cpu import as_rank, load_layer, load_model, updater_of
from support.tiny_models import distance, random_model, tiny_model

ROUTES = "briskmoe runs the gate and the top-k of short batches"


@pytest.fixture(autouse=True)
def moe_block(monkeypatch):
    monkeypatch.setattr(briskmoe, "moe_block", spy := Mock(wraps=briskmoe.moe_block))
    return spy


def save(family, folder):
    if family == "qwen3_moe":
        engine_checkpoints.save("fp8_block", folder)
    elif family == "gpt_oss":
        writers.save_gpt_oss_model(tiny_model(family, torch.bfloat16), folder)
    else:
        sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, hidden_size=128)
        sizes |= dict(shared_expert_intermediate_size=0, num_hidden_layers=1, vocab_size=96)
        config = transformers.Qwen2MoeConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
        random_model(transformers.AutoModelForCausalLM, config, torch.bfloat16).save_pretrained(folder)


def block_of(model):
    block = model.model.layers[0].mlp
    block.topk.forward = block.topk.forward_native  # the others need SGLang's compiled kernels
    return block


def run(block, tokens=8):
    x = torch.randn(129, block.experts.hidden_size, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.inference_mode():
        return block(x[:tokens])


def assert_as_sglang(block, moe_block):
    """SGLang routes the longer batch."""
    moe_block.reset_mock()
    assert distance(run(block), run(block, 129)[:8]) < 2**-6
    assert moe_block.call_count == 1


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen2_moe"])
def test_a_models_gate_is_ours(family, moe_block, reasons, tmp_path):
    save(family, tmp_path)
    assert_as_sglang(block_of(load_model(tmp_path)), moe_block)
    assert ROUTES in reasons()


def test_the_gate_is_updated_in_place(moe_block, tmp_path):
    for seed in (0, 1):
        engine_checkpoints.save("bf16", tmp_path / str(seed), seed)
    run(block := block_of(model := load_model(tmp_path / "0")))
    captured = moe_block.call_args.args[1]  # as a graph holds it
    assert updater_of(model, tmp_path / "0").update_weights_from_disk(str(tmp_path / "1"), "auto")[0]
    assert_as_sglang(block, moe_block)
    assert moe_block.call_args.args[1] is captured


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_runs_its_own_experts(rank, moe_block, tmp_path):
    from sglang.srt.model_loader.loader import set_default_torch_dtype
    from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    engine_checkpoints.save("bf16", tmp_path)
    with as_rank(rank, ep=2):  # which has no process group for a whole model
        with set_default_torch_dtype(torch.bfloat16):
            block = Qwen3MoeSparseMoeBlock(0, transformers.AutoConfig.from_pretrained(tmp_path))
        block.gate.weight.data.copy_(torch.eye(4, 256))
        block.experts.quant_method.block, block.topk.forward = block, block.topk.forward_native
        load_layer(block.experts, tmp_path)
        short, long = run(block).float(), run(block, 129)[:8].float()
    assert moe_block.call_count == 1 and (short - long).norm() < 2**-6 * long.norm()


def test_padding_reads_no_expert(moe_block, tmp_path):
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    save("qwen3_moe", tmp_path)
    block, real_rows = block_of(load_model(tmp_path)), torch.tensor(5, dtype=torch.int32)
    whole = run(block)
    with forward_context(ForwardContext(None, moe_num_token_non_padded=lambda: real_rows)):
        padded = run(block)
    assert moe_block.call_count == 2 and distance(padded[:5], whole[:5]) < 2**-7 and not padded[5:].any()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: patch.setattr(f"{plugin.__name__}._routing.RELEASE", "9.9"), "SGLang 9.9 is untested"),
        (
            lambda patch: patch.setitem(sys.modules, f"{plugin.__name__}._routing", None),
            "ModuleNotFoundError",
        ),
        (lambda patch: patch.setenv("SGLANG_SIMULATE_UNIFORM_EXPERTS", "1"), "routing is simulated"),
    ],
)
def test_losing_the_router_does_not_cost_the_experts(change, reason, reasons, monkeypatch, tmp_path):
    change(monkeypatch)
    save("qwen3_moe", tmp_path)
    assert "forward_normal" not in vars(block_of(load_model(tmp_path)))
    serves, leaves = (each for each in reasons() if "linear layers" not in each)
    assert serves == "briskmoe serves fp8_block experts" and reason in leaves
