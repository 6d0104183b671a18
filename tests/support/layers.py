"""Seeded random layers and batches, as plain tensors.

Magnitudes vary by expert, row and group, so a scale that is read from the wrong place shows.
"""

import dataclasses
import math
from typing import NamedTuple

import torch

from briskmoe.activation import Activation
from briskmoe.formats.registry import FORMATS
from briskmoe.formats.stack import WeightStack

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

# Each format, and each way of storing it that kernels treat differently.
STORAGES = {
    "bf16": dict(format="unquantized", dtype=torch.bfloat16),
    "fp16": dict(format="unquantized", dtype=torch.float16),
    "fp8_tensor": dict(format="fp8_tensor"),
    "fp8_channel": dict(format="fp8_channel"),
    "fp8_channel_fnuz": dict(format="fp8_channel", dtype=FNUZ),
    "fp8_block": dict(format="fp8_block", group=128),
    "fp8_block32_e8m0": dict(format="fp8_block", group=32, scale_dtype=torch.uint8),
    "mxfp8": dict(format="mxfp8", group=32, scale_dtype=torch.uint8),
    "mxfp8_span40": dict(format="mxfp8", group=32, scale_dtype=torch.uint8, span=40),
    "mxfp4": dict(format="mxfp4", group=32, scale_dtype=torch.uint8),
    "mxfp4_span40": dict(format="mxfp4", group=32, scale_dtype=torch.uint8, span=40),
    "nvfp4": dict(format="nvfp4", group=16, scale_dtype=FN),
    "int4_group": dict(format="int4_group", group=32, scale_dtype=torch.bfloat16),
    "int4_group128_zeros": dict(format="int4_group", group=128, scale_dtype=torch.float16, zero_points=True),
    "int4_channel": dict(format="int4_channel"),
    "int8_group": dict(format="int8_group", group=32, scale_dtype=torch.bfloat16),
    "int8_group128_zeros": dict(format="int8_group", group=128, scale_dtype=torch.float16, zero_points=True),
    "int8_channel": dict(format="int8_channel"),
}


@dataclasses.dataclass(frozen=True)
class Model:
    up: WeightStack
    down: WeightStack
    activation: Activation = dataclasses.field(default_factory=Activation)
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    weight_on_input: bool = False
    input_scale: torch.Tensor | None = None
    intermediate_scale: torch.Tensor | None = None

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def experts(self):
        return len(self.down.codes)

    @property
    def hidden(self):
        return self.down.codes.shape[1]


class Inputs(NamedTuple):
    x: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    x_scale: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None
    row_count: torch.Tensor | None = None

    def to(self, device):
        return Inputs(*(None if tensor is None else tensor.to(device) for tensor in self))

    def rows(self, which):
        return self._replace(x=self.x[which], weights=self.weights[which], ids=self.ids[which])


def seeded(seed, device="cpu"):
    """Keyword arguments that make a torch.rand* call repeatable."""
    return dict(generator=torch.Generator(device).manual_seed(seed), device=device)


def map_tensors(stack, function):
    tensors = {name: function(value) for name, value in vars(stack).items() if torch.is_tensor(value)}
    return dataclasses.replace(stack, **tensors)


def legal_size(storage, size):
    """`size`, rounded up to whole groups where the format has no ragged ones."""
    options = STORAGES[storage]
    multiple = options["group"] if options["format"].endswith("_group") else 32
    return -(-size // multiple) * multiple


def _random_stack(
    shape, gated, random, format, dtype=FN, group=0, scale_dtype=torch.float32, span=0, zero_points=False
):
    experts, rows, columns = shape
    halves = 2 if gated else 1

    def varied(*shape):
        return torch.exp2(2 * torch.rand(experts, *shape, **random) - 1.2)

    if format == "unquantized":
        values = torch.randn(shape, **random) * varied(rows, 1) / columns**0.5
        return WeightStack(FORMATS[format], values.to(dtype), gated=gated)
    if "fp8" in format:
        largest = torch.finfo(dtype).max
        spread = largest / 3
        codes = (spread * torch.randn(shape, **random)).clamp(-largest, largest).to(dtype)
    elif "int8" in format:
        spread = 105 if zero_points else 74
        codes = torch.randint(-128, 128, shape, dtype=torch.int8, **random)
    else:
        spread = 2.9 if "fp4" in format else 6.5 if zero_points else 4.6
        codes = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8, **random)

    groups = math.ceil(columns / group) if group else 1
    if format == "fp8_tensor":
        scale = varied(halves)
    elif format == "fp8_block":
        scale = varied(halves * math.ceil(rows / halves / group), groups)
    else:
        scale = varied(rows, groups) * (varied(rows, 1) if group else 1)
    unit = 1 / (spread * columns**0.5)
    extras = dict(block=group) if format == "fp8_block" else {}
    if format == "nvfp4":
        scale, extras["global_scale"] = 16 * scale, varied(halves) * unit / 16
    else:
        scale = scale * unit
    if scale_dtype == torch.uint8:
        scale = scale.log2().round() + 127
        if span:
            scale[:, ::3, 0] = scale[:, ::3].amax(-1) - span
    if zero_points:
        values = (-128, 128) if "int8" in format else (0, 16)
        extras["zero_point"] = torch.randint(*values, scale.shape, dtype=codes.dtype, **random)
    return WeightStack(FORMATS[format], codes, scale.to(scale_dtype), gated=gated, **extras)


