"""Whether a plug-in is turned on, and whether this device suits it."""

import os

import torch

from briskmoe.checks.arguments import check_choice
from briskmoe.integrations.engines.declining import NotServed, read_flag
from briskmoe.specs import target_of

DENSE = "BRISKMOE_DENSE"


def read_switch(variable: str) -> str | None:
    """None for off, "1" for each format's own precision, or the precision asked for."""
    setting = os.environ.get(variable, "").strip().lower() or "0"
    check_choice(variable, setting, ("0", "1", "a16", "a8"))
    return None if setting == "0" else setting


def serves_dense() -> bool:
    """Whether linear layers and shared experts are served beside the routed experts."""
    return read_flag(DENSE, "1")


def architecture_of(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise NotServed(f"there are no kernels for {device.type} devices")
    try:
        return target_of(torch.device("cuda", torch.cuda.current_device())).arch
    except ValueError as error:
        raise NotServed(f"there are no kernels for this GPU ({error})") from None
