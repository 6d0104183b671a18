"""The two ways to leave a layer to the engine: an obstacle always does, and a doubt does unless forced."""

import os
from collections.abc import Callable, Mapping

from briskmoe.checks.arguments import check_choice

FORCE = "BRISKMOE_FORCE"
Warn = Callable[[str], object]
_MODELS_LEFT = {  # by the engine and the start of the model's type
    ("vllm", "ergo"): "Ergo puts a norm on each expert's output",
    ("sglang", "inkling"): "Inkling reorders their rows and packs their routing for SGLang's kernels",
    ("sglang", "beam"): "Beam sums their results in its own all-reduce",
}


class NotServed(Exception):
    """Says why a layer stays with the engine."""


def read_flag(variable: str, default: str) -> bool:
    setting = os.environ.get(variable, "").strip() or default
    check_choice(variable, setting, ("0", "1"))
    return setting == "1"


def is_forced() -> bool:
    return read_flag(FORCE, "0")


def first_that_applies(reasons: Mapping[str, object]) -> str | None:
    return next((reason for reason, applies in reasons.items() if applies), None)


def check_obstacles(obstacles: Mapping[str, object]) -> None:
    if reason := first_that_applies(obstacles):
        raise NotServed(reason)


def check_model_type(engine: str, model_type: str) -> None:
    for (its_engine, start), reason in _MODELS_LEFT.items():
        if its_engine == engine and model_type.startswith(start):
            raise NotServed(reason)


def check_doubt(doubt: str | None, warn: Warn) -> None:
    if doubt and not is_forced():
        raise NotServed(f"{doubt}; {FORCE}=1 serves them anyway")
    if doubt:
        warn(f"briskmoe is forced, though {doubt}")


def reason_of(error: Exception) -> str:
    """One line for the log, also for the errors of an engine that has changed."""
    if isinstance(error, NotServed):
        return str(error)
    return f"{type(error).__name__}: " + " ".join(str(error).split())[:300]
