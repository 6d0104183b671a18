"""Runs the Gluon functions that decode Hopper's weights on a CPU, with a tensor element for each lane."""

import itertools

import torch
from triton.experimental.gluon import language as gl

from briskmoe.kernels.layouts import fragments as layout
from briskmoe.kernels.nvidia import dequantize, ptx
from briskmoe.kernels.packing import layout_for
from support.layers import STORAGES, random_stack

IN_FRAGMENTS = [
    name
    for name in STORAGES
    if layout_for([random_stack(name, 1, 256, 384, gated=True)], "sm_90") == layout.NAME
]


def _word(value):
    return torch.as_tensor(value).long().int()


def _pairs(word, dtype=torch.bfloat16):
    return _word(word)[..., None].contiguous().view(dtype).double()


def _packed(pairs):
    return pairs.bfloat16().contiguous().view(torch.int32)[..., 0]


def _permute(low, high, selectors):
    both, result = low.long() & 0xFFFFFFFF | high.long() << 32, 0
    for place in range(4):
        selector = selectors.long() >> 4 * place
        byte = both >> 8 * (selector & 7) & 255
        result |= torch.where(selector & 8 > 0, (byte >> 7) * 255, byte) << 8 * place
    return result.int()


def _logic(a, b, c, table):
    result = torch.zeros_like(a)
    for row, terms in enumerate(itertools.product((~a, a), (~b, b), (~c, c))):
        if table >> row & 1:
            result = result | terms[0] & terms[1] & terms[2]
    return result


def _dot(a, b, c, bits):
    """Of the `bits`-wide parts of `a` with the lowest bytes of `b`."""
    return c + sum((a >> bits * at & 2**bits - 1) * (b >> 8 * at & 255) for at in range(32 // bits))


_INSTRUCTIONS = {
    "dp4a.u32.u32": lambda a, b, c: _dot(a, b, c, 8),
    "dp2a.lo.u32.u32": lambda a, b, c: _dot(a, b, c, 16),
    "prmt.b32": _permute,
    "lop3.b32": lambda a, b, c, table: _logic(a, b, c, int(table)),
    "mul.rn.bf16x2": lambda a, b: _packed(_pairs(a) * _pairs(b)),
    "fma.rn.bf16x2": lambda a, b, c: _packed(_pairs(a) * _pairs(b) + _pairs(c)),
}


def _apply(text, *words):
    name, _, *operands = text.rstrip(";").replace(",", "").split()
    values = (words[int(each[1]) - 1] if each[0] == "$" else int(each, 0) for each in operands)
    return _INSTRUCTIONS[name](*map(_word, values))


def _run_in_python(patch):
    for module in (dequantize, ptx):
        for name, value in list(vars(module).items()):
            if isinstance(value, type(ptx.apply)) and name != "apply":
                patch.setattr(module, name, value.fn)
            elif isinstance(value, gl.constexpr):
                patch.setattr(module, name, value.value)
    patch.setattr(ptx, "apply", _apply)
    patch.setattr(ptx, "lane_of", lambda like: torch.arange(4, dtype=torch.int32))
    patch.setattr(ptx, "pair_of", lambda value: _packed(torch.stack([value, value], -1)))
    patch.setattr(ptx, "fp16_pair_to_bf16", lambda pair: _packed(_pairs(pair, torch.float16)))
    patch.setattr(
        ptx, "repeat_half", lambda word, half: _word((_word(word).long() >> 16 * half & 0xFFFF) * 0x10001)
    )
    patch.setattr(gl, "static_range", range)
    patch.setattr(gl, "to_tensor", _word)
    patch.setattr(torch.Tensor, "to", _with_bitcast(torch.Tensor.to))


def _with_bitcast(to):
    return lambda self, *rest, bitcast=False, **options: (
        self.view(torch.float32) if bitcast else to(self, *rest, **options)
    )


def decoded(spec, packed, precision, monkeypatch):
    """The first expert's weights as the tensor cores get them, times the factors that their sums get."""
    fragments, steps = spec.rows // 16, layout.steps_of(spec)
    # [word of the lane's step, fragment, step, g, q]
    words = packed.codes[0].view(fragments, steps, -1, 8, 4, 4).permute(2, 5, 0, 1, 3, 4).flatten(0, 1)
    scales = ()
    if spec.group:
        by_row = packed.group_scale[0].view(steps, fragments, -1, 1, layout.scale_words(spec))
        scales = tuple(by_row.permute(4, 1, 0, 2, 3).contiguous())
    factor = dequantize.result_factor(spec, precision)
    weights = torch.empty(fragments, 2, 8, steps, 4, 4, 8, dtype=torch.float64)  # half, g; group, q, column
    with monkeypatch.context() as patch:
        _run_in_python(patch)
        for half, (group, codes) in itertools.product(range(2), enumerate(words.chunk(4))):
            if precision == "a8":
                quads = dequantize.to_fp8(tuple(codes), scales, group, half, spec)
                values = torch.stack([_pairs(quad, torch.float8_e4m3fn) for quad in quads], -1).flatten(-2)
                if spec.format.name == "fp8_block":
                    values *= _pairs(scales[half], torch.float32)
            else:
                pairs = dequantize.to_bf16(tuple(codes), scales, group, half, spec)
                values = torch.cat([_pairs(pair) for pair in pairs], -1)
            weights[:, half, :, :, group] = values.transpose(1, 2)
    matrix = layout._out_of_fragments(spec, weights.flatten(3)[None])[0, :, : spec.columns] * factor
    return matrix if packed.row_scale is None else matrix * packed.row_scale[0, :, None]
