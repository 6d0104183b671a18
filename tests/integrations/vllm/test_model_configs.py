"""A layer with the sizes, activation and quantization of each published config, on the meta device.

vLLM reads the quantization settings itself. The models' own classes need a GPU, so Qwen3's name stands in.
"""

import json

import torch

from support import vllm_layers as vllm

# By the first of these that the name contains; the rest are not quantized.
FORMATS = {
    "NVFP4": "nvfp4",
    "FP8": "fp8_block",
    "DeepSeek-V4": "mxfp4",
    "gpt-oss": "mxfp4",
    "Kimi-K3": "mxfp4",
    "Kimi-K2.5": "int4_group",
    **dict.fromkeys(("MiniMax-M2", "MiMo", "DeepSeek", "Kimi-K2"), "fp8_block"),
}


def expected_format(name):
    if "Nemotron" in name and name.endswith("FP8"):
        return "fp8_tensor"
    return next((format for part, format in FORMATS.items() if part in name), "unquantized")


def first(config, *names):
    return next(config[name] for name in names if config.get(name))


def activation_options(config, text):
    """As vLLM's model files pass them."""
    match text.get("mlp_hidden_act") or text.get("hidden_act"):
        case "relu2":
            return {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
        case "situ":
            return {"activation": "situ"} | {name: value for name, value in text.items() if "situ" in name}
        case "swigluoai":
            options = {name: text[name] for name in ("swiglu_limit", "swiglu_alpha")}
            return options | {"activation": "swigluoai_uninterleave", "swiglu_beta": 1.0}
    if config["model_type"] == "gpt_oss":
        return {"activation": "swigluoai", "has_bias": True}
    if config["model_type"].startswith("step"):  # for its last layers
        return {"activation": "swiglustep"}
    return {
        "swiglu_limit": text.get("swiglu_limit"),
        "apply_router_weight_on_input": config["model_type"] == "llama4",
    }


def served_format(source, folder):
    config = json.loads((source / "config.json").read_text())
    text = config.get("text_config", config)
    quantization = config.get("quantization_config") or text.get("quantization_config")
    if not quantization and (source / "hf_quant_config.json").exists():
        # Flattened as config.json has it, because some of these files lack fields that vLLM wants there.
        quantization = json.loads((source / "hf_quant_config.json").read_text())["quantization"]
        quantization |= {"quant_method": "modelopt"}
    # vLLM picks these two models' quantization classes by their type.
    model_type = config["model_type"] if config["model_type"] in ("gpt_oss", "deepseek_v4") else "qwen3_moe"
    stand_in = (
        config if model_type != "qwen3_moe" else {"quantization_config": quantization} if quantization else {}
    )
    folder.mkdir()
    stand_in |= {"model_type": model_type, "architectures": ["Qwen3MoeForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(stand_in))
    listed = (name for name in (quantization or {}).get("quantized_layers", ()) if name.endswith(".experts"))
    with vllm.configured(model_config=vllm.model_config(folder)), torch.device("meta"):
        layer = vllm.build_layer(
            folder,
            experts=first(text, "n_routed_experts", "num_experts", "num_local_experts"),
            hidden=first(text, "moe_latent_size", "routed_expert_hidden_size", "hidden_size"),
            intermediate=first(text, "moe_intermediate_size", "intermediate_size"),
            top_k=first(text, "num_experts_per_tok", "num_experts_per_token"),
            prefix=next(listed, "model.layers.10.mlp.experts"),
            **activation_options(config, text),
        )
        return vllm.experts_of(vllm.process(layer)).format


def test_every_config_is_served(test_data, tmp_path):
    sources = [path.parent for path in sorted(test_data.glob("model-configs/*/config.json"))]
    served = {source.name: served_format(source, tmp_path / source.name) for source in sources}
    assert len(served) >= 58
    assert served == {name: expected_format(name) for name in served}
