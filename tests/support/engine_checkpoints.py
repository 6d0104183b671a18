"""A tiny Qwen3-MoE in each convention that vLLM or SGLang reads. Only its experts are quantized."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from briskmoe import Experts, fused_moe, route
from support import checkpoint_writers
from support.tiny_models import tiny_model

VOCABULARY, EXPERTS, TOP_K = 512, 4, 2
ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
STATIC = {"input_scale": 1 / 64, "intermediate_scale": 1 / 16}


def unsigned(codes):
    """INT4 or INT8 values, offset by half their range, and their bits."""
    if codes.dtype == torch.int8:
        return codes.int() + 128, 8
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int(), 4


def words(values, bits=4, order=slice(None)):
    """The values of a row in int32s, in this order from the lowest bits."""
    ordered = values.int().unflatten(-1, (-1, 32 // bits))[..., order]
    return (ordered << torch.arange(0, 32, bits)).sum(-1).int()


def named(codes="weight", scale="weight_scale", global_scale=None, input_scale=None):
    """For conventions that only name the tensors."""

    def write(parts):
        tensors = {codes: parts["codes"], scale: parts.get("scale"), global_scale: parts.get("global_scale")}
        tensors[input_scale] = torch.tensor(parts["static_scale"])
        return {name: tensor for name, tensor in tensors.items() if name and tensor is not None}

    return write


def awq(parts):
    values = unsigned(parts["codes"])[0], parts["zero_point"]
    codes, zeros = (words(each.T, order=[0, 2, 4, 6, 1, 3, 5, 7]) for each in values)
    return {"qweight": codes, "qzeros": zeros, "scales": parts["scale"].T}


def gptq(parts):
    values, bits = unsigned(parts["codes"])
    zeros = words(torch.full(parts["scale"].T.shape, 2 ** (bits - 1) - 1), bits)  # it stores one less
    columns = torch.arange(values.shape[1], dtype=torch.int32)
    tensors = {"qweight": words(values, bits).T, "qzeros": zeros, "scales": parts["scale"].T}
    return tensors | {"g_idx": columns * parts["scale"].shape[1] // len(columns)}


def compressed_words(parts):
    values, bits = unsigned(parts["codes"])
    tensors = {"weight_packed": words(values, bits), "weight_scale": parts["scale"]}
    if "zero_point" in parts:  # SGLang's loader takes them as [groups, words]
        tensors["weight_zero_point"] = words(parts["zero_point"].T.int() + 128 * (bits == 8), bits)
    return tensors


def compressed_nvfp4(parts):
    return named("weight_packed")(parts) | {"weight_global_scale": 1 / parts["global_scale"]}


def signed_int4(parts):
    values = unsigned(parts["codes"])[0] - 8
    codes = (values[:, ::2] & 15 | values[:, 1::2] << 4).to(torch.int8)
    return {"weight": codes, "weight_scale_inv": parts["scale"]}


def quark_channel(parts):
    return {"weight": parts["codes"], "weight_scale": parts["scale"].flatten()}


def quark_int4(parts):
    return dict(zip(("weight", "weight_zero_point", "weight_scale"), awq(parts).values()))


def fp8(**settings):
    return lambda kept: {"quant_method": "fp8", "ignored_layers": kept, **settings}


def modelopt(algorithm):
    return lambda kept: {
        "quant_method": "modelopt",
        "quant_algo": algorithm,
        "group_size": 16,
        "ignore": kept,
    }


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": format}
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    return lambda kept: settings | {"ignore": kept}


def quark(weight, inputs):
    scheme = {"weight": weight, "input_tensors": inputs}
    settings = {"quant_method": "quark", "export": {"kv_cache_group": [], "pack_method": "reorder"}}
    settings |= {"global_quant_config": scheme, "layer_quant_config": {}, "layer_type_quant_config": {}}
    return lambda kept: settings | {"exclude": kept}


def awq_settings(kept):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
    return settings | {"modules_to_not_convert": ["self_attn", "mlp.gate", "lm_head"]}


def gptq_settings(group_size, bits=4):
    return lambda kept: dict(quant_method="gptq", bits=bits, group_size=group_size, desc_act=False, sym=True)


def auto_round(bits):
    settings = dict(quant_method="auto-round", bits=bits, group_size=32, data_type="mx_fp", sym=True)
    settings |= dict(act_bits=bits, act_group_size=32, act_data_type="mx_fp", act_sym=True, act_dynamic=True)
    return lambda kept: settings | {"packing_format": "auto_round:llm_compressor"}


class Convention(NamedTuple):
    format: str
    settings: object  # from the names of the unquantized modules to the quantization_config
    write: object = named()
    options: dict = {}  # noqa: RUF012
    is_static: bool = False


E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
E2M1_GROUPS = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "group_size": 32}
QUARK_FP8 = {"dtype": "fp8_e4m3", "symmetric": True, "is_dynamic": False}
QUARK_TENSOR = QUARK_FP8 | {"qscheme": "per_tensor"}
QUARK_MXFP8 = QUARK_FP8 | {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "is_dynamic": False}
ZERO_POINTS = {"group_size": 64, "zero_points": True}
CONVENTIONS = {
    "bf16": Convention("unquantized", lambda kept: None),
    "fp8_dynamic": Convention("fp8_tensor", fp8(activation_scheme="dynamic")),
    "fp8_static": Convention(
        "fp8_tensor", fp8(activation_scheme="static"), named(input_scale="input_scale"), is_static=True
    ),
    "fp8_block": Convention(
        "fp8_block",
        fp8(activation_scheme="dynamic", weight_block_size=[128, 128]),
        named(scale="weight_scale_inv"),
    ),
    "compressed_channel": Convention(
        "fp8_channel",
        compressed(
            "float-quantized", E4M3 | {"strategy": "channel"}, E4M3 | {"strategy": "token", "dynamic": True}
        ),
    ),
    "compressed_mxfp4": Convention(
        "mxfp4",
        compressed("mxfp4-pack-quantized", E2M1_GROUPS | {"scale_dtype": "torch.uint8"}),
        named("weight_packed"),
    ),
    "modelopt_fp8": Convention(
        "fp8_tensor", modelopt("FP8"), named(input_scale="input_scale"), is_static=True
    ),
    "modelopt_mxfp8": Convention("mxfp8", modelopt("MXFP8")),
    "modelopt_nvfp4": Convention(
        "nvfp4", modelopt("NVFP4"), named(global_scale="weight_scale_2", input_scale="input_scale")
    ),
    "awq": Convention("int4_group", awq_settings, awq, ZERO_POINTS),
    "gptq": Convention("int4_group", gptq_settings(64), gptq, {"group_size": 64}),
    "gptq_channel": Convention("int4_channel", gptq_settings(-1), gptq),
    "quark_static": Convention(
        "fp8_tensor", quark(QUARK_TENSOR, QUARK_TENSOR), named(input_scale="input_scale"), is_static=True
    ),
    "quark_nvfp4": Convention(
        "nvfp4",
        quark([QUARK_FP4, QUARK_TENSOR], [QUARK_FP4 | {"is_dynamic": True}, QUARK_TENSOR]),
        named(global_scale="weight_scale_2"),
    ),
    "quark_block": Convention(
        "fp8_block",
        quark(
            QUARK_FP8 | {"qscheme": "per_block", "block_size": [128, 128]},
            QUARK_FP8 | {"qscheme": "per_group", "group_size": 128, "is_dynamic": True},
        ),
    ),
    "quark_mxfp8": Convention("mxfp8", quark(QUARK_MXFP8, QUARK_MXFP8 | {"is_dynamic": True})),
    "quark_int4": Convention(
        "int4_group",
        quark({"dtype": "uint4", "qscheme": "per_group", "group_size": 64, "symmetric": False}, None),
        quark_int4,
        ZERO_POINTS,
    ),
    "auto_round_mxfp8": Convention("mxfp8", auto_round(8)),
    "auto_round_mxfp4": Convention("mxfp4", auto_round(4), named("weight_packed")),
}
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
DYNAMIC_FP8 = E4M3 | {"strategy": "token", "dynamic": True}
INT8, QUARK_INT8 = INT4 | {"num_bits": 8}, QUARK_FP8 | {"dtype": "int8", "qscheme": "per_channel"}
INT8_ROWS = INT8 | {"strategy": "channel", "group_size": None}
QUARK_MXFP4 = QUARK_FP4 | {"group_size": 32, "scale_format": "e8m0"}
CONVENTIONS |= {
    "compressed_static": Convention(
        "fp8_tensor",
        compressed("float-quantized", *[E4M3 | {"strategy": "tensor"}] * 2),
        named(input_scale="input_scale"),
        is_static=True,
    ),
    "compressed_block": Convention(
        "fp8_block",
        compressed(
            "float-quantized",
            E4M3 | {"strategy": "block", "block_structure": [128, 128]},
            DYNAMIC_FP8 | {"strategy": "group", "group_size": 128},
        ),
    ),
    "compressed_int4": Convention(
        "int4_group", compressed("pack-quantized", INT4), compressed_words, {"group_size": 128}
    ),
    "compressed_zero_points": Convention(
        "int4_group",
        compressed("pack-quantized", INT4 | {"symmetric": False, "group_size": 64}),
        compressed_words,
        ZERO_POINTS,
    ),
    "compressed_w4afp8": Convention(
        "int4_group", compressed("pack-quantized", INT4, DYNAMIC_FP8), compressed_words, {"group_size": 128}
    ),
    "compressed_nvfp4": Convention(
        "nvfp4",
        compressed("nvfp4-pack-quantized", E2M1_GROUPS | {"strategy": "tensor_group", "group_size": 16}),
        compressed_nvfp4,
    ),
    "w4afp8": Convention(
        "int4_group",
        lambda kept: {"quant_method": "w4afp8", "ignored_layers": kept},
        signed_int4,
        {"group_size": 128},
    ),
    "quark_channel": Convention(
        "fp8_channel",
        quark(
            QUARK_FP8 | {"qscheme": "per_channel"}, QUARK_FP8 | {"qscheme": "per_channel", "is_dynamic": True}
        ),
        quark_channel,
    ),
    "quark_mxfp4": Convention("mxfp4", quark(QUARK_MXFP4, QUARK_MXFP4 | {"is_dynamic": True})),
    "compressed_int8": Convention(
        "int8_group", compressed("pack-quantized", INT8), compressed_words, {"group_size": 128}
    ),
    "compressed_int8_zero_points": Convention(
        "int8_group",
        compressed("pack-quantized", INT8 | {"symmetric": False, "group_size": 64}),
        compressed_words,
        ZERO_POINTS,
    ),
    "compressed_w8a8": Convention(
        "int8_channel",
        compressed("int-quantized", INT8_ROWS, INT8_ROWS | {"strategy": "token", "dynamic": True}),
    ),
    "gptq_int8": Convention("int8_group", gptq_settings(64, 8), gptq, {"group_size": 64}),
    "quark_int8": Convention(
        "int8_channel", quark(QUARK_INT8, QUARK_INT8 | {"is_dynamic": True}), quark_channel
    ),
}
ONLY_IN_VLLM = ("quark_block", "quark_mxfp8", "quark_int4", "auto_round_mxfp8", "auto_round_mxfp4")


def matrices_of(experts, index):
    """One expert's tensors by projection, named as from_quantized's arguments without w1_ or w2_."""
    state = experts.state_dict()
    for side, projections in (("w1", ("gate", "up")), ("w2", ("down",))):
        held = {name[3:] or "codes": tensor[index] for name, tensor in state.items() if name.startswith(side)}
        for at, projection in enumerate(projections):
            parts = {
                name: tensor.chunk(len(projections))[at] if tensor.dim() == 2 else tensor.flatten()[at]
                for name, tensor in held.items()
            }
            yield (
                projection,
                parts | {"static_scale": STATIC["input_scale" if side == "w1" else "intermediate_scale"]},
            )


def save(name, folder, seed=0, hidden=256, intermediate=256):
    """Returns the experts of the model's only layer."""
    convention, generator = CONVENTIONS[name], torch.Generator().manual_seed(seed)

    def matrix(*shape, gain=1.0):
        spread = 2 ** torch.rand(*shape[:-1], 1, generator=generator)  # so that a misplaced scale shows
        return (torch.randn(shape, generator=generator) * spread * gain / 1.5 / shape[-1] ** 0.5).bfloat16()

    options = convention.options | (STATIC if convention.is_static else {})
    w1, w2 = matrix(EXPERTS, 2 * intermediate, hidden), matrix(EXPERTS, hidden, intermediate, gain=4)
    experts = Experts.from_float(w1, w2, convention.format, **options)
    if convention.format == "int4_channel":  # vLLM holds these scales in the model's dtype
        experts.load_state_dict(
            {key: t.bfloat16() if "scale" in key else t for key, t in experts.state_dict().items()}
        )
    layer = {f"{module}.weight": matrix(hidden, hidden, gain=0.5) for module in ATTENTION}
    layer["mlp.gate.weight"] = matrix(EXPERTS, hidden)
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_norm": 64, "self_attn.k_norm": 64}
    layer |= {f"{module}.weight": torch.ones(width).bfloat16() for module, width in norms.items()}
    for index in range(EXPERTS):
        for projection, parts in matrices_of(experts, index):
            for part, tensor in convention.write(parts).items():
                layer[f"mlp.experts.{index}.{projection}_proj.{part}"] = tensor
    tensors = {f"model.layers.0.{key}": tensor.contiguous().clone() for key, tensor in layer.items()}
    tensors["model.embed_tokens.weight"] = matrix(VOCABULARY, hidden, gain=hidden**0.5)
    tensors |= {
        "model.norm.weight": torch.ones(hidden).bfloat16(),
        "lm_head.weight": matrix(VOCABULARY, hidden),
    }
    config = dict(
        architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", num_hidden_layers=1,
        hidden_size=hidden, vocab_size=VOCABULARY,
        num_attention_heads=hidden // 64, num_key_value_heads=hidden // 64, head_dim=64,
        num_experts=EXPERTS, num_experts_per_tok=TOP_K, moe_intermediate_size=intermediate,
        norm_topk_prob=True, torch_dtype="bfloat16", eos_token_id=0, pad_token_id=0,
    )  # fmt: skip
    kept = ["lm_head", *(f"model.layers.0.{module}" for module in (*ATTENTION, "mlp.gate"))]
    if settings := convention.settings(kept):
        config["quantization_config"] = settings
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return experts


