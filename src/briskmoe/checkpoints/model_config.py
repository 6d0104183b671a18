"""What config.json says about a model's experts, apart from their number format."""

from typing import Any

from briskmoe.activation import Activation

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
    "swigluoai": "swiglu",
    "situ": "situv2",
}
# These configs say "silu" or nothing, and their modelling code applies GPT-OSS's gate.
_SWIGLU_MODELS = ("gpt_oss", "minimax_m3", "openai_privacy_filter")


class ModelConfig:
    """The language model's settings, also where they are nested in a multimodal config."""

    def __init__(self, config: dict[str, Any]) -> None:
        nested = config.get("text_config")
        self.settings = config | nested if isinstance(nested, dict) else config
        self._model_type = str(self.settings.get("model_type"))

    @property
    def experts(self) -> int | None:
        return self._count("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")

    @property
    def top_k(self) -> int | None:
        return self._count("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_k")

    @property
    def hidden_size(self) -> int | None:
        return self._count("moe_latent_size", "hidden_size")

    @property
    def interleaved(self) -> bool:
        """Whether a fused projection alternates gate and up rows."""
        return self._model_type == "gpt_oss"

    @property
    def expects_gate(self) -> bool:
        """No known model uses SiLU without a gate, so there a missing gate is a damaged checkpoint."""
        return self._activation_name() not in ("relu2", "gelu", "gelu_tanh")

    @property
    def expects_bias(self) -> bool:
        return self._model_type == "gpt_oss"

    @property
    def weight_on_input(self) -> bool:
        return self._model_type.startswith("llama4")

    def activation(self, layer: int) -> Activation:
        limits = self.settings.get("swiglu_limits")
        if isinstance(limits, list) and layer < len(limits) and limits[layer]:
            raise ValueError(
                f"config.json: swiglu_limits clamps layer {layer}'s gate after its activation; "
                "only a clamp before the activation is supported"
            )
        name = self._activation_name()
        limit, alpha = self._number("swiglu_limit"), self._number("swiglu_alpha")
        if name == "swiglu" or alpha or self._model_type.startswith(_SWIGLU_MODELS):
            return Activation("swiglu", limit=limit or 7.0, alpha=alpha or 1.702)
        if name == "situv2":
            beta, linear_beta = (
                self._number("activation_situ_beta"),
                self._number("activation_situ_linear_beta"),
            )
            if not (beta and linear_beta):
                raise ValueError(
                    "config.json: situ needs activation_situ_beta and activation_situ_linear_beta"
                )
            return Activation(name, limit=limit, beta=beta, linear_beta=linear_beta)
        return Activation(name, limit=limit)

    def _activation_name(self) -> str:
        for key in ("mlp_hidden_act", "hidden_activation", "hidden_act"):
            if (name := self.settings.get(key)) is not None:
                if not isinstance(name, str) or name not in _ACTIVATIONS:
                    raise ValueError(
                        f"config.json: {key} is {name!r}; expected one of {', '.join(_ACTIVATIONS)}"
                    )
                return _ACTIVATIONS[name]
        return "silu"

    def _count(self, *keys: str) -> int | None:
        for key in keys:
            value = self.settings.get(key)
            if type(value) is int:
                return value
            if value is not None and not isinstance(value, list):  # some give one for each layer or modality
                raise ValueError(f"config.json: {key} is {value!r}; expected an integer")
        return None

    def _number(self, key: str) -> float | None:
        """Zero stands for "none" in these configs."""
        value = self.settings.get(key)
        if value is not None and (type(value) not in (int, float) or not value >= 0):
            raise ValueError(f"config.json: {key} is {value!r}; expected a positive number or null")
        return float(value) if value else None
