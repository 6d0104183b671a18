"""`Activation` on the device."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    # A third of the instructions of exp and a division, which guard against subnormal numbers.
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    return CAP * (2.0 * _sigmoid(x * (2.0 / CAP)) - 1.0)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, G: tl.constexpr) -> tl.tensor:
    # Comparisons instead of min and max, which would turn a NaN into a number.
    ACTIVATION: tl.constexpr = G.activation
    if ACTIVATION.limit is not None and ACTIVATION.name != "swiglustep":
        gate = tl.where(gate > ACTIVATION.limit, ACTIVATION.limit, gate)
    if ACTIVATION.name == "silu":
        hidden = gate * _sigmoid(gate)
    elif ACTIVATION.name == "gelu":
        hidden = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION.name == "gelu_tanh":
        hidden = gate * _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION.name == "relu2":
        hidden = tl.where(gate < 0, 0.0, gate * gate)
    elif ACTIVATION.name == "swiglu":
        hidden = gate * _sigmoid(ACTIVATION.alpha * gate)
    elif ACTIVATION.name == "swiglustep":
        hidden = gate * _sigmoid(gate)
        hidden = tl.where(hidden > ACTIVATION.limit, ACTIVATION.limit, hidden)
    else:
        tl.static_assert(ACTIVATION.name == "situv2")
        hidden = _soft_cap(gate, ACTIVATION.beta) * _sigmoid(gate)
    if up is not None:
        if ACTIVATION.limit is not None:
            up = tl.where(up > ACTIVATION.limit, ACTIVATION.limit, up)
            up = tl.where(up < -ACTIVATION.limit, -ACTIVATION.limit, up)
        if ACTIVATION.name == "swiglu":
            up += 1.0
        elif ACTIVATION.name == "situv2":
            up = _soft_cap(up, ACTIVATION.linear_beta)
        hidden *= up
    return hidden
