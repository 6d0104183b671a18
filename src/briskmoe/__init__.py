"""Fused, quantized mixture-of-experts layers for PyTorch."""

from briskmoe.activation import Activation
from briskmoe.block import Router, moe_block
from briskmoe.bundles.serving import load_prebuilt
from briskmoe.experts import Experts
from briskmoe.explanation import explain
from briskmoe.linear import LinearWeight, linear
from briskmoe.moe import batched_moe, fused_moe
from briskmoe.plans.tables import load_tables
from briskmoe.routing import route
from briskmoe.warming import warm_up

__version__ = "0.2.0"
__all__ = [
    "Activation",
    "Experts",
    "LinearWeight",
    "Router",
    "batched_moe",
    "explain",
    "fused_moe",
    "linear",
    "load_prebuilt",
    "load_tables",
    "moe_block",
    "route",
    "warm_up",
]
