"""What AITER's enums, attributes and environment variables mean in native terms."""

import functools
import os
from typing import NamedTuple

import torch

from briskmoe.activation import Activation
from briskmoe.checks.arguments import FP8, HALVES, check_flag, check_number
from briskmoe.compat.aiter._arguments import check_member
from briskmoe.compat.aiter._weights import Layout, format_of
from briskmoe.compat.aiter.ops.enum import ActivationType, QuantType
from briskmoe.compat.aiter.ops.flydsl.moe_common import GateMode
from briskmoe.formats.registry import FORMATS
from briskmoe.specs import GROUPED

_ACTIVATIONS = {
    ActivationType.Silu: "silu",
    ActivationType.Gelu: "gelu",
    ActivationType.Swiglu: "swiglu",
    ActivationType.Situv2: "situv2",
    ActivationType.Relu2: "relu2",
}
_GATED_ONLY = ("swiglu", "situv2")
_PRECISIONS = {**dict.fromkeys(HALVES, "a16"), **dict.fromkeys(FP8, "a8"), torch.float4_e2m1fn_x2: "a4"}
_A16_BELOW_TOKENS = 256


class Settings(NamedTuple):
    """The arguments of a call that are not tensors, as plain values that a torch.library op can take."""

    format: str
    shuffled: bool | None
    interleaved: bool
    activation: str
    limit: float | None
    beta: float
    linear_beta: float
    weight_on_input: bool
    precision: str = ""  # in place of AITER's choice

    @property
    def layout(self) -> Layout:
        return Layout(self.format, self.shuffled, self.interleaved)


def read_settings(
    w1: torch.Tensor,
    w2: torch.Tensor,
    activation: ActivationType,
    quant_type: QuantType,
    doweight_stage1: bool,
    swiglu_limit: float | None,
    beta: float | None,
    linear_beta: float | None,
    gate_mode: GateMode | str,
    quant_dtype_a: torch.dtype | None = None,
) -> Settings:
    format = format_of(w1, check_member("quant_type", quant_type, QuantType))
    activation = check_member("activation", activation, ActivationType)
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(f"activation: briskmoe does not support {activation}")
    name = _ACTIVATIONS[activation]
    mode = check_member("gate_mode", gate_mode, GateMode)
    if FORMATS[format].is_mx and mode not in (GateMode.SEPARATED, GateMode.INTERLEAVE):
        raise NotImplementedError(f"gate_mode: briskmoe does not support {mode}")
    interleaved = FORMATS[format].is_mx and mode == GateMode.INTERLEAVE
    if doweight_stage1 not in (False, True):
        check_flag("doweight_stage1", doweight_stage1)
    settings = Settings(
        format,
        _are_shuffled(w1, w2, format, name, interleaved),
        interleaved,
        name,
        None if swiglu_limit is None or swiglu_limit == 0 else _positive("swiglu_limit", swiglu_limit),
        1.0 if beta is None or name != "situv2" else _positive("beta", beta),
        1.0 if linear_beta is None or name != "situv2" else _positive("linear_beta", linear_beta),
        bool(doweight_stage1),
    )
    if quant_dtype_a is None or (format, quant_dtype_a) == ("int8_channel", torch.int8):  # 16 bits serve
        return settings
    precision = _PRECISIONS.get(quant_dtype_a)
    if precision is None or (format != "mxfp4" and precision != precision_of(settings, 0)):
        raise NotImplementedError(f"quant_dtype_a: briskmoe does not support {quant_dtype_a} with {format}")
    return settings._replace(precision=precision)


def _positive(name: str, value: float) -> float:
    return check_number(name, value, positive=True)


def _are_shuffled(
    w1: torch.Tensor, w2: torch.Tensor, format: str, activation: str, interleaved: bool
) -> bool | None:
    """None where AITER takes weights without a mark for plain."""
    first, second = getattr(w1, "is_shuffled", None), getattr(w2, "is_shuffled", None)
    is_often_plain = format == "mxfp4" and not interleaved
    if first is None and second is None:
        # AITER runs these activations on shuffled weights alone, so their callers need not keep the mark.
        return None if is_often_plain and activation not in _GATED_ONLY else True
    if (first is None or first) and (second is None or second):
        return True
    if first or second or (None in (first, second) and not is_often_plain):
        raise ValueError(f"is_shuffled: got {first} on w1 and {second} on w2; expected the same on both")
    if interleaved or format.startswith("int4"):
        raise ValueError(
            "is_shuffled: got False on interleaved or INT4 weights, which have no plain layout in AITER; "
            "expected shuffled weights (plain ones go to briskmoe.Experts)"
        )
    return False


@functools.lru_cache(maxsize=256)
def activation_of(settings: Settings, gated: bool) -> Activation:
    name = settings.activation
    if name in _GATED_ONLY and not gated:
        raise ValueError(f"activation: got {name.capitalize()} for w1 without a gate; expected Silu or Gelu")
    clamps = gated and name != "situv2"
    return Activation(
        name, settings.limit if clamps else None, beta=settings.beta, linear_beta=settings.linear_beta
    )


def precision_of(settings: Settings, tokens: float) -> str:
    """The precision that AITER gives the activations of a batch, which is the lowest that they get here."""
    if settings.precision:
        return settings.precision
    if settings.format == "int4_channel":
        return "a8"
    if settings.format != "mxfp4":
        return FORMATS[settings.format].default_precision
    if settings.activation == "situv2":
        if _switch("AITER_SITUV2_A8W4", default=False):
            return "a8"
        return "a4" if _switch("AITER_SITUV2_A4W4", default=False) else "a16"
    if settings.activation == "relu2":
        return "a16"
    if settings.interleaved:
        return "a16" if tokens < _bound("AITER_BF16_FP8_MOE_BOUND") else "a8"
    if settings.activation == "swiglu" and tokens < _bound("GPTOSS_SWIGLU_MXFP4_BF16_BOUND"):
        return "a16"
    return "a4"


def forced_path() -> str | None:
    return None if _switch("AITER_MOE_SMALL_BATCH", default=True) else GROUPED


def _switch(variable: str, default: bool) -> bool:
    text = os.environ.get(variable, "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"{variable}: got {text!r}; expected 0 or 1")
    return text == "1" if text else default


def _bound(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text or _A16_BELOW_TOKENS)
    except ValueError:
        raise ValueError(f"{variable}: got {text!r}; expected a number of tokens") from None
