"""Small checkpoints whose tensors come from the libraries that define each format.

Each writer returns a `Written`, with the values that the same library decodes from those tensors.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

MAKERS = Path(__file__).parents[1] / "checkpoints/makers"  # files that the makers' own libraries wrote
MODULE = "model.layers.0.mlp.experts"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass
class Written:
    tensors: dict
    config: dict
    w1: torch.Tensor  # float32, gate rows first
    w2: torch.Tensor

    def save(self, folder, files=1):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        names = sorted(self.tensors)
        where = {name: f"part-{index * files // len(names)}.safetensors" for index, name in enumerate(names)}
        if files == 1:
            where = dict.fromkeys(names, "model.safetensors")
        else:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
        for file in set(where.values()):
            held = {name: self.tensors[name] for name in names if where[name] == file}
            save_file({name: tensor.contiguous().clone() for name, tensor in held.items()}, folder / file)
        return folder


def assert_same(experts, expected):
    """Bit for bit, with the same options."""
    assert experts._options() == expected._options()
    torch.testing.assert_close(experts.state_dict(), expected.state_dict(), rtol=0, atol=0)


def float_matrices(experts=4, hidden=256, intermediate=128):
    """bf16 matrices by module name. Their sizes vary from block to block, so a misplaced scale shows."""
    generator = torch.Generator().manual_seed(0)

    def matrix(rows, columns):
        spread = 2 ** (3 * torch.rand(rows // 32, 1, columns // 32, 1, generator=generator))
        values = torch.randn(rows // 32, 32, columns // 32, 32, generator=generator) * spread
        return (values.view(rows, columns) * 0.02).bfloat16()

    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    return {
        f"{MODULE}.{expert}.{projection}": matrix(*shape)
        for expert in range(experts)
        for projection, shape in zip(PROJECTIONS, shapes)
    }


def written_from(tensors, quantization, values):
    gate, up, down = (
        torch.stack([value.float() for name, value in values.items() if name.endswith(projection)])
        for projection in PROJECTIONS
    )
    config = {"model_type": "qwen3_moe", "hidden_act": "silu", "num_experts_per_tok": 2}
    config |= dict(zip(("num_local_experts", "hidden_size", "moe_intermediate_size"), down.shape))
    if quantization:
        config["quantization_config"] = quantization
    return Written(tensors, config, torch.cat([gate, up], 1), down)


def unquantized(**sizes):
    matrices = float_matrices(**sizes)
    return written_from({f"{name}.weight": matrix for name, matrix in matrices.items()}, None, matrices)


def block_fp8(scale_format="float", **sizes):
    """DeepSeek's format, by transformers."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(scale_fmt=scale_format)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors, values = {}, {}
    for name, matrix in float_matrices(**sizes).items():
        tensors |= quantizer.convert({f"{name}.weight": [matrix]})
        scale = torch.kron(tensors[f"{name}.weight_scale_inv"].float(), torch.ones(128, 128))
        values[name] = tensors[f"{name}.weight"].float() * scale
    return written_from(tensors, config.to_dict() | {"quant_method": "fp8"}, values)


def compressed_tensors(preset, weights=None, **sizes):
    """`weights` overrides settings of the preset's weight quantizer."""
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = settings = scheme.weights.model_copy(update=weights)
    tensors, values = {}, {}
    for index, (name, matrix) in enumerate(float_matrices(**sizes).items()):
        layer = torch.nn.Linear(*reversed(matrix.shape), bias=False).requires_grad_(False)
        layer.weight.copy_(matrix)
        initialize_module_for_quantization(layer, scheme)
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        groups = layer.weight.view(rows, -1, columns, matrix.shape[1] // columns)
        global_scale = None
        if hasattr(layer, "weight_global_scale"):
            global_scale = layer.weight_global_scale.copy_(generate_gparam(groups.min(), groups.max()))
            layer.input_global_scale.fill_(1)
        scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), settings, global_scale)
        layer.weight_scale.data = scale.view(layer.weight_scale.shape)
        layer.weight_zero_point.data = zero.view(layer.weight_scale.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_((index + 1) / 64)
            layer.input_zero_point.data = torch.zeros_like(layer.input_zero_point)
        compress_module(layer)
        tensors |= {f"{name}.{part}": tensor.clone() for part, tensor in layer.state_dict().items()}
        decompress_module(layer)
        values[name] = layer.weight.detach()
    group = scheme.model_dump(mode="json")
    quantization = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    return written_from(tensors, quantization | {"format": group["format"], "ignore": []}, values)


def w4afp8(**sizes):
    """As SGLang and vLLM read it: two's complement nibbles in int8, and input scales under other names."""
    tensors, values = {}, {}
    for name, matrix in float_matrices(**sizes).items():
        groups = matrix.float().unflatten(1, (-1, 128))
        scale = groups.abs().amax(-1, keepdim=True) / 7.5
        codes = (groups / scale).round().clamp(-8, 7)
        nibbles = codes.flatten(1).to(torch.int8)
        tensors[f"{name}.weight"] = nibbles[:, 0::2] & 15 | nibbles[:, 1::2] << 4
        tensors[f"{name}.weight_scale_inv"] = scale[..., 0]
        expert, _, projection = name.rpartition(".")
        tensors[f"{expert}.{dict(zip(PROJECTIONS, ('w1', 'w3', 'w2')))[projection]}.input_scale"] = (
            torch.ones(1)
        )
        values[name] = (codes * scale).flatten(1)
    return written_from(tensors, {"quant_method": "w4afp8"}, values)


def minimax_mxfp8(**sizes):
    """MX tensors by torchao, under MiniMax's names."""
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    tensors, values = {}, {}
    for name, matrix in float_matrices(**sizes).items():
        scale, codes = to_mx(matrix, torch.float8_e4m3fn, 32)
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scale.view(torch.uint8)}
        values[name] = to_dtype(codes, scale, torch.float8_e4m3fn, 32, torch.float32)
    return written_from(tensors, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, values)


def gpt_oss_blocks(stack):
    """[E, N, K] as torchao's MXFP4 in GPT-OSS's blocks, their scales, and transformers' decoding of them."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    scale, codes = to_mx(stack.bfloat16().contiguous(), torch.float4_e2m1fn_x2, 32)
    blocks, scale = codes.view(torch.uint8).unflatten(-1, (-1, 16)), scale.view(torch.uint8)
    return blocks, scale, convert_moe_packed_tensors(blocks, scale, dtype=torch.float32).mT


def gpt_oss(**sizes):
    written = unquantized(**sizes)
    written.tensors = {}
    generator = torch.Generator().manual_seed(1)
    values = []
    for name, stack in (("gate_up_proj", written.w1), ("down_proj", written.w2)):
        blocks, scales, decoded = gpt_oss_blocks(stack)
        bias = torch.randn(stack.shape[:2], generator=generator).bfloat16()
        parts = {"blocks": blocks, "scales": scales, "bias": bias}
        written.tensors |= {f"{MODULE}.{name}_{part}": tensor for part, tensor in parts.items()}
        values.append(decoded)
    written.w1, written.w2 = torch.cat([values[0][:, 0::2], values[0][:, 1::2]], 1), values[1]
    written.config |= {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    return written


def save_gpt_oss_model(model, folder):
    """A whole transformers model, with its experts in MXFP4 as GPT-OSS is published."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"], _ = gpt_oss_blocks(tensors.pop(name).mT)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"swiglu_limit": 7.0}  # SGLang needs it, and transformers 5.17 does not write it
    config |= json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return folder
