"""The launches of a dense product: one expert, and no routing."""

import functools

import torch

from briskmoe.kernels.operands import Activations, PackedStack
from briskmoe.kernels.prepare import prepare
from briskmoe.kernels.products import ProductRunner, runner_for
from briskmoe.kernels.specs import Plan, Product, StackSpec
from briskmoe.kernels.target import Target


def run_dense(
    spec: StackSpec,
    packed: PackedStack,
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    out: torch.Tensor,
    plan: Plan,
    target: Target,
) -> None:
    """Fill `out`. The tensors are as `Batch` describes them, and there is at least one row."""
    precision, group = plan.up.precision, 0
    source = Activations(x, None if x_scale is None else x_scale.expand(len(x), -1).contiguous())
    is_ready = precision == "a16" and x_scale is None
    if x_scale is not None and precision == "a8" and x.dtype == target.fp8:
        group = spec.columns // x_scale.shape[1] % spec.columns
        is_ready = group % plan.up.tile.depth == 0
    if not is_ready:
        source, group = prepare(source, precision, target), 0
    _runner(spec, plan, group, target)(source, packed, None, None, Activations(out), None)


@functools.cache
def _runner(spec: StackSpec, plan: Plan, group: int, target: Target) -> ProductRunner:
    stage, dependent = plan.up, target.dependent_launch
    product = Product("dense", spec, plan.path, stage.precision, stage.tile, dependent, input_group=group)
    return runner_for(product, target)
