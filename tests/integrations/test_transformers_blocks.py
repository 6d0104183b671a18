"""With `fuse_blocks`, a model gives the logits that its own routers and shared experts give."""

import copy
import pickle
from unittest.mock import Mock

import pytest
import torch

from briskmoe.integrations.transformers import _blocks, convert_experts, load_model
from support.tiny_models import FAMILIES, distance, experts_of, logits_of, prompt, tiny_model

EXACT = 1e-4  # float32 on both sides, summed in different orders
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("deepseek_v3", GROUPS | {"n_shared_experts": 2, "hidden_act": "gelu"}),
    ("glm4_moe", GROUPS | {"norm_topk_prob": False, "routed_scaling_factor": 1.5}),
]


@torch.no_grad()
def randomize_blocks(model, seed=0):
    """So that biases and shared experts weigh in the logits. bf16 holds the values exactly."""
    torch.manual_seed(seed)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if any(part in name for part in (".gate.", ".router.", ".shared_expert")):
            tensor.copy_((torch.randn(tensor.shape) * 0.15).bfloat16())
    return model


@pytest.fixture
def moe_block(monkeypatch):
    monkeypatch.setattr(_blocks, "moe_block", Mock(wraps=_blocks.moe_block))
    return _blocks.moe_block


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_logits_match_eager(family, settings, moe_block):
    model = randomize_blocks(tiny_model(family, **settings))
    expected = logits_of(model)
    assert distance(logits_of(convert_experts(model, fuse_blocks=True)), expected) < EXACT
    assert moe_block.call_count == len(experts_of(model))


def test_it_follows_new_weights_also_in_copies(moe_block):
    eager = randomize_blocks(tiny_model("qwen3_5_moe_text"))
    model = convert_experts(copy.deepcopy(eager), fuse_blocks=True)
    logits_of(model)
    for seed, each in enumerate([copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model], 1):
        expected = logits_of(randomize_blocks(eager, seed))
        assert distance(logits_of(randomize_blocks(each, seed)), expected) < EXACT
    assert moe_block.call_count == 4 * 2


def test_it_compiles_whole():
    model = randomize_blocks(tiny_model("deepseek_v3"))
    expected, graphs = logits_of(model), []
    convert_experts(model, fuse_blocks=True)
    model.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert distance(logits_of(model), expected) < EXACT
    assert "moe_block" in graphs[0].code


def test_it_is_saved_as_any_converted_model(tmp_path):
    model = convert_experts(randomize_blocks(tiny_model("glm4_moe")), "fp8_channel", fuse_blocks=True)
    expected = logits_of(model)
    model.save_pretrained(tmp_path)
    assert distance(logits_of(load_model(tmp_path, dtype=torch.float32)), expected) < EXACT


@torch.no_grad()
def test_router_logits_are_still_given():
    eager = randomize_blocks(tiny_model("qwen3_moe"))
    model = convert_experts(copy.deepcopy(eager), fuse_blocks=True)
    ours, theirs = (each(prompt(), output_router_logits=True).router_logits for each in (model, eager))
    assert distance(torch.stack(ours), torch.stack(theirs)) < EXACT


def test_other_blocks_are_refused_before_anything_is_freed():
    model = tiny_model("olmoe", num_experts=4)
    with pytest.raises(ValueError, match=r"fuse_blocks: got .* OlmoeSparseMoeBlock;"):
        convert_experts(model, fuse_blocks=True)
    assert all(hasattr(each, "down_proj") for each in experts_of(model))


@pytest.mark.parametrize("part", ["experts", "shared_expert", "shared_expert.up_proj"])
def test_hooks_on_its_parts_still_run(part):
    eager = randomize_blocks(tiny_model("qwen3_5_moe_text"))
    model = convert_experts(copy.deepcopy(eager), fuse_blocks=True)
    for each in model, eager:
        each.model.layers[0].mlp.get_submodule(part).register_forward_hook(lambda _, inputs, y: -y)
    assert distance(logits_of(model), logits_of(eager)) < EXACT
