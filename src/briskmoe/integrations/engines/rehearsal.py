"""Stand-ins for a layer, on which an engine's method shows what it would do before we choose."""

import copy
from typing import Any

from briskmoe.experts import _take_stacks
from briskmoe.formats.stack import WeightStack
from briskmoe.integrations.engines import checkpoint
from briskmoe.integrations.engines.declining import NotServed
from briskmoe.integrations.engines.scheme import Scheme


def blank_copy(layer: Any, **changes: Any) -> Any:
    """With the attributes of `layer`, but without its parameters. Nothing done to it reaches `layer`."""
    blank = object.__new__(type(layer))
    for name, value in vars(layer).items():
        vars(blank)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    blank._parameters.clear()
    for name, value in changes.items():
        setattr(blank, name, value)
    return blank


def stacks_of(layer: Any, scheme: Scheme) -> list[WeightStack]:
    """The parameters pass the checks that packing makes, so that loading will not raise."""
    names = checkpoint.parameter_names(scheme, has_bias=False)
    arguments = checkpoint.read_arguments(layer, scheme, names, are_dummy=False)
    try:
        return _take_stacks(arguments)[0]
    except (TypeError, ValueError) as error:
        raise NotServed(f"their parameters are not {scheme.format} as briskmoe takes it ({error})") from None
