"""What a CPU can show of the runs that need a GPU: benchmarks/serve.py and test_vllm_engine.py."""

import pytest
import torch
from vllm import EngineArgs
from vllm.config import LoadConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

import serve_engine
from briskmoe import Experts
from briskmoe.integrations.transformers import convert_experts
from support import vllm_layers as vllm
from support.scripts import vllm_engines
from support.stand_ins import cutlass
from support.tiny_models import tiny_model

SMALLER = dict(
    num_hidden_layers=1, hidden_size=256, vocab_size=512, intermediate_size=256, moe_intermediate_size=128
)


@pytest.mark.parametrize("options", [serve_engine.OPTIONS, vllm_engines.OPTIONS])
def test_vllm_takes_the_options(options, tmp_path):
    assert EngineArgs(str(tmp_path), **options).max_model_len == options["max_model_len"]


@pytest.mark.parametrize("name", serve_engine.MODELS)
def test_the_benchmarks_models_are_served(name, unforced_on, tmp_path, monkeypatch):
    serve_engine.write_config(tmp_path, name, **SMALLER)
    monkeypatch.setattr(DummyModelLoader, "load_weights", serve_engine.fill_weights)
    cutlass.install(monkeypatch)
    if "fp8" in name:
        unforced_on("sm_90")  # for the other, vLLM chooses a CPU's kernel here
        monkeypatch.setattr("briskmoe.integrations.engines.dense.architecture_of", lambda device: "sm_90")
    config = vllm.model_config(tmp_path)
    with vllm.configured(model_config=config, load_config=LoadConfig(load_format="dummy")):
        model = vllm.load_model()
        output = vllm.run_block(model)[1]
    assert serve_engine.count_served_layers(model) == 1 and 0.01 < output.std() < 100
    counts = serve_engine.count_dense_layers(model), serve_engine.count_shared_experts(model)
    assert counts == ((4, 1) if name.startswith("glm") else (2, 0))


def test_granite_as_we_save_it_loads_in_vllm(tmp_path):
    model = tiny_model("granitemoe", torch.bfloat16, hidden=256, intermediate=128, num_hidden_layers=1)
    convert_experts(model, "fp8_channel").save_pretrained(tmp_path)
    with vllm.configured(model_config=vllm.model_config(tmp_path)):
        served = vllm.experts_of(vllm.load_model().model.layers[0].block_sparse_moe.experts)
    assert all(map(torch.equal, served.dequantize(), Experts.from_checkpoint(tmp_path, 0).dequantize()))
