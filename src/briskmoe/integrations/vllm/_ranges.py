"""Keeps our linear op out of the code that vLLM compiles for long batches.

vLLM traces a model once, and compiles that graph for each range of batch sizes. The graph gets both our op
and vLLM's own steps, and each range drops one of them as dead code. Inside the op, vLLM's steps would run
from Python, and none of its passes could fuse them.
"""

import contextlib

import torch
from vllm.compilation.passes.inductor_pass import get_pass_context
from vllm.config import CompilationConfig, CompilationMode

from briskmoe.integrations.engines.dense import ShortBatches


def lacks_ranges(config: CompilationConfig) -> bool:
    """Whether the model is compiled in another way, which might run both."""
    has_ranges = config.mode == CompilationMode.VLLM_COMPILE and config.backend == "inductor"
    return config.mode != CompilationMode.NONE and not has_ranges


def end_a_range_at(rows: int, config: CompilationConfig) -> None:
    ends = config.compile_ranges_endpoints
    if ends and rows < max(ends):
        config.compile_ranges_endpoints = sorted({*ends, rows})


def trace(layer: ShortBatches, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    ours, theirs = layer.through_op(x, bias), layer.theirs(layer.linear, x, bias)
    chosen: torch.Tensor = torch.ops.briskmoe.by_compile_range(ours, theirs, layer.most_rows)
    return chosen


def _by_compile_range(short: torch.Tensor, long: torch.Tensor, most_rows: int) -> torch.Tensor:
    with contextlib.suppress(AssertionError):  # outside a range, our op serves any batch
        if get_pass_context().compile_range.start > most_rows:
            return long.clone()
    return short.clone()  # an op may not return its input. Inductor removes the copy


_library = torch.library.Library("briskmoe", "FRAGMENT")
_library.define("by_compile_range(Tensor short, Tensor long, int most_rows) -> Tensor")
# Dynamo keeps such an op whole, and each range's compiler then traces through it.
_library.impl("by_compile_range", _by_compile_range, "CompositeImplicitAutograd")
