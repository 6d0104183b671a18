"""Instructions that Gluon has no name for. Each tensor here has one element for each thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from briskmoe.kernels.ops.ptx import keep_order as keep_order
from briskmoe.kernels.ops.ptx import prefetch_line as prefetch_line
from briskmoe.kernels.runtime import marks

CACHED = gl.constexpr("")
ONCE = gl.constexpr(".L1::no_allocate")  # passes by the L1 cache, which is left to the activations
ONCE_BY_LINES = gl.constexpr(".L1::no_allocate.L2::128B")  # and fetches all of each line that it touches
_EVICTION_MARK = gl.constexpr(marks.EVICTS_TILES)


@gluon.constexpr_function
def _load_text(count: int, qualifiers: str, is_masked: bool) -> str:
    registers = ", ".join(f"${index}" for index in range(count))
    load = f"ld.global{qualifiers}{f'.v{count}' if count > 1 else ''}.b32 {{{registers}}}, [${count}];"
    if not is_masked:
        return load
    zeros = " ".join(f"mov.b32 ${index}, 0;" for index in range(count))
    return f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {zeros} @p {load} }}"


@gluon.constexpr_function
def _load_constraints(count: int, is_masked: bool) -> str:
    return "=&r," * count + ("l,r" if is_masked else "l")


@gluon.jit
def load_words(address: gl.tensor, mask: gl.tensor, COUNT: gl.constexpr, HINT: gl.constexpr) -> gl.tuple:
    """`COUNT` adjacent words."""
    if COUNT > 4:
        words = load_words(address, mask, 4, HINT) + load_words(address + 4, mask, COUNT - 4, HINT)
    else:
        words = gl.inline_asm_elementwise(
            _load_text(COUNT, HINT, mask is not None),
            _load_constraints(COUNT, mask is not None),
            [address] if mask is None else [address, mask.to(gl.int32)],
            (gl.int32, gl.int32, gl.int32, gl.int32)[:COUNT],
            is_pure=False,
            pack=1,
        )
    return words


@gluon.jit
def prefetch_bytes(address: gl.tensor, size: gl.tensor, mask: gl.tensor) -> None:
    """Into the L2 cache. Both are multiples of 16."""
    text: gl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    )
    gl.inline_asm_elementwise(
        text, "=r,l,r,r", [address, size, mask.to(gl.int32)], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def evict_tiles_first() -> None:
    """Holds for all of the kernel's TMA loads."""
    gl.inline_asm_elementwise(_EVICTION_MARK, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _reserving_text(size: int) -> str:
    return f"mov.u32 $0, global_smem; add.u32 $0, $0, {marks.RESERVED}{size};"


@gluon.jit
def reserve_shared(BYTES: gl.constexpr) -> gl.tensor:
    """The address of the kernel's one region of shared memory that Triton knows nothing of."""
    return gl.inline_asm_elementwise(_reserving_text(BYTES), "=r", [], gl.int32, is_pure=True, pack=1)


@gluon.jit
def compute_now(words: gl.tuple) -> None:
    """Makes ptxas compute `words` here, through an exit that depends on them and is never taken."""
    folded = words[0]
    for index in gl.static_range(1, len(words)):
        folded ^= words[index]
    text: gl.constexpr = """{ .reg .pred p; mov.u32 $0, %dynamic_smem_size; setp.eq.u32 p, $0, 1;
        setp.eq.and.u32 p, $1, 0, p; @p exit; }"""
    gl.inline_asm_elementwise(text, "=&r,r", [folded], gl.int32, is_pure=False, pack=1)


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """What is computed from it stays in its loop, where it takes no registers for long."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def exit_where(condition: gl.tensor) -> None:
    text: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p exit; }"
    gl.inline_asm_elementwise(text, "=r,r", [condition.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def leave() -> None:
    """Ends a partition of `warp_specialize`. To return, it would keep the others' constants in registers."""
    gl.inline_asm_elementwise("exit;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def count_warp(counter: gl.tensor, lane: gl.tensor) -> None:
    """Adds 1 for each warp, after its stores."""
    text: gl.constexpr = """{ .reg .pred p; setp.eq.b32 p, $2, 0; bar.warp.sync -1;
        @p red.release.gpu.global.add.u32 [$1], 1; }"""
    gl.inline_asm_elementwise(text, "=r,l,r", [counter, lane], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_count(counter: gl.tensor, count: gl.tensor) -> None:
    text: gl.constexpr = """{ .reg .pred p; again: ld.acquire.gpu.global.u32 $0, [$1]; setp.lt.u32 p, $0, $2;
        @p nanosleep.u32 200; @p bra again; bar.warp.sync -1; }"""
    gl.inline_asm_elementwise(text, "=&r,l,r", [counter, count], gl.int32, is_pure=False, pack=1)


@gluon.jit
def ballot(condition: gl.tensor) -> gl.tensor:
    text: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return gl.inline_asm_elementwise(text, "=r,r", [condition.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def warp_max(value: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("redux.sync.max.s32 $0, $1, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def warp_sum(value: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("redux.sync.add.s32 $0, $1, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def from_lane(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    text: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    word = value.to(gl.int32, bitcast=True)
    word = gl.inline_asm_elementwise(text, "=r,r,r", [word, lane], gl.int32, is_pure=False, pack=1)
    return word.to(value.dtype, bitcast=True)


@gluon.jit
def lane_in_quad(like: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r,r", [like & 0], gl.int32, True, 1) & 3


@gluon.jit
def count_bits(word: gl.tensor) -> gl.tensor:
    return apply("popc.b32 $0, $1;", word, word, word)


@gluon.jit
def nth_bit(word: gl.tensor, n: gl.tensor) -> gl.tensor:
    """The position of the set bit that has `n` others below it."""
    position = 0 * n
    for power in gl.static_range(4, -1, -1):
        below = count_bits(word & (1 << position + (1 << power)) - 1)
        position += gl.where(below <= n, 1 << power, 0)
    return position


@gluon.jit
def apply(TEXT: gl.constexpr, a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """$0 as a function of the words $1, $2 and $3."""
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], gl.int32, is_pure=True, pack=1)


@gluon.jit
def pick_bytes(low: gl.tensor, high: gl.tensor, selectors: gl.tensor) -> gl.tensor:
    """Four of the eight bytes, one for each nibble of `selectors`; its top bit asks for the byte's sign."""
    return apply("prmt.b32 $0, $1, $2, $3;", low, high, selectors)


@gluon.constexpr_function
def _repeating_text(half: int) -> str:
    return f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{half}, h{half}}}; }}"


@gluon.jit
def repeat_half(word: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Arithmetic on pairs does this to its operands at no cost."""
    return apply(_repeating_text(HALF), word, word, word)


@gluon.jit
def byte_of(word: gl.tensor, INDEX: gl.constexpr, FACTOR: gl.constexpr = 1) -> gl.tensor:
    """Times `FACTOR`. A dot product runs beside the bit operations that limit decoding."""
    return apply("dp4a.u32.u32 $0, $1, $2, $3;", word, gl.to_tensor(FACTOR) << 8 * INDEX, 0)


@gluon.jit
def upper_half(word: gl.tensor) -> gl.tensor:
    """Also as a dot product."""
    return apply("dp2a.lo.u32.u32 $0, $1, $2, $3;", word, 0x100, 0)


@gluon.jit
def multiply_pairs(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Cards before sm_90 have no `mul` of bf16. Adding -0 changes no product."""
    return apply("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, -0x7FFF8000)


@gluon.jit
def pair_of(value: gl.tensor) -> gl.tensor:
    """A float32, twice as bf16."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [value], gl.int32, True, 1)


@gluon.jit
def fp16_pair_to_bf16(pair: gl.tensor) -> gl.tensor:
    text: gl.constexpr = """{ .reg .b16 l, h; .reg .f32 a, b; mov.b32 {l, h}, $1;
        cvt.f32.f16 a, l; cvt.f32.f16 b, h; cvt.rn.bf16x2.f32 $0, b, a; }"""
    return apply(text, pair, pair, pair)