def save_model(name, folder, seed=0):
    """Returns the model's folder. `name` is a family of transformers, or a convention for Qwen3.

    As family+convention, all its projections are in that kind of FP8.
    """
    if "+" in name:
        family, convention = name.split("+")
        quantize_projections(save_model(family, folder, seed), convention)
    elif name in ("qwen2_moe", "qwen3_next"):  # their shared expert has a gate
        sizes = dict(num_experts=EXPERTS, shared_expert_intermediate_size=128, norm_topk_prob=True)
        balanced(name, seed, layer_types=["full_attention"], head_dim=128, **sizes).save_pretrained(folder)
    elif name == "gpt_oss":
        checkpoint_writers.save_gpt_oss_model(balanced(name), folder)
    elif name == "glm4_moe":  # with a shared expert, a correction bias and a scale
        settings = dict(first_k_dense_replace=0, routed_scaling_factor=2.5, attention_bias=True)
        balanced(name, seed, **settings).save_pretrained(folder)
    else:
        save(name, folder)
    return folder


def balanced(family, seed=0, **settings):
    """The residual, the routed and the shared experts weigh about alike, so that a wrong factor shows."""
    settings = dict(num_hidden_layers=1, vocab_size=512, head_dim=64) | settings
    model = tiny_model(family, torch.bfloat16, hidden=256, intermediate=256, **settings)
    spreads = {"embed": 4, "shared_experts.gate": 0.3, "shared_experts.up": 0.3}
    spreads |= {"router.bias": 0.3, "correction_bias": 0.05}
    if family != "gpt_oss":
        spreads |= {"shared_expert.gate": 0.3, "shared_expert.up": 0.3, "mlp.gate.weight": 0.05}
        spreads |= {"shared_expert_gate": 0.05, "q_proj.weight": 0.02, "q_proj.bias": 0.3}
        torch.manual_seed(seed + 1)
    for name, tensor in model.state_dict().items():
        for part in filter(name.__contains__, spreads):
            tensor.normal_(0, spreads[part])
    return model


