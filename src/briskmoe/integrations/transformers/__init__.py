"""Importing this module registers `experts_implementation="briskmoe"` with transformers."""

from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from briskmoe.integrations.transformers._backend import NAME, experts_forward
from briskmoe.integrations.transformers._converting import convert_experts
from briskmoe.integrations.transformers._hooks import install
from briskmoe.integrations.transformers._loading import load_model

__all__ = ["convert_experts", "load_model"]

ExpertsInterface.register(NAME, experts_forward)
FP8ExpertsInterface.register(NAME, experts_forward)
install()
