"""NVIDIA instructions that Triton has no name for."""

import triton
import triton.language as tl


@triton.jit
def prefetch_line(address: tl.tensor) -> None:
    """Into the L2 cache. Unlike a load, this may come before the wait, whatever the address."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1)


@triton.jit
def discard_line(address: tl.tensor, mask: tl.tensor) -> None:
    """Drops 128 bytes from the L2 cache without writing them back, if a line starts there."""
    text: tl.constexpr = """{ .reg .pred p; .reg .b64 low; and.b64 low, $1, 127; setp.ne.b32 p, $2, 0;
        setp.eq.and.b64 p, low, 0, p; @p discard.global.L2 [$1], 128; }"""
    tl.inline_asm_elementwise(text, "=r,l,r", [address, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def fence() -> None:
    """The thread's earlier stores become visible to the whole GPU."""
    tl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def keep_order() -> None:
    """A scheduling barrier: ptxas moves no load or wait across this loop, which runs once."""
    text: tl.constexpr = """{ .reg .pred p; mov.u32 $0, %dynamic_smem_size; setp.eq.u32 p, $0, 1;
        again: pmevent 0; @p bra.uni again; }"""
    tl.inline_asm_elementwise(text, "=r", [], tl.int32, is_pure=False, pack=1)
