"""transformers models give the same logits through briskmoe as through their own eager experts."""

import copy
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from briskmoe import Experts
from briskmoe.calls import dispatch
from briskmoe.integrations.transformers import convert_experts
from support.tiny_models import FAMILIES, distance, eager_twin, experts_of, logits_of, prompt, tiny_model

EXACT = 1e-4  # float32 on both sides, summed in different orders


@pytest.fixture
def calls(monkeypatch):
    """The format of the experts in each call that briskmoe serves."""
    formats, run = [], dispatch.moe

    def record(layer, *arguments):
        formats.append(layer.spec.up.format.name)
        return run(layer, *arguments)

    monkeypatch.setattr(dispatch, "moe", record)
    return formats


def test_importing_briskmoe_loads_no_integration(child_env):
    code = "import sys, briskmoe; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], env=child_env, text=True).split()
    assert "briskmoe" in loaded
    assert not {"transformers", "vllm", "huggingface_hub", "briskmoe.integrations"} & set(loaded)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_eager(family, calls):
    model = tiny_model(family)
    expected, names = logits_of(model), list(model.state_dict())
    model.set_experts_implementation("briskmoe")
    assert distance(logits_of(model), expected) < EXACT
    assert len(calls) == len(experts_of(model)) > 0
    assert list(model.state_dict()) == names
    assert distance(logits_of(convert_experts(model)), expected) < EXACT


def test_from_pretrained_generates_the_same_tokens(tmp_path, calls):
    model = tiny_model("granitemoe")
    model.save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="briskmoe")
    tokens = [each.generate(prompt(), max_new_tokens=4, do_sample=False) for each in (model, ours)]
    assert torch.equal(*tokens)
    assert len(calls) == 2 * 4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"hidden_act": "gelu"}),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("minimax_m3_vl_text", {"num_local_experts": 4, "swiglu_alpha": 1.5, "swiglu_limit": 3.0}),
        ("nemotron_h", {"n_routed_experts": 4, "layers_block_type": ["attention", "moe"]}),
    ],
    ids=["gelu", "gelu_tanh", "swiglu", "relu2_without_gate"],
)
def test_other_activations(family, settings, calls):
    model = tiny_model(family, **settings)
    expected = logits_of(model)
    assert distance(logits_of(convert_experts(model)), expected) < EXACT
    assert calls


def test_llama4_whose_experts_have_no_dispatch(calls):
    model = tiny_model("llama4_text", num_local_experts=4, intermediate_size_mlp=64, head_dim=32)
    expected = logits_of(model)
    assert distance(logits_of(convert_experts(model)), expected) < EXACT
    assert len(calls) == 2


def clamp_of_the_product(z):
    gate, up = z.chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).clamp(-7, 7)


def undeclared_clamp(z):
    gate, up = z.clamp(max=500).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@pytest.mark.parametrize(
    "change",
    [
        {"act_fn": torch.nn.Mish()},
        {"_apply_gate": clamp_of_the_product, "limit": 7},
        {"_apply_gate": undeclared_clamp},
    ],
    ids=["mish", "clamped_product", "undeclared_clamp"],
)
def test_an_unknown_activation_is_refused_before_anything_is_freed(change):
    model = tiny_model("mixtral")
    for name, value in change.items():
        setattr(experts_of(model)[1], name, value)
    expected = logits_of(model)
    with pytest.raises(ValueError, match="does not recognise"):
        convert_experts(model, "mxfp4")
    assert torch.equal(logits_of(model), expected)
    model.set_experts_implementation("briskmoe")
    with pytest.raises(ValueError, match="does not recognise"):
        logits_of(model)


@pytest.mark.parametrize("format", ["fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4_group"])
def test_conversion_quantizes_and_frees_the_originals(format, calls):
    model = tiny_model("qwen3_moe")
    originals = [weakref.ref(tensor) for module in experts_of(model) for tensor in module.parameters()]
    convert_experts(model, format, precision="a16")
    assert [original() for original in originals] == [None] * 4
    assert distance(logits_of(model), logits_of(eager_twin(tiny_model("qwen3_moe"), model))) < EXACT
    assert calls == [format] * 2


