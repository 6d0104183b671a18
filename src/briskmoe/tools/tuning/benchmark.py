"""Checks and times plans on the device. This runs in a worker, because a kernel may crash or hang."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import cast

import torch

from briskmoe.calls.unpacking import run_in_torch
from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.block import of_one_expert
from briskmoe.kernels.operands import Batch, Block, Layer, RouterTensors
from briskmoe.kernels.schedules import launcher_of
from briskmoe.plans.shape import BLOCK, DENSE, Shape
from briskmoe.routing import route
from briskmoe.specs import BATCHED, Plan, Target
from briskmoe.tools.synthetic import call_of, expert_map_of, random_batch, random_layer
from briskmoe.tools.timing import calls_per_round, cold_copies, time_calls

ERROR_BOUNDS = {"a16": 0.01, "a8": 0.06, "a4": 0.30}  # relative L2, over 32 rows or more
WORST_ROW_FACTOR = 3  # the worst of thousands of rows lies further out than their mean
ROUNDS = 5
_LEAST_UNEVEN_BUCKET = 8  # between shorter calls, the popular experts would stay in the cache
_LEAST_CAPACITY = 64  # room for the popular experts of a short batched call
_ROUND_BYTES = 4 << 30  # about a millisecond, beside which launching the graph does not count


class WrongResult(Exception):
    pass


class Benchmark:
    """A random layer, one long batch and its exact result. Every bucket uses slices of that batch.

    Its first half is routed evenly and its second unevenly, since the best plan for one can be poor for the
    other. The timed calls take turns at them.
    """

    def __init__(self, shape: Shape, largest_bucket: int, target: Target, device: str) -> None:
        torch.manual_seed(0)
        self.shape, self.target, self.device = shape, target, device
        layer = random_layer(shape, device, target.arch)
        x, routing_weights, ids = self._inputs(largest_bucket)
        self.exact = run_in_torch(layer, Batch(x, routing_weights, ids, None))
        self.norms = self.exact.norm(dim=1).clamp_min(1e-30)  # a row may have no local expert
        self.batch = Batch(x, routing_weights, ids, torch.empty_like(self.exact, dtype=x.dtype))
        self.expert_map = expert_map_of(shape, device)
        self.expert_bytes = sum(stack.codes.nbytes for stack in layer.stacks) // shape.experts
        self.copies: Sequence[Layer | Block] = (
            _copies_of(layer) if shape.kind in (DENSE, BATCHED) else [layer]
        )

    def time(self, bucket: int, plan: Plan) -> float:
        """Microseconds for one call. Raises WrongResult if any row of any call is wrong."""
        out = self.batch.out
        ragged = bucket // 2 + 1  # the bucket's shortest batch
        out[: bucket + 1].fill_(math.nan)
        self._run(bucket, plan, 0, self._slice(0, ragged))
        self._check(plan, self._rows([0], ragged))
        if not out[ragged : bucket + 1].isnan().all():
            raise WrongResult(f"a batch of {ragged} tokens wrote past its last row")

        experts_read = min(self.shape.experts, cdiv(bucket * self.shape.top_k, self.shape.expert_ranks))
        calls = min(self._calls(bucket, experts_read), len(out) // bucket)
        halves = 2 if bucket >= _LEAST_UNEVEN_BUCKET else 1
        starts = [call % halves * (len(out) // 2) + call // halves * bucket for call in range(calls)]
        batches = [(bucket, plan, call, self._slice(start, bucket)) for call, start in enumerate(starts)]
        for *_, batch in batches:
            batch.out.fill_(math.nan)
        timing = time_calls(self._run, batches, self.device, rounds=ROUNDS)
        self._check(plan, self._rows(starts, bucket))
        return timing.microseconds

    def _inputs(self, largest_bucket: int) -> Iterable[torch.Tensor]:
        """Activations, routing weights and ids."""
        tokens = max(largest_bucket, min(largest_bucket * calls_per_round(1), 4096))
        halves = (random_batch(self.shape, tokens, self.device, is_uneven=each) for each in (False, True))
        return map(torch.cat, zip(*halves))

    def _calls(self, bucket: int, experts_read: int) -> int:
        """In one timed round."""
        pairs = max(_ROUND_BYTES // (self.expert_bytes * experts_read) // 2, 1)
        return min(calls_per_round(bucket), 2 * pairs)

    def _run(self, bucket: int, plan: Plan, call: int, batch: Batch) -> None:
        layer = self.copies[call % len(self.copies)]
        launcher_of(layer.spec, call_of(self.shape, bucket, self.target.arch), plan, self.target)(
            layer, batch
        )

    def _check(self, plan: Plan, rows: torch.Tensor) -> None:
        shared = plan.block.shared.precisions if plan.block and plan.block.shared else ()
        bound = max(ERROR_BOUNDS[precision] for precision in plan.precisions + shared)
        errors, norms = (self.batch.out[rows] - self.exact[rows]).norm(dim=1), self.norms[rows]
        worst, overall = torch.stack([(errors / norms).max(), errors.norm() / norms.norm()]).tolist()
        if not worst <= WORST_ROW_FACTOR * bound:
            raise WrongResult(f"a row is off by {worst:.3g}; the bound is {WORST_ROW_FACTOR * bound:.3g}")
        if len(rows) >= 32 and overall > bound:
            raise WrongResult(f"the result is off by {overall:.3g}; the bound is {bound}")

    def _slice(self, start: int, tokens: int) -> Batch:
        x, weights, ids, out = (tensor[start : start + tokens] for tensor in self.batch[:4])
        return Batch(x, weights, ids, out, expert_map=self.expert_map)

    def _rows(self, starts: list[int], tokens: int) -> torch.Tensor:
        return (torch.tensor(starts)[:, None] + torch.arange(tokens)).flatten().to(self.device)


class BlockBenchmark(Benchmark):
    """The router reads each logit from one column of x, so that no rounding can tip a choice."""

    def __init__(self, shape: Shape, largest_bucket: int, target: Target, device: str) -> None:
        self.columns = torch.arange(shape.experts * shape.expert_ranks, device=device) % shape.hidden
        super().__init__(shape, largest_bucket, target, device)
        weight = torch.nn.functional.one_hot(self.columns, shape.hidden).to(self.batch.x.dtype)
        shared: Sequence[Layer | None] = [None]
        if shape.shared_expert:
            layer = random_layer(shape.shared_expert, device, target.arch)
            self.exact += run_in_torch(layer, of_one_expert(self.batch.x))
            self.norms, shared = self.exact.norm(dim=1), _copies_of(layer)
        routed = cast(Layer, self.copies[0])
        self.copies = [
            Block(routed, RouterTensors(weight.clone(), None, None, None), each) for each in shared
        ]

    def _inputs(self, largest_bucket: int) -> Iterable[torch.Tensor]:
        x, _, _ = super()._inputs(largest_bucket)
        x[len(x) // 2 :, : len(self.columns)] += torch.randn_like(x[0, : len(self.columns)])
        return x, *(each.to(self.device) for each in route(x[:, self.columns].cpu(), self.shape.top_k))


class BatchedBenchmark(Benchmark):
    """Every bucket uses the first rows of each expert. Calls take turns at even and uneven counts."""

    def time(self, bucket: int, plan: Plan) -> float:
        x, _, _, out = self.batch[:4]
        capacity, batches = len(x) // self.shape.experts, []
        for counts in self._counts(bucket).clamp_max(capacity).to(self.device, torch.int32):
            batches.append(Batch(x, None, None, out.fill_(math.nan), counts=counts.clone()))
            self._run(bucket, plan, 0, batches[-1])
            is_counted = torch.arange(capacity, device=self.device) < counts[:, None]
            self._check(plan, is_counted.flatten().nonzero()[:, 0])
        calls = [
            (bucket, plan, call, batches[call % 2]) for call in range(self._calls(bucket, self.shape.experts))
        ]
        return time_calls(self._run, calls, self.device, rounds=ROUNDS).microseconds

    def _inputs(self, largest_bucket: int) -> Iterable[torch.Tensor]:
        """As a batch in which each row chooses one expert."""
        capacity = max(2 * largest_bucket, _LEAST_CAPACITY)
        x, weights, _ = random_batch(self.shape, self.shape.experts * capacity, self.device)
        return x, weights, torch.arange(len(x), dtype=torch.int32, device=self.device)[:, None] // capacity

    def _counts(self, bucket: int) -> torch.Tensor:
        """[2, E], with a mean of `bucket`. Every plan gets the same."""
        generator = torch.Generator().manual_seed(bucket)
        popularity = torch.randn(self.shape.experts, generator=generator).exp()
        means = bucket * torch.stack([torch.ones_like(popularity), popularity / popularity.mean()])
        counts = torch.poisson(means, generator)
        counts[:, 0] = bucket  # so that no call is empty
        return counts


HARMLESS_ERRORS = (WrongResult.__name__, "OutOfResources")  # these leave the device usable
_held: list[Benchmark] = []


def set_up(shape: Shape, largest_bucket: int, target: Target, device: str) -> None:
    """Puts a layer on the device for the `time_plan` jobs that follow."""
    open_device(device)
    _held.clear()
    subject = (
        BatchedBenchmark if shape.kind == BATCHED else BlockBenchmark if shape.kind == BLOCK else Benchmark
    )
    _held.append(subject(shape, largest_bucket, target, device))


def time_plan(bucket: int, plan: Plan) -> float:
    return _held[0].time(bucket, plan)


def open_device(device: str) -> None:
    """Raises if the device cannot be used, as after a fault."""
    if device != "cpu":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()


def _copies_of(layer: Layer) -> list[Layer]:
    """For calls that read all of the weights, which would otherwise stay in the cache."""
    count = cold_copies(layer.up.codes.nbytes)
    return [layer, *(layer._replace(stacks=copy.deepcopy(layer.stacks)) for _ in range(count - 1))]
