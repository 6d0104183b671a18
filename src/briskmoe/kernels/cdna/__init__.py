"""Kernels for MI300 (gfx942) and MI355 (gfx950), in Gluon.

With no card to time, `BRISKMOE_SIMULATE=gfx950 pytest -s tests/cdna/test_loops.py` counts each main loop's
instructions. No loop may spill, or pass weights through LDS. Signs in the assembly, and their causes:

- A load next to its use, or an early `vmcnt`: LLVM sinks loads and hoists arithmetic. `keep_order` and `pin`
  stop it.
- `v_mov` or `v_perm` at a loop's end: a loaded value is carried in items narrower than 32 bits, or in a
  layout that repeats it in registers.
- `v_accvgpr_read` in a loop: the kernel may take more than 256 registers, so LLVM keeps sums in AGPRs.
- The simulator says "too early": LLVM adds no wait states for inline assembly.
"""
