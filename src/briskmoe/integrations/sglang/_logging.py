"""Every layer of a model would say the same, so each message is logged once."""

import functools
import logging

_logger = logging.getLogger("briskmoe.sglang")


@functools.cache
def log_once(message: str, level: int = logging.INFO) -> None:
    _logger.log(level, message)


def warn_once(message: str) -> None:
    log_once(message, logging.WARNING)
