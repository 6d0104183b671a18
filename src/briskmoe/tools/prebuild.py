"""Finds exactly the kernels that dispatch can choose for some layers, and compiles them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from briskmoe.bundles.bundle import Bundle, add_to_bundle
from briskmoe.calls.batch_checks import with_fp8_input
from briskmoe.calls.dispatch import launches_of
from briskmoe.formats.registry import FORMATS
from briskmoe.kernels.operands import Layer
from briskmoe.kernels.runtime.binaries import Binary, binary_of
from briskmoe.kernels.runtime.workers import COMPILE_SECONDS, Pool, WorkerError
from briskmoe.plans.candidates import candidates
from briskmoe.plans.choice import choose, rows_for_call, usable_plan
from briskmoe.plans.shape import Shape, key_of
from briskmoe.plans.table_file import Row
from briskmoe.specs import BATCHED, CallSpec, LayerSpec, Plan, Target
from briskmoe.tools.calls import LayerCall
from briskmoe.tools.synthetic import call_of, meta_layer

if TYPE_CHECKING:
    from briskmoe.kernels.runtime.compiler import Variant
    from briskmoe.kernels.runtime.launch import Launch


@dataclass
class Contents:
    """What the bundle for one architecture is to hold."""

    target: Target
    kernels: dict[str, tuple[Variant, str]] = field(default_factory=dict)  # each with a call that needs it
    rows: dict[object, Row] = field(default_factory=dict)

    def add_layer(self, shape: Shape, buckets: Sequence[int], inputs: Sequence[dict[str, Any]]) -> None:
        """`inputs` are fields of `CallSpec`. Raises ValueError for a shape that has no kernels."""
        if shape.kind == BATCHED:  # it has no routing
            inputs = [{"scale_groups": fields.get("scale_groups", 0)} for fields in inputs]
        for stored in _encodings(shape, self.target):
            specs = _value_variants(meta_layer(stored, self.target.arch).spec)
            for spec, bucket, fields in itertools.product(specs, buckets, inputs):
                call = call_of(stored, bucket, self.target.arch)._replace(**fields)
                call = with_fp8_input(call, spec, call.scale_groups)
                if call.path == BATCHED and not candidates(spec, call, self.target):
                    call = call._replace(path=None)  # it runs as a batch of top-1 rows
                for plan in dict.fromkeys(self._plans(stored, spec, call)):
                    layer_call = LayerCall(stored, call, plan, self.target, spec)
                    self.add(str(layer_call), layer_call.launches())

    def add_borrowed(self, name: str, layer: Layer, call: CallSpec, shared: Layer | None = None) -> None:
        """A call on an engine's weights, which no `Shape` describes. A shared expert counts only if held."""
        for spec in _value_variants(layer.spec):
            for plan in self._plans_by_card(spec, call).values():
                if not (plan.block and plan.block.shared):
                    launches = launches_of(layer._replace(spec=spec), call, plan, self.target, shared)
                    self.add(f"{name}, {call.bucket} tokens, {plan.name}", launches)

    def add(self, call: str, launches: Iterable[Launch]) -> None:
        for launch in launches:
            self.kernels.setdefault(launch.variant.key, (launch.variant, call))

    def _plans_by_card(self, spec: LayerSpec, call: CallSpec) -> dict[str, Plan]:
        """The plan of each card that has tuned rows, and that of any other card."""
        cards = sorted({"", *(row.card for _, row in rows_for_call(spec, call, self.target))})
        return {card: choose(spec, call, replace(self.target, card=card)).plan for card in cards}

    def _plans(self, shape: Shape, spec: LayerSpec, call: CallSpec) -> Iterator[Plan]:
        """The bundle records them, so that the tables at hand where it serves change nothing."""
        for card, plan in self._plans_by_card(spec, call).items():
            row = Row(self.target.arch, card, shape, call.bucket, plan.name)
            if key_of(spec, call) == shape.key:
                with contextlib.suppress(ValueError):
                    plan = usable_plan(self.rows.setdefault(row.key, row).plan, spec, call, self.target)
            yield plan


def _encodings(shape: Shape, target: Target) -> list[Shape]:
    """Where the card's FP8 is not that of checkpoints, servers hand over weights in either."""
    if FORMATS[shape.format].bits == 8 and target.fp8 == torch.float8_e4m3fnuz:
        return [replace(shape, element=element) for element in FORMATS[shape.format].elements]
    return [shape]


def _value_variants(spec: LayerSpec) -> Iterator[LayerSpec]:
    """The specs that weights of this shape can have: group scales may keep them from folding to FP8."""
    choices = ([each, replace(each, folds_to_fp8=False)] if each.group else [each] for each in spec.stacks)
    return (replace(spec, stacks=stacks) for stacks in dict.fromkeys(itertools.product(*choices)))


def build(
    contents: Contents, folder: Path, processes: int, advance: Callable[[], None]
) -> tuple[Bundle | None, list[str]]:
    """Also returns why each kernel that failed did. The others still build."""
    binaries: dict[str, Binary] = {}
    arch, failures = contents.target.arch, []
    # Processes serve one architecture each: Triton's AMD backend carries state from one to the next.
    with Pool(min(processes, len(contents.kernels)), COMPILE_SECONDS) as pool:
        jobs = {pool.submit(binary_of, each[0], contents.target): each for each in contents.kernels.values()}
        for job in as_completed(jobs):
            variant, call = jobs[job]
            try:
                binaries[variant.key] = job.result()
            except WorkerError as error:
                failures.append(f"{arch}, {call}: {variant.key}: {error}")
            advance()
    if not binaries:
        return None, failures
    return add_to_bundle(folder, arch, binaries, contents.rows.values(), complete=not failures), failures
