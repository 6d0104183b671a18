"""Each convention goes through SGLang's loaders into the weights that were saved, and can be updated."""

import json

import pytest
import torch
from safetensors.torch import save_file

import briskmoe
from support import engine_checkpoints
from support.oracles import oracle
from support.stand_ins.sglang_cpu import (
    batch,
    build_layer,
    forward,
    layer_of,
    load_layer,
    load_model,
    quant_config_of,
    updater_of,
)

# With a GPU, SGLang turns these into the methods named. Without one it cannot build their dense layers.
LAYERS_ALONE = [("awq", "awq_marlin"), ("awq", "moe_wna16"), ("gptq", "gptq_marlin"), ("gptq", "moe_wna16")]
LAYERS_ALONE += [("gptq_channel", "gptq_marlin"), ("gptq_int8", "gptq_marlin"), ("gptq_int8", "moe_wna16")]
NOT_IN_QWEN3 = (
    "quark_nvfp4",
    "quark_int8",
    "compressed_w8a8",
    "compressed_mxfp4",
    *engine_checkpoints.ONLY_IN_VLLM,
    *dict(LAYERS_ALONE),
)
MODELS = [name for name in engine_checkpoints.CONVENTIONS if name not in NOT_IN_QWEN3]


def assert_computes(layer, saved):
    x, weights, ids = batch()
    precision = layer.quant_method.scheme.precision
    want = briskmoe.fused_moe(x, saved, weights, ids, precision)
    assert oracle.relative_error(forward(layer, x, weights, ids), want) < 1e-3  # 1 / scale rounds


def addresses(layer):
    return {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_and_is_updated_in_place(name, tmp_path, hoppers_layout):
    first, second = (engine_checkpoints.save(name, tmp_path / str(seed), seed) for seed in (0, 1))
    model = load_model(tmp_path / "0")
    assert_computes(layer := layer_of(model), first)
    before = addresses(layer)
    operands = [each.data_ptr() for each in layer.quant_method._packed.experts._operands if each is not None]
    assert set(operands) <= set(before.values())  # there is no second copy

    done, message = updater_of(model, tmp_path / "0").update_weights_from_disk(str(tmp_path / "1"), "auto")
    assert done, message
    assert_computes(layer, second)
    assert addresses(layer) == before


@pytest.mark.parametrize(("name", "method"), LAYERS_ALONE)
def test_awq_and_gptq(name, method, tmp_path):
    first, second = (engine_checkpoints.save(name, tmp_path / str(seed), seed) for seed in (0, 1))
    layer = load_layer(build_layer(quant_config_of(tmp_path / "0", method)), tmp_path / "0")
    assert_computes(layer, first)
    layer.quant_method.restore_weights_before_loading(layer)
    assert_computes(load_layer(layer, tmp_path / "1"), second)


def test_mxfp4_experts_of_an_fp8_model(tmp_path, monkeypatch):
    """DeepSeek-V4's: int8 codes and E8M0 scales."""

    def write(parts):
        return {
            "weight": parts["codes"].view(torch.int8),
            "weight_scale_inv": parts["scale"].view(torch.float8_e8m0fnu),
        }

    conventions = engine_checkpoints.CONVENTIONS
    monkeypatch.setitem(conventions, "v4", conventions["fp8_block"]._replace(format="mxfp4", write=write))
    saved = engine_checkpoints.save("v4", tmp_path)
    config = quant_config_of(tmp_path)
    config.is_fp4_experts = True
    assert_computes(load_layer(build_layer(config), tmp_path), saved)


@pytest.mark.parametrize("fused", [False, True])
def test_compressed_mxfp4_in_both_of_its_methods(fused, tmp_path):
    saved = engine_checkpoints.save("compressed_mxfp4", tmp_path)
    layer = build_layer(quant_config_of(tmp_path), serves_fused_mxfp4=fused)
    assert_computes(load_layer(layer, tmp_path), saved)


def test_gpt_oss_from_its_own_loader(tmp_path):
    """MXFP4 with biases, and with gate and up rows in turn."""
    generator = torch.Generator().manual_seed(0)
    w1, w2 = (
        torch.randn(4, rows, columns, generator=generator) / 8 for rows, columns in ((256, 256), (256, 128))
    )
    biases = {f"{name}_bias": torch.randn(4, 256, generator=generator).bfloat16() for name in ("w1", "w2")}
    plain = briskmoe.Experts.from_float(w1, w2, "mxfp4").state_dict()
    saved = briskmoe.Experts.from_quantized(
        **plain, **biases, format="mxfp4", activation="swiglu", interleaved=True
    )
    config = dict(
        architectures=["GptOssForCausalLM"], model_type="gpt_oss", num_hidden_layers=1, hidden_size=256,
        intermediate_size=128, num_local_experts=4, num_experts_per_tok=2, vocab_size=512, swiglu_limit=7.0,
        num_attention_heads=4, num_key_value_heads=4, dtype="bfloat16",
    )  # fmt: skip
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    tensors = {}
    for ours, theirs in (("w1", "gate_up_proj"), ("w2", "down_proj")):
        parts = dict(
            blocks=plain[ours].unflatten(-1, (-1, 16)),
            scales=plain[f"{ours}_scale"],
            bias=biases[f"{ours}_bias"],
        )
        tensors |= {f"model.layers.0.mlp.experts.{theirs}_{part}": each for part, each in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    model = load_model(tmp_path)
    assert_computes(layer_of(model), saved)
    assert updater_of(model, tmp_path).update_weights_from_disk(str(tmp_path), "auto")[0]
    assert_computes(layer_of(model), saved)


def test_experts_without_a_gate():
    """Nemotron-H's, which load their up projection as w1."""
    w1, w2 = (torch.randn(4, 256, 256, generator=torch.Generator().manual_seed(seed)) / 16 for seed in (0, 1))
    layer = build_layer(activation="relu2", is_gated=False)
    for expert in range(4):
        layer.weight_loader(layer.w13_weight, w1[expert], "w13_weight", "w1", expert)
        layer.weight_loader(layer.w2_weight, w2[expert], "w2_weight", "w2", expert)
    layer.quant_method.process_weights_after_loading(layer)
    assert_computes(layer, briskmoe.Experts.from_float(w1.bfloat16(), w2.bfloat16(), activation="relu2"))


@pytest.mark.parametrize(
    ("name", "method"), [("compressed_channel", "w8a8_fp8"), ("compressed_w8a8", "w8a8_int8")]
)
def test_sglangs_own_w8a8(name, method, tmp_path):
    saved = engine_checkpoints.save(name, tmp_path)
    assert_computes(load_layer(build_layer(quant_config_of(tmp_path, method)), tmp_path), saved)


@pytest.mark.parametrize(
    "name", ["bf16", "ct_FP8_DYNAMIC", "ct_W4A16", "quark_mxfp4", "transformers_fp8_block"]
)
def test_checkpoints_of_other_quantizers(name, test_data):
    folder = test_data / "checkpoints" / name
    served = layer_of(load_model(folder)).quant_method._packed.experts
    assert all(
        map(torch.equal, served.dequantize(), briskmoe.Experts.from_checkpoint(folder, 0).dequantize())
    )
