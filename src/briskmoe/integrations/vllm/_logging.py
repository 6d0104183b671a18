"""vLLM shows only the loggers under its own, so the plug-in speaks through one of those."""

from vllm.logger import init_logger

logger = init_logger("vllm.briskmoe")
