"""The activation that a config gives a layer's experts. A setting that shapes it is applied or refused."""

import re

from briskmoe.activation import Activation
from briskmoe.checkpoints.families import Family
from briskmoe.checkpoints.settings import first, positive_number, unsupported, wrong
from briskmoe.checkpoints.sources import Settings

_NAME_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function", "dense_act_fn")
_NAMES = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "relu2": "relu2",
    "swigluoai": "swiglu",
    "situ": "situv2",
}
# One for each layer.
ROUTED_LIMITS = ("swiglu_limits", "expert_swiglu_limit_list")
SHARED_LIMITS = ("swiglu_limits_shared", "share_expert_swiglu_limit_list")
_GATE_CAPS = ("activation_situ_beta", "mlp_gate_softcap")
_UP_CAPS = ("activation_situ_linear_beta", "mlp_up_softcap")
_UNDERSTOOD = {"swiglu_limit", "swiglu_alpha", "swiglu_beta", *ROUTED_LIMITS, *_GATE_CAPS, *_UP_CAPS}

# New models keep adding such keys, so one is known by its words.
_BOUNDS = {"clamp", "clip", "limit", "limits", "softcap", "softcapping"}
_BOUNDED = {"act", "activation", "expert", "experts", "ffn", "gate", "glu", "hidden", "mlp", "moe"}
_ELSEWHERE = {"attention", "attn", "audio", "dense", "logit", "mtp", "router", "share", "shared", "vision"}


def _activation_name(settings: Settings, family: Family) -> str:
    key, name = first(settings, *_NAME_KEYS, "ffn_act_fn")
    if key == "ffn_act_fn" and isinstance(name, dict):
        name = name.get("name")
    name = family.activation if name is None else name
    if name is None:
        raise ValueError(
            f"config.json: model_type is {settings.get('model_type')!r}, which is not known, and no key "
            "names its activation; expected hidden_act there, or activation= (--activation in a command)"
        )
    if not isinstance(name, str) or name not in _NAMES:
        raise wrong(key, name, f"one of {', '.join(_NAMES)}")
    return _NAMES[name]


def activation_of(settings: Settings, family: Family, layer: int) -> Activation:
    _refuse_unknown_keys(settings)
    name = _activation_name(settings, family)
    limit, alpha = (positive_number(*first(settings, key)) for key in ("swiglu_limit", "swiglu_alpha"))
    gate_cap, up_cap = (positive_number(*first(settings, *keys)) for keys in (_GATE_CAPS, _UP_CAPS))
    if own_limit := limit_of_layer(settings, ROUTED_LIMITS, layer):
        if name != "silu" or limit or alpha or gate_cap or up_cap:
            raise unsupported(*first(settings, *ROUTED_LIMITS), "it only with plain SiLU")
        return Activation("silu" if family.clamps_after_silu is False else "swiglustep", own_limit)
    if limit and name == "silu" and family.clamps_after_silu:
        return Activation("swiglustep", limit)
    if name == "situv2" or first(settings, "mlp_gate_softcap", "mlp_up_softcap")[1]:
        if not (gate_cap and up_cap):
            keys = (first(settings, *keys)[0] for keys in (_GATE_CAPS, _UP_CAPS))
            raise ValueError(f"config.json: a soft-capped activation needs both {' and '.join(keys)}")
        return Activation("situv2", limit, beta=gate_cap, linear_beta=up_cap)
    is_swiglu = name == "swiglu" or alpha is not None
    if settings.get("swiglu_beta") not in (None, int(is_swiglu)):  # it is added to the up projection
        raise unsupported("swiglu_beta", settings["swiglu_beta"], str(int(is_swiglu)))
    return Activation("swiglu", limit, alpha or Activation.alpha) if is_swiglu else Activation(name, limit)


def limit_of_layer(settings: Settings, keys: tuple[str, ...], layer: int) -> float | None:
    key, limits = first(settings, *keys)
    if not isinstance(limits, list | None):
        raise wrong(key, limits, "a list with a number for each layer")
    return positive_number(key, limits[layer]) if limits and layer < len(limits) else None


def _refuse_unknown_keys(settings: Settings) -> None:
    for key, value in settings.items():
        words = set(re.split(r"[\W_]+", key.lower()))
        shapes_it = words & {"swiglu", "situ"} or (words & _BOUNDS and words & _BOUNDED)
        is_set = any(value) if isinstance(value, list) else bool(value)
        if shapes_it and is_set and key not in _UNDERSTOOD and not words & _ELSEWHERE:
            raise unsupported(key, value, "no such change to the experts' activation")