def random_stack(storage, experts, rows, columns, *, gated=False, seed=0, device="cpu"):
    """Matrices whose rows have about unit norm."""
    return _random_stack((experts, rows, columns), gated, seeded(seed, device), **STORAGES[storage])


def random_model(
    storage, experts, hidden, inter, *, gated=True, biases=False, seed=0, device="cpu", **options
):
    hidden, inter = legal_size(storage, hidden), legal_size(storage, inter)
    rows = inter * (2 if gated else 1)
    up = random_stack(storage, experts, rows, hidden, gated=gated, seed=seed, device=device)
    if up.format.name in ("fp8_block", "int4_group") and up.scale.is_floating_point():
        # With scales of four bits, code × scale is exact in bfloat16, so the oracle can tell how the
        # intermediate will round. The second product keeps scales of full length.
        mantissa, exponent = up.scale.float().frexp()
        up.scale.copy_(torch.ldexp((16 * mantissa).round() / 16, exponent))
    down = random_stack(storage, experts, hidden, inter, seed=seed + 1, device=device)
    if biases:
        random = seeded(seed + 2, device)
        options["up_bias"] = torch.randn(experts, rows, **random)
        options["down_bias"] = torch.randn(experts, hidden, **random)
    return Model(up, down, **options)


def random_activations(tokens, columns, *, dtype=torch.bfloat16, seed=0, device="cpu"):
    """Normal rows of different magnitudes, which bfloat16 holds exactly.

    A row's largest value has a prime mantissa, so no value lands on a tie when the row is scaled to FP8:
    kernel and oracle round alike whether they divide by the scale or multiply by its reciprocal.
    """
    random, largest = seeded(seed, device), 251 / 64
    x = torch.randn(tokens, columns, dtype=torch.bfloat16, **random).clamp_(-largest, largest)
    x.scatter_(1, torch.randint(columns, (tokens, 1), **random), largest)
    return x.mul_(2.0 ** torch.randint(-2, 2, (tokens, 1), **random)).to(dtype)


def random_inputs(model, tokens, top_k, *, dtype=torch.bfloat16, skew=1.0, seed=0):
    """A batch in which a larger `skew` makes the low ids more popular."""
    device = model.up.codes.device
    random = seeded(seed + 100, device)
    logits = torch.randn(tokens, model.experts, **random)
    logits -= skew * torch.linspace(0, 2, model.experts, device=device)
    return Inputs(
        random_activations(tokens, model.hidden, dtype=dtype, seed=seed + 101, device=device),
        0.2 + torch.rand(tokens, top_k, **random),
        logits.topk(top_k).indices.int(),
    )


def in_fp8(x, scale_shape, dtype=FN):
    """FP8 codes and scales of `scale_shape` that stand for values of about the size of `x`."""
    scale = torch.exp2(3 * torch.rand(scale_shape, **seeded(7, x.device))) / 16
    codes = x.float() / scale.repeat_interleave(x.shape[1] // scale_shape[1], 1)
    # Raised to a prime mantissa, for the reason given above.
    row, largest = torch.arange(len(x), device=x.device), x.abs().argmax(1)
    codes[row, largest] = 13 * 2 ** (1.1 * codes[row, largest].abs() / 13).log2().ceil()
    return codes.to(dtype), scale
