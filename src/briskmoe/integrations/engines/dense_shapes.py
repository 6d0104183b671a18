"""The linear layers and shared experts that the engines make of a model, from its config alone.

It knows ordinary and latent attention. The kernels of any other layer compile when the engine loads it.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from briskmoe.calls.borrowed_linear import Matrix, borrowed_layer
from briskmoe.checkpoints.checkpoint import Checkpoint
from briskmoe.checkpoints.model_config import LayerConfig
from briskmoe.checkpoints.settings import count, first
from briskmoe.checkpoints.shapes import open_config
from briskmoe.checks.sizes import cdiv
from briskmoe.formats.groups import DEFAULT_BLOCK
from briskmoe.kernels.operands import Layer


class EngineLayers(NamedTuple):
    """On the meta device."""

    linears: list[tuple[Layer, torch.dtype]]  # each with the dtype of its input
    shared_experts: list[tuple[Layer, bool]]  # each with whether it has a gate


class _Linear(NamedTuple):
    names: list[str]  # that a quantization config may have for it
    rows: int
    columns: int
    may_have_bias: bool = False


def engine_layers(config: Path, tp: int, ep: int) -> EngineLayers:
    """Beside expert parallelism, these layers are either split over all ranks or not split further."""
    checkpoint = open_config(config)
    dtype, layers = getattr(torch, checkpoint.config.dtype), checkpoint.config.layers()
    linears, shared_experts = {}, {}
    for ranks in {tp, tp * ep}:
        found = _dense_mlp(checkpoint, ranks, {layer.index for layer in layers})
        for layer in layers:
            shared = _mlp(layer, layer.module_names("down_proj", shared=True), layer.shared_width // ranks)
            found += [*_attention(layer, ranks), *shared]
            for pair in zip(*(_matrices(checkpoint, each, dtype) for each in shared)):
                with contextlib.suppress(ValueError):  # it stays with the engine
                    made = borrowed_layer(*pair)
                    shared_experts[made.spec] = made, "shared_expert_intermediate_size" in layer.settings
        for matrix in (matrix for each in found for matrix in _matrices(checkpoint, each, dtype)):
            with contextlib.suppress(ValueError):
                made = borrowed_layer(matrix)
                linears[made.spec] = made, dtype
    return EngineLayers([*linears.values()], [*shared_experts.values()])


def _names(layer: LayerConfig, module: str) -> list[str]:
    return [f"{stem}.{layer.index}.{module}" for stem in layer.stems]


def _mlp(layer: LayerConfig, names: list[str], width: int) -> list[_Linear]:
    hidden = layer.size("hidden") or 0
    return [_Linear(names, 2 * width, hidden), _Linear(names, hidden, width)] if width else []


def _dense_mlp(checkpoint: Checkpoint, ranks: int, with_experts: set[int]) -> list[_Linear]:
    """Of the first layer without experts."""
    settings = checkpoint.config.settings
    others = set(range(count(settings, "num_hidden_layers") or 0)) - with_experts
    if not others or not isinstance(width := settings.get("intermediate_size"), int):
        return []
    layer = checkpoint.config.layer(min(others))
    return _mlp(layer, _names(layer, "mlp.down_proj"), width // ranks)


def _attention(layer: LayerConfig, ranks: int) -> list[_Linear]:
    def size(key: str) -> int:
        return value if isinstance(value := layer.settings.get(key), int) else 0

    hidden, all_heads = layer.size("hidden") or 0, size("num_attention_heads")
    heads, latent, low_rank = all_heads // ranks, size("kv_lora_rank"), size("q_lora_rank")
    if not heads:
        return []
    if latent:
        plain, rotary, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
        sizes = {
            "kv_a_proj_with_mqa": (low_rank + latent + rotary, hidden),
            "q_b_proj" if low_rank else "q_proj": (heads * (plain + rotary), low_rank or hidden),
            "kv_b_proj": (heads * (plain + value), latent),
            "o_proj": (hidden, heads * value),
        }
    else:
        width = size("head_dim") or hidden // all_heads
        key_heads = max((size("num_key_value_heads") or all_heads) // ranks, 1)
        is_gated = layer.settings.get("attn_output_gate", "linear_conv_kernel_dim" in layer.settings)
        queries = 2 * heads if is_gated else heads  # as in Qwen's hybrids
        sizes = {"q_proj": ((queries + 2 * key_heads) * width, hidden), "o_proj": (hidden, heads * width)}
    has_bias = bool(layer.family.has_bias or first(layer.settings, "attention_bias", "qkv_bias")[1])
    return [_Linear(_names(layer, f"self_attn.{name}"), *each, has_bias) for name, each in sizes.items()]


def _matrices(checkpoint: Checkpoint, linear: _Linear, dtype: torch.dtype) -> Iterator[Matrix]:
    names, rows, columns, may_have_bias = linear
    try:
        scheme = checkpoint.quantization.scheme(names, routed=False)
    except ValueError:  # one that we cannot read
        return
    blocks = [(cdiv(rows, DEFAULT_BLOCK), cdiv(columns, DEFAULT_BLOCK))]
    scales: dict[str, list[tuple[int, ...] | None]] = {
        "unquantized": [None],
        "mxfp4": [None],  # in GPT-OSS's convention, the engines quantize only the experts
        "fp8_tensor": [(), (rows,)],  # SGLang spreads the scale over the rows
        "fp8_channel": [(rows,)],
        "fp8_block": [*blocks] if scheme.group in (0, DEFAULT_BLOCK) else [],
    }
    for shape in scales.get(scheme.format, []):
        scale = None if shape is None else torch.empty(shape, dtype=torch.float32, device="meta")
        element = dtype if scale is None else torch.float8_e4m3fn
        weight = torch.empty(rows, columns, dtype=element, device="meta")
        yield Matrix(weight, scale)
        if may_have_bias:
            yield Matrix(weight, scale, weight.new_empty(rows, dtype=dtype))
