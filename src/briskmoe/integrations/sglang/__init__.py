"""The SGLang plug-in. SGLang calls `register` in every process; it does nothing without BRISKMOE_SGLANG."""

from briskmoe.integrations.engines.declining import is_forced
from briskmoe.integrations.engines.environment import read_switch, serves_dense

__all__ = ["register"]

SWITCH = "BRISKMOE_SGLANG"


def register() -> None:
    """SGLang logs what this raises, and goes on without the plug-in."""
    if (setting := read_switch(SWITCH)) is None:
        return
    is_forced(), serves_dense()  # they refuse a mistyped value now
    from briskmoe.integrations.sglang._hooks import install

    install(None if setting == "1" else setting)
