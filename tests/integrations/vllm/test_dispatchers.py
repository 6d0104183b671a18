"""The modular kernel between vLLM's own dispatch classes. DeepEP's buffer needs GPUs, so it is a stand-in."""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

from briskmoe import Experts, fused_moe
from briskmoe.integrations.vllm import _kernel, _method
from support import engine_checkpoints as checkpoints
from support import vllm_layers as vllm
from support.stand_ins import deep_ep_buffer

FP8_ROUNDING = 0.06


@pytest.fixture
def buffer(monkeypatch):
    """Gives vLLM what it would import, and the buffer that it would make, where DeepEP is installed."""
    buffer = deep_ep_buffer.Buffer()
    monkeypatch.setitem(
        sys.modules,
        "deep_ep",
        SimpleNamespace(Buffer=deep_ep_buffer.Buffer, Config=object, EventOverlap=object),
    )
    for module in ("deepep_ht", "deepep_ll"):
        defined = vars(importlib.import_module(f"{all2all_utils.__package__}.prepare_finalize.{module}"))
        for name in (name for name in defined if name.lower().startswith("deepep")):
            monkeypatch.setattr(all2all_utils, name, defined[name], raising=False)
    manager = SimpleNamespace(rank=0, world_size=2, dp_world_size=2, get_handle=lambda arguments: buffer)
    monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda *unused: manager)
    return buffer


def first_of_two_ranks(config, backend):
    config.parallel_config.enable_expert_parallel, config.parallel_config.all2all_backend = True, backend
    config.scheduler_config.max_num_batched_tokens = 16
    return {"dp_size": 2}


def assert_matches_local_experts(output, experts, top_k, bound):
    x, logits = vllm.batch(4, 256)
    routing = vllm.route_with_padding(x, logits, top_k, False)
    expected = fused_moe(x.float(), experts, *routing, expert_map=torch.tensor([0, 1, -1, -1]))
    assert (output - expected).norm() < bound * expected.norm()


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("deepep_high_throughput", "bf16"),
        ("deepep_high_throughput", "compressed_channel"),
        *(
            ("deepep_low_latency", name)
            for name in ("bf16", "fp8_block", "fp8_static", "compressed_mxfp4", "awq")
        ),
    ],
)
def test_deepeps_layouts(backend, name, buffer, tmp_path):
    """The low-latency mode also pads the hidden size, from 256 to 2048."""
    expected = checkpoints.save(name, tmp_path)
    with vllm.configured(model_config=vllm.model_config(tmp_path)) as config:
        output = vllm.run(vllm.load_layer(tmp_path, **first_of_two_ranks(config, backend)))
    assert getattr(buffer, "sent_fp8", False) == (name == "fp8_block")
    assert_matches_local_experts(
        output, expected, 2, FP8_ROUNDING if name == "fp8_block" else vllm.BF16_ROUNDING
    )


@pytest.mark.parametrize("backend", ["deepep_high_throughput", "deepep_low_latency"])
def test_a_weight_on_the_input_counts_once(backend, buffer, tmp_path):
    plain = checkpoints.save("bf16", tmp_path).state_dict()
    with vllm.configured() as config:
        options = first_of_two_ranks(config, backend) | {"top_k": 1, "apply_router_weight_on_input": True}
        output = vllm.run(vllm.load_layer(tmp_path, **options))
    assert_matches_local_experts(
        output, Experts.from_quantized(**plain, weight_on_input=True), 1, vllm.BF16_ROUNDING
    )


def test_vllms_batched_dispatcher(tmp_path, monkeypatch):
    monkeypatch.setattr(_kernel, "is_dispatched", lambda moe: True)
    dispatcher = BatchedPrepareAndFinalize(32, num_local_experts=4, num_dispatchers=1, rank=0)
    monkeypatch.setattr(_kernel, "maybe_make_prepare_finalize", lambda *unused, **options: dispatcher)
    expected = checkpoints.save("compressed_mxfp4", tmp_path)
    with vllm.configured():
        vllm.assert_matches(vllm.run(vllm.load_layer(tmp_path)), expected)


@pytest.mark.parametrize("backend", [None, "deepep_high_throughput"])
def test_batch_invariance_reaches_the_call_and_the_warm_up(backend, buffer, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    spies = Mock(wraps=fused_moe), Mock(wraps=_kernel.warm_up)
    monkeypatch.setattr(_kernel if backend else _method, "fused_moe", spies[0])
    monkeypatch.setattr(_kernel, "warm_up", spies[1])
    checkpoints.save("bf16", tmp_path)
    with vllm.configured() as config:
        vllm.run(vllm.load_layer(tmp_path, **first_of_two_ranks(config, backend) if backend else {}))
    assert [spy.call_args.kwargs["batch_invariant"] for spy in spies] == [True, True]


def test_batch_invariance_with_the_batched_format_stays_with_vllm(buffer, logged, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    checkpoints.save("compressed_mxfp4", tmp_path)
    with vllm.configured() as config:
        vllm.build_layer(tmp_path, **first_of_two_ranks(config, "deepep_low_latency"))
    assert logged() == ["briskmoe leaves experts to vLLM: batch invariance is on with deepep_low_latency"]
