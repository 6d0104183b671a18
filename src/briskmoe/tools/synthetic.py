"""Random layers and batches of any `Shape`, made on the device. On "meta" they cost no memory."""

import functools
import math

import torch

from briskmoe.calls.model_checks import check_device
from briskmoe.checks.arguments import check_choice, check_width
from briskmoe.experts import Experts
from briskmoe.formats.format import ELEMENT_DTYPES
from briskmoe.formats.groups import BLOCK_SIZES
from briskmoe.formats.registry import FORMATS, LINEAR_FORMATS
from briskmoe.formats.stack import WeightStack
from briskmoe.kernels import packing
from briskmoe.kernels.operands import Layer
from briskmoe.linear import LinearWeight
from briskmoe.plans.shape import BLOCK, DENSE, Shape
from briskmoe.specs import BlockSpec, CallSpec, LayerSpec, RoutingRule, target_of

Device = torch.device | str

_CODE_SPREAD = {
    "e4m3fn": 50.0,
    "e4m3fnuz": 50.0,
    "e2m1": 3.0,
    "int4": 4.6,
    "int8": 30.0,
}  # standard deviations
_ELEMENTS_AT_ONCE = 1 << 26
_STATIC_SCALE = 0.25  # leaves FP8 room for the largest activation that these layers produce


def random_layer(shape: Shape, device: Device, arch: str | None) -> Layer:
    """Packed as for a card of `arch`. Rows have about unit norm.

    Raises ValueError for sizes that the format cannot hold.
    """
    sizes = [(shape.intermediate * (1 + shape.gated), shape.hidden, shape.gated)]
    if shape.kind == DENSE:
        check_choice("format of a dense GEMM", shape.format, LINEAR_FORMATS)
    else:
        sizes.append((shape.hidden, shape.intermediate, False))
    if FORMATS[shape.format].has_blocks:
        check_choice("group", shape.group, BLOCK_SIZES)
    for name, columns in (("hidden", shape.hidden), ("intermediate", shape.intermediate)):
        check_width(name, "size", columns)
    if "group_size" in FORMATS[shape.format].options and (shape.hidden % shape.group or shape.group % 32):
        raise ValueError(f"group: got {shape.group}; expected a multiple of 32 that divides {shape.hidden}")
    plain = [(_stack(shape, *size, device), _bias(shape, size[0], device)) for size in sizes]
    if shape.kind == DENSE:
        spec, packed = packing.pack(plain[0][0], packing.ROW_MAJOR, plain[0][1])
        return Layer(LayerSpec((spec,)), (packed,))
    layout = packing.layout_for((stack for stack, _ in plain), arch)
    specs, stacks = zip(*(packing.pack(stack, layout, bias) for stack, bias in plain))
    static = [torch.full((1,), _STATIC_SCALE, device=device) for _ in range(2 * shape.static_scales)]
    return Layer(LayerSpec(specs, shape.activation, shape.weight_on_input, bool(static)), stacks, *static)


@functools.lru_cache(maxsize=256)
def meta_layer(shape: Shape, arch: str) -> Layer:
    return random_layer(shape, "meta", arch)


def call_of(shape: Shape, bucket: int, arch: str) -> CallSpec:
    """The plainest call of such a layer. A block gets a softmax router without a bias or a gate."""
    call = shape.call(bucket)
    if shape.kind != BLOCK:
        return call
    shared = meta_layer(shape.shared_expert, arch).spec if shape.shared_expert else None
    router = RoutingRule(shape.top_k), shape.experts * shape.expert_ranks, (call.x_dtype, None, None, None)
    return call._replace(block=BlockSpec(*router, shared, shape.precision))


def random_weights(shape: Shape, device: Device) -> Experts | LinearWeight:
    device = check_device(device, torch.device("cpu"))
    layer = random_layer(shape, device, target_of(device).arch if device.type == "cuda" else None)
    if shape.kind == DENSE:
        return LinearWeight(layer.spec.up, layer.up, shape.precision)
    return Experts(layer, shape.precision)


def random_batch(
    shape: Shape, tokens: int, device: Device, *, is_uneven: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Activations, routing weights and int32 ids.

    With `is_uneven`, a few experts are many times as popular as the rest. An expert beyond a multiple of 8,
    as in 257, is taken to be a shared one that every token uses.
    """
    experts = shape.experts * shape.expert_ranks
    logits = torch.randn(tokens, max(experts, shape.top_k), device=device)
    if is_uneven:
        logits += torch.randn_like(logits[0])
    if experts % 8 == 1 and shape.top_k > 1:
        # Another id in each batch, so that the shared expert does not stay in the cache between calls.
        logits[:, int(torch.randint(experts, ()))] = logits.amax(1) + 0.1
    top, ids = logits.topk(shape.top_k)
    x = torch.randn(tokens, shape.hidden, device=device, dtype=getattr(torch, shape.dtype))
    return x, top.softmax(1), (ids % experts).int()


def expert_map_of(shape: Shape, device: Device) -> torch.Tensor | None:
    """That of the first rank."""
    every = torch.arange(shape.experts * shape.expert_ranks, dtype=torch.int32, device=device)
    return every.masked_fill(every >= shape.experts, -1) if shape.expert_ranks > 1 else None


def _stack(shape: Shape, rows: int, columns: int, gated: bool, device: Device) -> WeightStack:
    format, size, dtype = (
        FORMATS[shape.format],
        (shape.experts, rows, columns),
        ELEMENT_DTYPES[shape.element][0],
    )
    if format.scaling == "none":
        return WeightStack(format, _normal(size, columns**-0.5, dtype, device), gated=gated)
    spread = _CODE_SPREAD[shape.element]
    if format.bits == 8:
        codes = _normal(size, spread, dtype, device)
    else:
        codes = torch.randint(256, (shape.experts, rows, columns // 2), dtype=dtype, device=device)
    usual, group = 1 / (spread * columns**0.5), shape.group or format.group
    if "group_size" in format.options:  # a shard that cuts through groups has smaller ones
        group = math.gcd(group, columns)
    scale = 0.5 + torch.rand(shape.experts, *format.scale_shape(rows, columns, gated, group), device=device)
    global_scale = zero_point = None
    if format.has_global_scale:
        global_scale = torch.full((shape.experts, 1), usual, device=device)
    else:
        scale *= usual
    if shape.scale_dtype == "uint8":
        scale = scale.log2().round() + 127
    if shape.zero_points:
        zero_point = torch.randint(6, 10, scale.shape, dtype=dtype, device=device)
    scale = scale.to(getattr(torch, shape.scale_dtype))
    return WeightStack(format, codes, scale, zero_point, global_scale, group * format.has_blocks, gated)


def _normal(size: tuple[int, int, int], spread: float, dtype: torch.dtype, device: Device) -> torch.Tensor:
    values = torch.empty(size, dtype=dtype, device=device)
    if not values.is_meta:
        for part in values.view(-1).split(_ELEMENTS_AT_ONCE):
            part.copy_(torch.randn(part.shape, device=device).clamp_(-4, 4).mul_(spread))
    return values


def _bias(shape: Shape, rows: int, device: Device) -> torch.Tensor | None:
    if not shape.bias_dtype:
        return None
    return (0.1 * torch.randn(shape.experts, rows, device=device)).to(getattr(torch, shape.bias_dtype))
