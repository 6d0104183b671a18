"""One layer's calls: their arguments, their exact results and the least work that they take."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from briskmoe.calls.unpacking import run_in_torch
from briskmoe.experts import Experts
from briskmoe.explanation import explain
from briskmoe.kernels.operands import Batch
from briskmoe.linear import LinearWeight, linear
from briskmoe.moe import fused_moe
from briskmoe.plans.shape import Shape
from briskmoe.tools.synthetic import expert_map_of, random_batch
from briskmoe.tools.timing import cold_copies

_CHECKED_ROWS = 256  # of a call, spread evenly
Arguments = tuple[Any, ...]  # x and the weights, and for a MoE layer also the routing weights and ids
Run = Callable[..., torch.Tensor]  # takes those
Variants = Callable[[int], Sequence[Run]]  # a peer's ways to run so many tokens; the fastest counts


class Job:
    def __init__(
        self, shape: Shape, weights: Experts | LinearWeight, path: str | None = None, is_uneven: bool = False
    ) -> None:
        self.shape, self.is_uneven = shape, is_uneven
        self.spec, self.device = weights._layer.spec, weights.device
        self.expert_map, is_dense = expert_map_of(shape, self.device), self.spec.is_dense
        options: dict[str, Any] = dict(precision=shape.precision, path=path)
        options |= {} if is_dense else dict(deterministic=not shape.atomic, expert_map=self.expert_map)
        self.run = functools.partial(linear if is_dense else fused_moe, **options)
        self.explain = functools.partial(explain, weights, top_k=None if is_dense else shape.top_k, **options)
        copies = cold_copies(weights.nbytes) if is_dense and self.device.type != "cpu" else 1
        self.weights = [weights, *(copy.deepcopy(weights) for _ in range(copies - 1))]

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The weights as a checkpoint holds them, gate rows first."""
        return self.weights[0].state_dict()

    def batch(self, tokens: int, index: int) -> Arguments:
        weights = self.weights[index % len(self.weights)]
        x, *routing = random_batch(self.shape, tokens, self.device, is_uneven=self.is_uneven)
        return (x, weights) if self.spec.is_dense else (x, weights, *routing)

    def judge(self, batch: Arguments) -> Callable[[list[torch.Tensor]], float]:
        """Gives the error of some calls' outputs, the last of which is for `batch`."""
        x, weights, *routing = batch
        count = min(len(x), _CHECKED_ROWS)
        rows = torch.arange(count, device=x.device) * (len(x) - 1) // max(count - 1, 1)
        slots = [each[rows] for each in routing] or [None, None]
        exact = run_in_torch(weights._layer, Batch(x[rows], slots[0], slots[1], None))

        def error_of(outputs: list[torch.Tensor]) -> float:
            if not all(each.isfinite().all() for each in outputs):
                return float("inf")
            return float((outputs[-1][rows] - exact).norm() / exact.norm().clamp_min(1e-30))

        return error_of

    def work(self, batch: Arguments) -> tuple[float, float]:
        """The least that a call must move, in bytes, and compute, in floating-point operations."""
        (x, weights, *_), spec = batch, self.spec
        local = torch.zeros(len(x)) if spec.is_dense else batch[3][batch[3] < spec.up.experts]
        share = len(local.unique()) / spec.up.experts
        moved = share * weights.nbytes + x.nbytes + 2 * len(x) * spec.down.rows
        return moved, 2 * len(local) * sum(each.rows * each.columns for each in spec.stacks)