def quantize_projections(folder, convention):
    """Scales vary, so that a misplaced one shows, but not between tensors, which the engines would merge."""
    tensors, format = load_file(folder / "model.safetensors"), CONVENTIONS[convention].format
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name).float()
        rows, columns = weight.shape
        shape = {"fp8_tensor": (), "fp8_channel": (rows, 1), "fp8_block": (rows // 128, columns // 128)}[
            format
        ]
        scale = 2.0 ** (torch.randint(-8, -5, shape) if shape else torch.tensor(-7))
        codes = (weight / spread_over(scale, weight)).clamp(-448, 448).to(torch.float8_e4m3fn)
        parts = CONVENTIONS[convention].write({"codes": codes, "scale": scale, "static_scale": 1.0})
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = CONVENTIONS[convention].settings(["lm_head", "model.layers.0.mlp.gate"])
    (folder / "config.json").write_text(json.dumps(config))


def spread_over(scale, weight):
    for axis, size in enumerate(scale.shape):
        scale = scale.repeat_interleave(weight.shape[axis] // size, axis)
    return scale


def projected(x, folder, module, projections):
    """In float32, by some projections of the first layer, side by side."""
    tensors, results = load_file(folder / "model.safetensors"), []
    for stem in (f"model.layers.0.{module}.{each}_proj" for each in projections):
        weight = tensors[f"{stem}.weight"].float()
        scale = tensors.get(f"{stem}.weight_scale_inv", tensors.get(f"{stem}.weight_scale", torch.tensor(1)))
        results.append(x.float() @ (weight * spread_over(scale, weight)).T + tensors.get(f"{stem}.bias", 0))
    return torch.cat(results, 1)


def block_in_float32(x, folder):
    """Of GLM or Qwen, with the shared expert."""
    tensors, x = load_file(folder / "model.safetensors"), x.float()
    mlp = {name.removeprefix("model.layers.0.mlp."): tensor.float() for name, tensor in tensors.items()}
    bias, gate = mlp.get("gate.e_score_correction_bias"), mlp.get("shared_expert_gate.weight")
    rule = {} if bias is None else dict(scoring="sigmoid", bias=bias, scale=2.5)
    routed = fused_moe(x, Experts.from_checkpoint(folder, 0), *route(x @ mlp["gate.weight"].T, TOP_K, **rule))
    module = "mlp.shared_experts" if gate is None else "mlp.shared_expert"
    gates, ups = projected(x, folder, module, ["gate", "up"]).chunk(2, 1)
    shared = projected(torch.nn.functional.silu(gates) * ups, folder, module, ["down"])
    return routed + (shared if gate is None else shared * (x @ gate.T).sigmoid())
