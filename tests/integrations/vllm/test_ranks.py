"""vLLM's kinds of parallelism, on two gloo ranks."""

import functools

import pytest
import torch

from briskmoe import Experts, fused_moe
from support import checkpoint_writers as writers
from support import engine_checkpoints as checkpoints
from support import vllm_layers as vllm
from support.ranks import run_ranks
from support.scripts import vllm_ranks
from support.tiny_models import distance, tiny_model

# The intermediate size, and that of a tensor-parallel shard. vLLM cuts an FP8 block; others are padded.
WIDTHS = {
    "fp8_block": (384, 192),
    "bf16": (96, 64),
    "compressed_channel": (96, 64),
    "modelopt_nvfp4": (96, 64),
    "modelopt_fp8": (256, 128),
    "compressed_mxfp4": (256, 128),
    "awq": (256, 128),
    "gptq": (256, 128),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(root):
    """The whole experts by name, and each rank's results."""
    whole = {
        name: checkpoints.save(name, root / name, intermediate=widths[0]) for name, widths in WIDTHS.items()
    }
    whole["gathered"] = checkpoints.save("bf16", root / "gathered")
    writers.save_gpt_oss_model(tiny_model("gpt_oss", torch.bfloat16), root / "gpt_oss")
    whole["gpt_oss"] = Experts.from_checkpoint(root / "gpt_oss", 0)
    checkpoints.save_model("glm4_moe", root / "glm4_moe")
    on_rank = functools.partial(
        vllm_ranks.run_on_rank, root, {name: widths[0] for name, widths in WIDTHS.items()}
    )
    return whole, run_ranks(on_rank, vllm_ranks.SIZE, root, preload=vllm_ranks.MODULES)


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("name", [*WIDTHS, "gpt_oss"])
def test_tensor_parallelism(ranks, name, expert_parallel):
    whole, results = ranks
    shard = 64 if name == "gpt_oss" else WIDTHS[name][1]
    for output, local in (result["tensor", name, expert_parallel] for result in results):
        assert local == ((2, whole[name].intermediate_size) if expert_parallel else (4, shard))
        vllm.assert_matches(output, whole[name])


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_every_rank_routes_for_itself(ranks, root, expert_parallel):
    whole, results = ranks
    for x, output in (result["block", expert_parallel] for result in results):
        expected = vllm.block_in_float32(x, root / "gpt_oss", whole["gpt_oss"])
        assert distance(output, expected) < vllm.BF16_ROUNDING


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("kind", ["data", "prefill_context"])
def test_each_rank_brings_its_own_rows(ranks, kind, expert_parallel):
    whole, results = ranks
    for rank, result in enumerate(results):
        output, local = result[kind, "plain", expert_parallel]
        assert local == ((2, 256) if expert_parallel else (4, 128))
        vllm.assert_matches(output, whole["gathered"], seed=rank)


@pytest.mark.parametrize(
    ("kind", "expert_parallel"), [("data", False), ("data", True), ("prefill_context", True)]
)
def test_hash_routing_comes_before_the_gather(ranks, kind, expert_parallel):
    whole, results = ranks
    for rank, result in enumerate(results):
        x, logits, input_ids = vllm_ranks.hashed_batch(rank)
        expected = fused_moe(x.float(), whole["gathered"], *vllm_ranks.route_by_hash(x, logits, input_ids))
        assert distance(result[kind, "hash", expert_parallel][0], expected) < vllm.BF16_ROUNDING


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_shards_of_linear_layers_and_of_the_shared_expert_are_summed(ranks, root, expert_parallel):
    folder = root / "glm4_moe"
    for x, output, attended, counts in (result["shared", expert_parallel] for result in ranks[1]):
        assert counts == (4, 1)
        assert distance(output, checkpoints.block_in_float32(x, folder)) < 2 * vllm.BF16_ROUNDING
        assert (
            distance(attended, checkpoints.projected(x[:, :128], folder, "self_attn", "o"))
            < vllm.BF16_ROUNDING
        )
