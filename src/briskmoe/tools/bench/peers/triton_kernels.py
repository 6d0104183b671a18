"""The triton_kernels that vLLM bundles, for bf16 from 128 tokens. With MXFP4, Humming is faster.

It ships only the GEMMs, so a lean sort of the slots by expert comes first.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from briskmoe.tools.bench.job import Job, Variants


def matmul_ogs(job: Job) -> Variants:
    from vllm.utils.import_utils import import_triton_kernels

    import_triton_kernels()
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels import routing
    from triton_kernels.matmul_ogs_details import opt_flags

    shape = job.shape
    w1, w2 = torch.stack(job.tensors["w1"].chunk(2, 1), 2).flatten(1, 2).mT, job.tensors["w2"].mT
    silu = ogs.FusedActivation(ogs.FnSpecs("silu", _silu_of_pairs, ()), (), 2)

    def run(flags: Any, x: torch.Tensor, _: object, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        opt_flags.reset_opt_flags_constraints()
        opt_flags.update_opt_flags_constraints(flags)
        counts, row_of, slot_of, weights = _sort_slots(ids, weights, shape.experts)
        tiles = routing.compute_expt_data(counts, shape.experts, ids.numel())
        data = routing.RoutingData(weights, counts, shape.experts, shape.top_k, tiles)
        gather, scatter = routing.GatherIndx(slot_of, row_of), routing.ScatterIndx(row_of, slot_of)
        x = ogs.matmul_ogs(x, w1, None, data, gather_indx=gather, fused_activation=silu)
        return ogs.matmul_ogs(x, w2, None, data, scatter_indx=scatter, gammas=weights)

    choices: list[dict[str, Any]] = [{}, {"split_k": 1, "is_persistent": False}]
    return lambda tokens: [functools.partial(run, choice) for choice in choices] if tokens >= 128 else []


@triton.jit
def _rank(ids: tl.tensor, counts: tl.tensor, rank: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < slots
    tl.store(rank + at, tl.atomic_add(counts + tl.load(ids + at, live, 0), 1, live, sem="relaxed"), live)


@triton.jit
def _place(
    ids: tl.tensor, weights: tl.tensor, rank: tl.tensor, counts: tl.tensor, row_of: tl.tensor,
    slot_of: tl.tensor, sorted_weights: tl.tensor, slots: tl.tensor, experts: tl.tensor, BINS: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    live = at < slots
    count = tl.load(counts + tl.arange(0, BINS), tl.arange(0, BINS) < experts, 0)
    row = tl.gather(tl.cumsum(count) - count, tl.load(ids + at, live, 0), 0) + tl.load(rank + at, live, 0)
    tl.store(row_of + at, row, live)
    tl.store(slot_of + row, at, live)
    tl.store(sorted_weights + row, tl.load(weights + at, live), live)


@triton.jit
def _silu_of_pairs(value: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(value, (value.shape[0], value.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * up


def _sort_slots(ids: torch.Tensor, weights: torch.Tensor, experts: int) -> tuple[torch.Tensor, ...]:
    """Each expert's count, each slot's sorted row, each row's slot, and the sorted weights."""
    slots, counts, rank = ids.numel(), ids.new_zeros(experts), torch.empty_like(ids)
    outputs = ids.new_empty(slots), ids.new_empty(slots), weights.new_empty(slots)
    _rank[(triton.cdiv(slots, 128),)](ids, counts, rank, slots, 128)
    bins = triton.next_power_of_2(experts)
    _place[(triton.cdiv(slots, 256),)](ids, weights, rank, counts, *outputs, slots, experts, bins)
    return counts, *outputs
