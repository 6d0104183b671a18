"""The one plan that a call gets: a tuned row if a legal one exists, else the rules' first choice."""

import functools
import warnings
from dataclasses import replace
from typing import NamedTuple

from briskmoe.kernels.routers import router_plan
from briskmoe.kernels.schedules import SCHEDULES
from briskmoe.plans import tables
from briskmoe.plans.candidates import candidates, give_same_bits
from briskmoe.plans.legality import legal_plan
from briskmoe.plans.shape import BLOCK, INVARIANT, MOE, key_of
from briskmoe.plans.table_file import Row
from briskmoe.specs import BATCHED, CallSpec, LayerSpec, Plan, Target


class Choice(NamedTuple):
    plan: Plan
    origin: str  # why, in words; begins with "rules", "user table", "prebuilt table" or "shipped table"


class OtherBitsError(ValueError):
    """The plan can run, but would round otherwise than those of the call's other buckets."""


_warned_files: set[str] = set()


@functools.cache
def choose(layer: LayerSpec, call: CallSpec, target: Target) -> Choice:
    """Raises ValueError if no kernel serves the call. Never times or compiles anything."""
    first = suggested_plans(layer, call, target)[0]
    reason = "no table has a row for this shape and bucket"
    for source, row in rows_for_call(layer, call, target):
        try:
            plan = usable_plan(row.plan, layer, call, target)
        except ValueError as error:
            has_other_bits = isinstance(error, OtherBitsError)
            fault = "batch-invariant" if has_other_bits else "legal for this call"
            reason = f"the plan at {row.place} is not {fault}"
            is_for_other_calls = call.path not in (None, BATCHED) or (
                has_other_bits and row.shape.kind == MOE
            )
            # The other sources are checked when they are made; there the layer's own values are the cause.
            if source == tables.USER and not (is_for_other_calls or layer.up.is_borrowed):
                _warn_once(row)
        else:
            borrowed = f", borrowed from {row.card}" if tables.is_borrowed(row, target) else ""
            return Choice(plan, f"{source} table{borrowed}: {row.place}")
    return Choice(first, f"rules: {reason}")


def suggested_plans(layer: LayerSpec, call: CallSpec, target: Target) -> tuple[Plan, ...]:
    """The rules' candidates. Raises ValueError with the reason if there are none."""
    if plans := candidates(layer, call, target):
        return tuple(_with_block(plan, layer, call, target) for plan in plans) if call.block else plans
    name = layer.up.format.name
    if call.path == BATCHED:
        raise ValueError(
            f"batched_moe has no plans of its own for {name} on {target.arch}; it takes those of top_k=1"
        )
    work = f"{name} with precision {call.precision} at up to {call.bucket} tokens on {target.arch}"
    if call.path:
        raise ValueError(f"path: got {call.path!r}, which cannot serve {work}; expected None or another")
    raise ValueError(f"no kernel serves {work}")


def rows_for_call(layer: LayerSpec, call: CallSpec, target: Target) -> list[tuple[str, Row]]:
    """Each row that the call tries, with its source, best first."""
    own, found = key_of(layer, call), []
    for key in (own, own._replace(kind=MOE, shared=0)) if own.kind in (INVARIANT, BLOCK) else (own,):
        found += tables.rows_for(key, call.bucket, target)
        # Where nothing is gained by the permission, the usual rows apply.
        if key.atomic and not suggested_plans(layer, call, target)[0].atomic:
            found += tables.rows_for(key._replace(atomic=False), call.bucket, target)
        # A user's or a bundle's row for the whole layer also serves its calls with a map.
        if key.expert_ranks > 1:
            whole = tables.rows_for(key._replace(expert_ranks=1), call.bucket, target)
            found += [(source, row) for source, row in whole if source != tables.SHIPPED]
    return found


def usable_plan(name: str, layer: LayerSpec, call: CallSpec, target: Target) -> Plan:
    """`legal_plan`, and no table may change the bits of a batch-invariant call."""
    plan = legal_plan(name, layer, call, target)
    if call.invariant and not give_same_bits(plan, usual := suggested_plans(layer, call, target)[0]):
        raise OtherBitsError(f"it is not batch-invariant, since its bits can differ from {usual.name}'s")
    return _with_block(plan, layer, call, target)


def _with_block(plan: Plan, layer: LayerSpec, call: CallSpec, target: Target) -> Plan:
    """For `moe_block`, adds the router's kernels, and the plan of a shared expert that runs apart."""
    if not call.block:
        return plan
    block, shared = router_plan(call.block, call, target), call.block.shared
    if shared and not SCHEDULES[plan.schedule].holds_shared(layer, shared, call):
        block = replace(block, shared=choose(shared, call.of_shared_expert(), target).plan)
    return replace(plan, block=block)


def _warn_once(row: Row) -> None:
    file = row.place.rpartition(", line ")[0]
    if file not in _warned_files:
        _warned_files.add(file)
        warnings.warn(
            f"{row.place}: skipping {row.plan!r}, which is not a legal plan for this layer in this release; "
            "`briskmoe info --check` lists such rows",
            stacklevel=1,
        )


tables.on_change += [choose.cache_clear, _warned_files.clear]
