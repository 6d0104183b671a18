"""What SGLang's Triton runner computes between a layer's two GEMMs."""

from typing import Any

from briskmoe.activation import Activation
from briskmoe.integrations.engines.declining import NotServed


def activation_of(config: Any) -> Activation:
    """Of a layer's `MoeRunnerConfig`."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if name == "situ" and limit:
        return Activation("situv2", beta=alpha or 4.0, linear_beta=limit)
    if name == "silu" and config.is_gated:
        if alpha is None:
            return (
                Activation("swiglustep", limit) if limit else Activation("silu", config.swiglu_limit or None)
            )
        if limit and config.gemm1_beta in (None, 1):
            return Activation("swiglu", limit, alpha)
    elif name in ("silu", "gelu", "gelu_tanh", "relu2") and alpha is limit is config.swiglu_limit is None:
        return Activation(name)
    raise NotServed(
        f"their activation is {name} with alpha {alpha}, beta {config.gemm1_beta} and limit {limit}"
    )


def is_interleaved(layer: Any) -> bool:
    """The config's flag is set on most layers, but only GPT-OSS's activation reads it."""
    config = layer.moe_runner_config
    is_gpt_oss = config.gate_up_interleaved and activation_of(config).name == "swiglu"
    return bool(is_gpt_oss or getattr(layer, "inference_moe_w13_interleaved", False))
