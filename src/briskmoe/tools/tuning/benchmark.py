"""Checks and times plans on the device. This runs in a worker, because a kernel may crash or hang."""

import copy
import math

import torch

from briskmoe.calls.unpacking import run_in_torch
from briskmoe.checks.sizes import cdiv
from briskmoe.kernels.families import schedule_of
from briskmoe.kernels.operands import Batch, Layer
from briskmoe.plans.shape import Shape
from briskmoe.specs import Plan, Target, bucket_of
from briskmoe.tools.synthetic import expert_map_of, random_batch, random_layer
from briskmoe.tools.timing import calls_per_round, cold_copies, time_calls

ERROR_BOUNDS = {"a16": 0.01, "a8": 0.06, "a4": 0.30}  # relative L2, over 32 rows or more
WORST_ROW_FACTOR = 3  # the worst of thousands of rows lies further out than their mean
ROUNDS = 5
_LEAST_UNEVEN_BUCKET = 8  # between shorter calls, the popular experts would stay in the cache
_ROUND_BYTES = 4 << 30  # about a millisecond, beside which launching the graph does not count


class WrongResult(Exception):
    pass


class Benchmark:
    """One random layer, one long batch and its exact result. Every bucket uses slices of that batch.

    Its first half is routed evenly and its second unevenly, since the best plan for one can be poor for the
    other. The timed calls take turns at them.
    """

    def __init__(self, shape: Shape, largest_bucket: int, target: Target, device: str) -> None:
        torch.manual_seed(0)
        self.shape, self.target, self.device = shape, target, device
        tokens = max(largest_bucket, min(largest_bucket * calls_per_round(1), 4096))
        layer = random_layer(shape, device, target.arch)
        halves = (random_batch(shape, tokens, device, is_uneven=is_uneven) for is_uneven in (False, True))
        x, routing_weights, ids = map(torch.cat, zip(*halves))
        self.exact = run_in_torch(layer, Batch(x, routing_weights, ids, None))
        self.norms = self.exact.norm(dim=1).clamp_min(1e-30)  # a row may have no local expert
        self.batch = Batch(x, routing_weights, ids, torch.empty_like(self.exact, dtype=x.dtype))
        self.expert_map = expert_map_of(shape, device)
        self.expert_bytes = sum(stack.codes.nbytes for stack in layer.stacks) // shape.experts
        self.copies = _copies_of(layer)

    def time(self, bucket: int, plan: Plan) -> float:
        """Microseconds for one call. Raises WrongResult if any row of any call is wrong."""
        out = self.batch.out
        ragged = bucket // 2 + 1  # the bucket's shortest batch
        out[: bucket + 1].fill_(math.nan)
        self._run(plan, 0, self._slice(0, ragged))
        self._check(plan, [0], ragged)
        if not out[ragged : bucket + 1].isnan().all():
            raise WrongResult(f"a batch of {ragged} tokens wrote past its last row")

        weight_bytes = self.expert_bytes * min(
            self.shape.experts, cdiv(bucket * self.shape.top_k, self.shape.expert_ranks)
        )
        calls = min(
            calls_per_round(bucket), len(out) // bucket, 2 * max(_ROUND_BYTES // weight_bytes // 2, 1)
        )
        halves = 2 if bucket >= _LEAST_UNEVEN_BUCKET else 1
        starts = [call % halves * (len(out) // 2) + call // halves * bucket for call in range(calls)]
        batches = [(plan, call, self._slice(start, bucket)) for call, start in enumerate(starts)]
        for *_, batch in batches:
            batch.out.fill_(math.nan)
        timing = time_calls(self._run, batches, self.device, rounds=ROUNDS)
        self._check(plan, starts, bucket)
        return timing.microseconds

    def _slice(self, start: int, tokens: int) -> Batch:
        x, weights, ids, out = (tensor[start : start + tokens] for tensor in self.batch[:4])
        return Batch(x, weights, ids, out, expert_map=self.expert_map)

    def _run(self, plan: Plan, call: int, batch: Batch) -> None:
        layer = self.copies[call % len(self.copies)]
        schedule_of(layer.spec, self.shape.call(bucket_of(len(batch.x))), plan, self.target)(layer, batch)

    def _check(self, plan: Plan, starts: list[int], tokens: int) -> None:
        rows = (torch.tensor(starts)[:, None] + torch.arange(tokens)).flatten().to(self.device)
        bound = max(ERROR_BOUNDS[precision] for precision in plan.precisions)
        errors, norms = (self.batch.out[rows] - self.exact[rows]).norm(dim=1), self.norms[rows]
        worst, overall = torch.stack([(errors / norms).max(), errors.norm() / norms.norm()]).tolist()
        if not worst <= WORST_ROW_FACTOR * bound:
            raise WrongResult(f"a row is off by {worst:.3g}; the bound is {WORST_ROW_FACTOR * bound:.3g}")
        if len(rows) >= 32 and overall > bound:
            raise WrongResult(f"the result is off by {overall:.3g}; the bound is {bound}")


HARMLESS_ERRORS = (WrongResult.__name__, "OutOfResources")  # these leave the device usable
_held: list[Benchmark] = []


def set_up(shape: Shape, largest_bucket: int, target: Target, device: str) -> None:
    """Puts a layer on the device for the `time_plan` jobs that follow."""
    open_device(device)
    _held.clear()
    _held.append(Benchmark(shape, largest_bucket, target, device))


def time_plan(bucket: int, plan: Plan) -> float:
    return _held[0].time(bucket, plan)


def open_device(device: str) -> None:
    """Raises if the device cannot be used, as after a fault."""
    if device != "cpu":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()


def _copies_of(layer: Layer) -> list[Layer]:
    count = cold_copies(layer.up.codes.nbytes) if layer.spec.is_dense else 1
    return [layer, *(layer._replace(stacks=copy.deepcopy(layer.stacks)) for _ in range(count - 1))]
