"""For every MoE model type that transformers knows, the config reader gives the layers that it builds."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from briskmoe import Activation
from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.shapes import read_shapes
from briskmoe.checkpoints.sources import Folder
from briskmoe.integrations.transformers._llama4 import adapt_blocks
from briskmoe.integrations.transformers._modules import check_module

MODELS = Path(transformers.__file__).parent / "models"
# Settings that have no default, or one that no kernel takes, and others that a default would not exercise.
_GEMMA = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96}
_DEEPSEEK = {"num_experts_per_tok": 6, "moe_intermediate_size": 1408}
SETTINGS = {
    "bailing_hybrid": {"num_hidden_layers": 4, "expert_swiglu_limit_list": [0, 0, 0, 4]},
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"hidden_size": 2048}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 768},
    "qwen4_exp_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2},
    "deepseek_ocr2_text": _DEEPSEEK | {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": _DEEPSEEK,
    "diffusion_gemma_text": _GEMMA,
    "doge": {"is_moe": True},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 2},
    "gemma4_text": _GEMMA | {"enable_moe_block": True},
    "hunyuan_v1_moe": {"num_hidden_layers": 2, "num_experts": 8, "moe_topk": [2, 4], "head_dim": 128},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "nemotron_h": {"moe_intermediate_size": 1856, "moe_latent_size": 1024},
    "step3p5": {"num_hidden_layers": 5, "swiglu_limits": [0, 0, 0, 0, 7]},
}
REFUSED = {
    "doge": "single neurons",
    "ergo": "norm on each expert's output",
    "muse_spark": "norm on each expert's output",
    "nllb-moe": "'relu'",
    "vitpose_backbone": "as a mixture of experts has",
    "switch_transformers": "'relu'",
}


def moe_model_types():
    """One for each family: that of the whole model, which is the first that AutoModel knows."""
    families = {}
    for model_type in sorted(CONFIG_MAPPING_NAMES, key=lambda name: (name not in MODEL_MAPPING_NAMES, name)):
        family = model_type_to_module_name(model_type)
        if family not in families or family == model_type:
            families[family] = model_type
    for family, model_type in sorted(families.items()):
        sources = (path.read_text("utf-8") for path in (MODELS / family).glob("configuration_*.py"))
        if any(re.search(r"^    (moe_)?(num|n)_\w*experts: ", source, re.MULTILINE) for source in sources):
            yield model_type


def config_of(config_class):
    own = SETTINGS.get(config_class.model_type) or SETTINGS.get(config_class.__name__, {})
    parts = {name: config_of(part) for name, part in config_class.sub_configs.items() if has_settings(part)}
    return config_class(**own, **parts)


def has_settings(config_class):
    parts = getattr(config_class, "sub_configs", {}).values()
    return getattr(config_class, "model_type", None) in SETTINGS or any(map(has_settings, parts))


def built_on_meta(config):
    mappings = (transformers.MODEL_MAPPING, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING)
    with torch.device("meta"):
        model = next(mapping[type(config)] for mapping in mappings if type(config) in mapping)(config)
    adapt_blocks(model)
    return model


def described(module, block):
    """(E, H, I, k, gated, has biases, activation), or None for a module that is not a set of experts."""
    if type(module).__name__ == "DbrxExperts":
        sizes = module.num_experts, module.hidden_size, module.ffn_hidden_size
        return *sizes, block.top_k, True, False, Activation("silu")
    if type(module).__name__ == "JetMoeMoE":
        return *module.output_linear.weight.shape, module.router.top_k, True, False, Activation("silu")
    if not hasattr(module, "is_concatenated"):
        return None
    sizes = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    routers = [each for each in block.modules() if hasattr(each, "top_k")]
    top_k = routers[0].top_k if routers else block.router.config.top_k_experts
    return *sizes, top_k, module.has_gate, module.has_bias, check_module(module)


@pytest.mark.parametrize("model_type", list(moe_model_types()))
def test_the_reader_agrees_with_the_modules(model_type, tmp_path):
    config = config_of(transformers.CONFIG_MAPPING[model_type])
    config.save_pretrained(tmp_path)
    if model_type in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[model_type]):
            read_shapes(tmp_path)
        return
    model, built, shared_sizes = built_on_meta(config), set(), set()
    for name, module in model.named_modules():
        if description := described(module, model.get_submodule(name.rpartition(".")[0]) if name else module):
            built.add(description)
            if not re.search("vision|visual|talker", name):
                layer = re.match(r".*?\.(\d+)", name)
                shared = (
                    weight.numel()
                    for key, weight in model.get_submodule(layer[0]).named_parameters()
                    if "share" in key and weight.dim() > 1 and 1 not in weight.shape[-2:]  # not Qwen's gate
                )
                shared_sizes.add((int(layer[1]), sum(shared)))

    assert built == {
        (s.experts, s.hidden, s.intermediate, s.top_k, s.gated, bool(s.bias_dtype), s.activation)
        for s in read_shapes(tmp_path)
    }
    assert shared_sizes == {
        (layer.index, layer.shared_width * layer.size("hidden") * (2 + layer.gated))
        for layer in Checkpoint(Folder(tmp_path)).config.layers()
        if not layer.modality
    }
