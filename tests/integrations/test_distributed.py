"""Several gloo ranks compute what one process does."""

import functools

import pytest
import torch

from support.ranks import run_ranks
from support.scripts.expert_parallel_rank import compare_with_one_process, run_sharded_transformers_model
from support.tiny_models import distance, logits_of, tiny_model


@pytest.mark.parametrize("size", [2, 4])
def test_expert_parallel_matches_one_process(tmp_path, size):
    for rank, results in enumerate(run_ranks(compare_with_one_process, size, tmp_path)):
        assert len(results) == 6
        for name, (actual, expected) in results.items():
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            bound = 2**-7 if name == "bf16" else 1e-5  # each rank's part is rounded once more
            assert ((actual - expected).norm(dim=1) <= bound * expected.norm(dim=1)).all(), (rank, name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would want a GPU for each rank")
def test_transformers_own_tensor_and_expert_parallelism(tmp_path):
    model = tiny_model("qwen3_moe", intermediate=192)
    model.save_pretrained(tmp_path / "model")
    for results in run_ranks(
        functools.partial(run_sharded_transformers_model, tmp_path / "model"), 2, tmp_path
    ):
        assert [distance(logits, logits_of(model)) < 1e-4 for logits in results] == [True, True]
