"""Whatever is done to a model's own weights and settings after it has run, the next call follows."""

import copy
import gc
import weakref

import accelerate
import peft
import pytest
import torch

from briskmoe.integrations.transformers import convert_experts
from support.tiny_models import distance, experts_of, logits_of, tiny_model

EXACT = 1e-4  # float32 on both sides, summed in different orders
each_way = pytest.mark.parametrize("fused", [False, True], ids=["in_place", "fuse_blocks"])


def twins(fused, family="glm4_moe", **settings):
    """Ours, which has run once, and the eager one."""
    eager = tiny_model(family, first_k_dense_replace=0, initializer_range=0.1, **settings)
    ours = copy.deepcopy(eager)
    if fused:
        convert_experts(ours, fuse_blocks=True)
    ours.set_experts_implementation("briskmoe")
    with torch.inference_mode():
        logits_of(ours)
    return ours, eager


def follows(change, ours, eager):
    before = logits_of(eager)
    ours, eager = (change(each) or each for each in (ours, eager))
    assert distance(logits_of(ours), logits_of(eager)) < EXACT < 0.01 < distance(logits_of(eager), before)
    return ours, eager


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@each_way
def test_writes_through_data_and_new_settings(fused, compiled):
    ours, eager = twins(fused)
    if compiled:
        torch.compiler.reset()
        for layer in ours.model.layers:
            layer.mlp.compile(fullgraph=True, backend="aot_eager")

    def write(model):
        block = model.model.layers[1].mlp
        for each in (
            block.parameters() if not fused else (block.gate.weight, block.shared_experts.up_proj.weight)
        ):
            each.data += each.data.flip(-1)

    def replace(model):
        block = model.model.layers[0].mlp
        owner, name = (block.gate, "weight") if fused else (block.experts, "down_proj")
        setattr(owner, name, torch.nn.Parameter(-getattr(owner, name).mT.contiguous().mT))

    def reroute(model):
        vars(model.model.layers[1].mlp.gate).update(top_k=3, routed_scaling_factor=2.5, norm_topk_prob=False)

    def activate(model):
        model.model.layers[1].mlp.experts.act_fn = torch.nn.GELU()

    for change in (write, replace, reroute, *[activate] * (not fused)):
        follows(change, ours, eager)


@each_way
def test_peft_before_and_after_merging(fused):
    parameters = ["mlp.gate.weight"] if fused else ["experts.gate_up_proj", "experts.down_proj"]
    modules = r".*shared_expert(_gate|\.\w+_proj)"

    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2, target_modules=modules, target_parameters=parameters, init_lora_weights=False
        )
        return peft.get_peft_model(model, config).eval()

    ours, eager = follows(adapt, *twins(fused, "qwen3_5_moe_text"))
    expected = logits_of(eager)
    assert distance(logits_of(ours.merge_and_unload()), expected) < EXACT


def test_layers_with_other_clamps_share_compiled_code():
    ours, eager = twins(False, "gpt_oss")
    torch.compiler.reset()
    for module in experts_of(ours):
        module.compile(fullgraph=True, backend="aot_eager")
    follows(lambda model: vars(experts_of(model)[1]).update(limit=0.5), ours, eager)


def test_offloaded_weights_are_not_kept():
    ours, eager = twins(False)
    accelerate.cpu_offload(ours, "cpu")
    seen = []
    module = experts_of(ours)[0]
    forward = module._old_forward
    module._old_forward = lambda *batch: seen.append(weakref.ref(module.down_proj)) or forward(*batch)
    tokens = torch.arange(8)[None]
    with torch.no_grad():
        assert distance(ours(tokens).logits, eager(tokens).logits) < EXACT
    gc.collect()
    assert module.down_proj.is_meta and seen[0]() is None


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_a_replayed_graph_sees_new_values_and_no_memory_is_held(family):
    eager = experts_of(tiny_model(family, torch.bfloat16, hidden=256, intermediate=128))[0]
    ours = copy.deepcopy(eager).cuda()
    ours.config._experts_implementation = "briskmoe"
    batch = torch.randn(16, 256).bfloat16(), torch.rand(16, 4).topk(2).indices, torch.rand(16, 2).bfloat16()
    on_gpu = [each.cuda() for each in batch]
    gc.collect()
    held = torch.cuda.memory_allocated()
    ours(*on_gpu)
    assert torch.cuda.memory_allocated() <= held
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(*on_gpu)
    for each in ours, eager:
        each.down_proj.data.neg_()
    graph.replay()
    assert distance(y.cpu(), eager.float()(batch[0].float(), batch[1], batch[2].float())) < 0.02
