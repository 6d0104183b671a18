"""The vLLM plug-in. vLLM calls `register` in every process; it does nothing unless BRISKMOE_VLLM is set."""

from briskmoe.integrations.engines.declining import FORCE, is_forced, reason_of
from briskmoe.integrations.engines.environment import DENSE, read_switch, serves_dense

__all__ = ["register"]

_SWITCH = "BRISKMOE_VLLM"


def register() -> None:
    if not (setting := read_switch(_SWITCH)):
        return
    forced, has_dense = is_forced(), serves_dense()
    from vllm import __version__, envs

    from briskmoe.integrations.vllm._logging import logger

    # vLLM keys its compile cache on these variables,
    # and graphs padded for its own kernels must not be reused.
    envs.environment_variables |= {_SWITCH: lambda: setting, FORCE: lambda: forced, DENSE: lambda: has_dense}
    try:
        from briskmoe.integrations.vllm import _selection

        _selection.install(None if setting == "1" else setting)
    except (AttributeError, ImportError) as error:  # vLLM would let it stop the server
        logger.warning_once("briskmoe stays off in vLLM %s: %s", __version__, reason_of(error))
        return
    if has_dense:
        try:
            from briskmoe.integrations.vllm import _dense

            _dense.install()
        except (AttributeError, ImportError) as error:
            logger.info_once("briskmoe leaves linear layers to vLLM: %s", reason_of(error))
