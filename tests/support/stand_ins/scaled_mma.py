"""Block-scaled `mma.sync` in instructions that Hopper has, after the PTX manual's section on block scaling.

Each block of K that shares its scales is one FP8 MMA, which is exact for these elements.
"""

import re

_INSTRUCTION = re.compile(r"mma\.sync\.aligned\.([\w.:]*block_scale[\w.:]*)\s+([^;]+);")
# (kind, shape, scales in a row, their type), as the manual's table allows them.
_FORMS = {
    ("mxf8f6f4", "m16n8k32", 1, "ue8m0"),
    ("mxf4", "m16n8k64", 2, "ue8m0"),
    ("mxf4nvf4", "m16n8k64", 2, "ue8m0"),
    ("mxf4nvf4", "m16n8k64", 4, "ue4m3"),
}
_DECLARATIONS = """.reg .b32 a<4>, b<2>, wa<4>, wb<2>, sum<4>, part<4>, words<4>, scale<4>;
    .reg .b32 lane, quad, q, source, byte<2>, t; .reg .b16 h, unused; .reg .pred p;
    mov.u32 lane, %laneid; and.b32 quad, lane, 28; and.b32 q, lane, 3;"""


def emulated(ptx):
    return _INSTRUCTION.sub(lambda found: "{\n" + "\n".join(_emulation(*found.groups())) + "\n}", ptx)


def _emulation(name, operands):
    kind, shape, blocks = (re.search(each, name)[1] for each in (r"kind::(\w+)", r"(m16\w+)", r"vec::(\d)X"))
    (a_type, b_type), scale_type, blocks = re.findall(r"\.(e\dm\d)", name), name[-5:], int(blocks)
    if (kind, shape, blocks, scale_type) not in _FORMS or not {a_type, b_type} <= {"e4m3", "e2m1"}:
        raise ValueError(f"no emulation of {name}")
    words = re.findall(r"[^\s,{}]+", operands)
    d, a, b, c = words[:4], words[4:8], words[8:10], words[10:14]
    a_scales, a_byte, a_thread, b_scales, b_byte, b_thread = words[14:]
    for byte in (a_byte, b_byte):
        if byte.isdigit() and (int(byte) % blocks or int(byte) > 3):
            raise ValueError(f"{name} cannot select byte {byte}")

    yield _DECLARATIONS
    for held, given in (("a", a), ("b", b), ("sum", c)):
        yield from (f"mov.b32 {held}{index}, {word};" for index, word in enumerate(given))
    # A pair of the quad's lanes holds the scales of rows g and g + 8. One lane of quad n holds column n's.
    yield _selector("source", a_thread) + f"mad.lo.u32 source, source, 2, quad; mov.b32 t, {a_scales};"
    yield "shfl.sync.idx.b32 words0, t, source, 31, -1; add.u32 source, source, 1;"
    yield "shfl.sync.idx.b32 words1, t, source, 31, -1;"
    yield _selector("source", b_thread) + f"mad.lo.u32 source, q, 8, source; mov.b32 t, {b_scales};"
    yield "shfl.sync.idx.b32 words2, t, source, 31, -1; add.u32 source, source, 4;"
    yield "shfl.sync.idx.b32 words3, t, source, 31, -1;"
    yield _selector("byte0", a_byte) + _selector("byte1", b_byte)
    for block in range(blocks):
        yield from _block_operands(block, blocks, a_type, b_type)
        yield from (f"mov.b32 part{index}, 0;" for index in range(4))
        parts = "{part0, part1, part2, part3}"
        yield "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
        yield f"{parts}, {{wa0, wa1, wa2, wa3}}, {{wb0, wb1}}, {parts};"
        for index in range(4):
            yield f"add.u32 t, byte{index // 2}, {block}; shl.b32 t, t, 3; bfe.u32 t, words{index}, t, 8;"
            yield _as_float(f"scale{index}", scale_type)
        for index in range(4):
            yield f"mul.f32 t, part{index}, {64.0 ** [a_type, b_type].count('e2m1')};"
            yield f"mul.f32 t, t, scale{index // 2};"
            yield f"fma.rn.f32 sum{index}, t, scale{2 + index % 2}, sum{index};"
    yield from (f"mov.b32 {word}, sum{index};" for index, word in enumerate(d))


def _selector(into, given):
    return f"mov.b16 h, {given}; cvt.u32.u16 {into}, h;"


def _block_operands(block, blocks, a_type, b_type):
    if blocks == 1:  # an e2m1 lies in the middle of its byte
        for held, count, element in (("a", 4, a_type), ("b", 2, b_type)):
            for word in (f"{held}{index}" for index in range(count)):
                yield _widened(f"w{word}", word, 2) if element == "e2m1" else f"mov.b32 w{word}, {word};"
        return
    half = 2 * block // blocks  # of K. In it, lane q has columns 8q to 8q + 7
    for nibble in range(2):
        yield _widened(f"wa{2 * nibble}", f"a{2 * half}", 4 * nibble)
        yield _widened(f"wa{2 * nibble + 1}", f"a{2 * half + 1}", 4 * nibble)
        yield _widened(f"wb{nibble}", f"b{half}", 4 * nibble)
        if blocks == 4:
            yield f"shr.u32 t, q, 1; setp.eq.u32 p, t, {block % 2}; selp.b32 wb{nibble}, wb{nibble}, 0, p;"


def _widened(into, word, lowest_bit):
    """An e2m1 from each byte, as an e4m3 that is 64 times too small."""
    magnitudes = f"shr.u32 t, {word}, {lowest_bit}; and.b32 {into}, t, 0x07070707; shl.b32 {into}, {into}, 2;"
    return f"{magnitudes} and.b32 t, t, 0x08080808; shl.b32 t, t, 4; or.b32 {into}, {into}, t;"


def _as_float(into, scale_type):
    """From the byte in `t`."""
    if scale_type == "ue8m0":
        number = f"shl.b32 {into}, t, 23; max.u32 {into}, {into}, 0x400000;"
        return f"{number} setp.eq.u32 p, t, 255; selp.b32 {into}, 0x7FFFFFFF, {into}, p;"
    pair = "and.b32 t, t, 127; cvt.u16.u32 h, t; cvt.rn.f16x2.e4m3x2 t, h;"
    return f"{pair} mov.b32 {{h, unused}}, t; cvt.f32.f16 {into}, h;"