def test_a_failed_conversion_leaves_a_model_that_runs():
    model = tiny_model("qwen3_moe")
    expected = logits_of(model)
    with pytest.raises(ValueError, match="format: got 'int3'"):
        convert_experts(model, "int3")
    with pytest.raises(ValueError, match="group_size: got 64"):
        convert_experts(model, "int4_group", group_size=64)
    assert torch.equal(logits_of(model), expected)
    with pytest.raises(ValueError, match="already converted"):
        convert_experts(convert_experts(model))
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        convert_experts(tiny_model("llama"))


@pytest.mark.parametrize(
    ("format", "block", "expert_dtype"),
    [("fp8_block", (128, 128), "fp8"), ("mxfp8", (1, 32), "fp8"), ("mxfp4", (128, 128), "fp4")],
)
def test_fp8_experts_keep_their_values(format, block, expert_dtype, calls):
    model = tiny_model("qwen3_moe", hidden=256, intermediate=384, expert_dtype=expert_dtype, swiglu_limit=3.0)
    original = experts_of(model)[0]
    experts = Experts.from_float(original.gate_up_proj, original.down_proj, format)
    scale_format = "float" if format == "fp8_block" else "ue8m0"
    # transformers 5.17 reads expert_dtype from the model's config, and 5.27 from this one.
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_format, expert_dtype=expert_dtype)
    replace_with_fp8_linear(model, [], config)
    module, plain = experts_of(model)[0], experts.state_dict()
    for name, stack in (("gate_up_proj", "w1"), ("down_proj", "w2")):
        for theirs, ours in ((name, stack), (f"{name}_scale_inv", f"{stack}_scale")):
            held = getattr(module, theirs)
            setattr(module, theirs, torch.nn.Parameter(plain[ours].view(held.dtype).view(held.shape), False))
    model.set_experts_implementation("briskmoe")
    x, weights, ids = torch.randn(32, 256), torch.rand(32, 2), torch.rand(32, 4).topk(2).indices
    w1, w2 = experts.dequantize()
    hidden = module._apply_gate(torch.einsum("th,tknh->tkn", x, w1[ids]))
    expected = torch.einsum("tki,tkhi,tk->th", hidden, w2[ids], weights)
    assert (module(x, ids, weights) - expected).norm() < 0.06 * expected.norm()
    assert calls == [format]


@pytest.mark.parametrize("converted", [False, True])
def test_one_graph_under_torch_compile(converted, calls):
    model = tiny_model("qwen3_moe")
    expected = logits_of(model)
    model.set_experts_implementation("briskmoe")
    if converted:
        convert_experts(model)
    copied_inputs = []

    def backend(graph, inputs):
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs):
            if not node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"):
                copied_inputs.append(value.shape)
        return graph

    model.compile(fullgraph=True, backend=backend)
    assert distance(logits_of(model), expected) < EXACT
    assert len(calls) == 2
    assert copied_inputs == [prompt().shape]  # a CUDA graph would copy these at every step


def test_a_converted_model_is_restored_with_load_state_dict():
    model = convert_experts(tiny_model("qwen3_moe"), "mxfp4")
    other = convert_experts(AutoModelForCausalLM.from_config(copy.deepcopy(model.config)).eval(), "mxfp4")
    assert not torch.equal(logits_of(other), logits_of(model))
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits_of(other), logits_of(model))
    assert torch.equal(logits_of(pickle.loads(pickle.dumps(model))), logits_of(model))


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "fp8_block"), ("gpt_oss", "mxfp4")])
def test_a_converted_layer_on_the_gpu_matches_the_cpu(family, format):
    on_cpu = experts_of(
        convert_experts(tiny_model(family, hidden=256, intermediate=128), format, precision="a16")
    )[0]
    on_gpu = copy.deepcopy(on_cpu).cuda()
    batch = torch.randn(16, 256).bfloat16().float(), torch.rand(16, 4).topk(2).indices, torch.rand(16, 2)
    assert distance(on_gpu(*(tensor.cuda() for tensor in batch)).cpu(), on_cpu(*batch)) < 0.02
