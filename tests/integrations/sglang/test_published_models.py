"""SGLang builds each published model on the meta device, as far as its second MoE layer."""

import contextlib
import json
import logging
import shutil
from unittest import mock

import torch

# Copies in the test data that SGLang cannot open, with or without us: they are trimmed or renamed.
STEP = dict(
    moe_layers_enum="3,4", swiglu_limits=[0, 0, 0, 0, 7], swiglu_limits_shared=None, need_fp32_gate=True
)
STEP |= dict(moe_router_scaling_factor=3.0, use_moe_router_bias=True, use_head_wise_attn_gate=False)
STEP |= dict(rope_theta=[1e4] * 5, partial_rotary_factors=[1.0] * 5, yarn_only_types=[])
STEP |= dict(attention_other_setting=dict(attention_type="", num_attention_heads=64, num_attention_groups=8))
RENAMED = {
    "deepseek_ref": {"model_type": "deepseek_v4"},
    "minimax_m3": {"model_type": "minimax_m2", "architectures": ["MiniMaxM3SparseForCausalLM"]},
    "step3p7": {"model_type": "step3p5", "architectures": ["Step3p5ForCausalLM"], **STEP},
}


class Enough(BaseException):
    pass


def completed(source, folder):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | RENAMED.get(config["model_type"], {})))
    if (side := folder / "hf_quant_config.json").exists():
        settings = json.loads(side.read_text())
        settings["quantization"] = {"group_size": 16, "exclude_modules": []} | settings["quantization"]
        side.write_text(json.dumps(settings))
    return folder


def first_layers(folder):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.model_loader import loader

    layers, build = [], FusedMoE.__init__

    def record(layer, *sizes, **options):
        build(layer, *sizes, **options)
        layers.append(layer)
        if len(layers) == 2:
            raise Enough

    config = ModelConfig(str(folder), trust_remote_code=False)
    quant_config = loader._get_quantization_config(config, LoadConfig())
    with (
        mock.patch.object(FusedMoE, "__init__", record),
        contextlib.suppress(Enough),
        torch.device("meta"),
        loader.set_default_torch_dtype(config.dtype),
    ):
        loader._initialize_model(config, LoadConfig(), quant_config)
    return layers


def test_each_is_served(test_data, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("briskmoe.integrations.sglang._selection.architecture_of", lambda device: "sm_90")
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
    caplog.set_level(logging.INFO, "briskmoe.sglang")
    for source in sorted((test_data / "model-configs").iterdir()):
        methods = [layer.quant_method for layer in first_layers(completed(source, tmp_path / source.name))]
        assert [type(method).__name__ for method in methods] == ["BriskMoEMethod"] * 2, (
            source.name,
            caplog.text,
        )
        assert all((method.scheme.format == "nvfp4") == source.name.endswith("NVFP4") for method in methods)
