"""Whether a table's rows can be used by this release."""

from collections.abc import Iterable, Iterator

from briskmoe.plans.choice import usable_plan
from briskmoe.plans.table_file import Row
from briskmoe.specs import usual_target
from briskmoe.tools.synthetic import call_of, meta_layer


def why_illegal(row: Row) -> str | None:
    if (target := usual_target(row.arch)) is None:
        return f"there are no kernels for {row.arch}"
    where = f"{row.shape} at {row.bucket} tokens"
    try:
        layer = meta_layer(row.shape, row.arch).spec
        usable_plan(row.plan, layer, call_of(row.shape, row.bucket, row.arch), target)
    except ValueError as error:
        return f"{row.plan!r} is not a legal plan for {where}: {error}"
    return None


def faults_of(rows: Iterable[Row]) -> Iterator[str]:
    """One line for each row that is illegal, or has the key of an earlier one."""
    first: dict[object, Row] = {}
    for row in rows:
        if first.setdefault(row.key, row) is not row:
            yield f"{row.place}: has the same key as {first[row.key].place}"
        if reason := why_illegal(row):
            yield f"{row.place}: {reason}"
