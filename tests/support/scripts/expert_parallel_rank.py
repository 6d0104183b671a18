"""What one rank does in the expert-parallel tests."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from briskmoe import Experts, fused_moe
from briskmoe.integrations.distributed import ExpertParallel

EXPERTS, HIDDEN, TOP_K = 7, 64, 3
SHARES = {2: [4, 3], 4: [2, 2, 2, 1]}


def batches(rank):
    generator = torch.Generator().manual_seed(rank)

    def batch(tokens, low=0, high=EXPERTS, dtype=torch.float32):
        x = torch.randn(tokens, HIDDEN, generator=generator).to(dtype)
        ids = torch.randint(low, high, (tokens, TOP_K), generator=generator)
        return x, torch.rand(tokens, TOP_K, generator=generator).to(dtype), ids

    x, weights, ids = batch(20, -3, EXPERTS + 3)
    ids[0] = -1
    weights[(ids < 0) | (ids >= EXPERTS)] = torch.nan
    return {
        "uneven": batch([37, 1, 5, 16][rank]),
        "a rank without tokens": batch([9, 0, 4, 2][rank]),
        "idle experts on all ranks but the first": batch(6, 0, 2),
        "no tokens anywhere": batch(0),
        "ids that name no expert": (x, weights, ids.int()),
        "bf16": batch(8 + rank, dtype=torch.bfloat16),
    }


def compare_with_one_process(rank, size):
    torch.manual_seed(0)
    w1, w2 = torch.randn(EXPERTS, 64, HIDDEN) / 8, torch.randn(EXPERTS, HIDDEN, 32) / 8
    whole = Experts.from_float(w1, w2, "mxfp4")
    local = Experts.from_float(w1.split(SHARES[size])[rank], w2.split(SHARES[size])[rank], "mxfp4")
    layer = ExpertParallel(local, EXPERTS)
    with pytest.raises(ValueError, match=f"experts: got 7 on rank {rank}; expected {SHARES[size][rank]}"):
        ExpertParallel(whole, EXPERTS)
    with pytest.raises(ValueError, match=r"x: got shape \[2, 32\]"):
        layer(torch.ones(2, 32), torch.ones(2, 1), torch.ones(2, 1).long())
    return {
        name: (layer(x, weights, ids), fused_moe(x, whole, weights, ids))
        for name, (x, weights, ids) in batches(rank).items()
    }


def run_sharded_transformers_model(folder, rank, size):
    from transformers import AutoModelForCausalLM, DistributedConfig

    from briskmoe.integrations.transformers import convert_experts
    from support.tiny_models import logits_of

    logits = []
    for expert_parallel in (False, True):
        config = DistributedConfig(tp_size=size, enable_expert_parallel=expert_parallel)
        model = AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=config, experts_implementation="briskmoe"
        )
        # Newer releases of transformers keep the experts whole under tensor parallelism.
        if expert_parallel or isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor):
            with pytest.raises(ValueError, match="is sharded"):
                convert_experts(model)
        logits.append(logits_of(model))
    return logits
