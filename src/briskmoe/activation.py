"""The function between an expert's two matrices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Activation:
    """With gate g and up u, after `limit` has made g = min(g, limit) and u = clamp(u, ±limit):

    silu: g·σ(g)·u. gelu, gelu_tanh: gelu(g)·u. relu2: max(g, 0)²·u.
    swiglu: g·σ(alpha·g)·(u + 1). situv2: beta·tanh(g/beta)·σ(g)·linear_beta·tanh(u/linear_beta).

    A layer without a gate leaves out the factor that holds u.
    """

    name: str = "silu"
    limit: float | None = None
    alpha: float = 1.702
    beta: float = 1.0
    linear_beta: float = 1.0
