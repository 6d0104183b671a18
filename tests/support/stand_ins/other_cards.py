"""A Hopper card in the place of another NVIDIA card.

briskmoe plans, packs and compiles for the other architecture, and that PTX is assembled for sm_90. A result
shows whether the PTX is right. A time is not the other card's: the machine code and the caches are Hopper's.

`python -m support.stand_ins.other_cards sm_80 bench ...` runs a briskmoe command in this way, and
also the Triton kernels of its peers.
"""

import hashlib
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import triton
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager

from briskmoe.cli.main import main
from briskmoe.kernels.runtime import compiler
from briskmoe.specs import ARCHITECTURES, target
from support.stand_ins import scaled_mma

_PAIRED = re.compile(r"((?:add|sub|mul|fma)[.a-z]*)\.f32x2\s+([^;]+);")
_FLOAT_MAXIMUM = re.compile(r"redux\.sync\.max\.f32\s+([^;]+);")
# Blackwell's maximum of three, and its sums of a 16-bit and a 32-bit float.
_IN_TWO_STEPS = {
    r"\bmax\.f32\s+([^,;]+), ([^,;]+), ([^,;]+), ([^,;]+);": r"max.f32 first, \2, \3; max.f32 \1, first, \4;",
    r"\b((?:add|sub)(?:\.rn)?\.f32)\.(b?f16)\s+([^,;]+), ([^,;]+), ([^,;]+);": (
        r"cvt.f32.\2 first, \4; \1 \3, first, \5;"
    ),
}


def install(arch):
    """From now on, the GPU is a card of `arch` with as many SMs as it really has."""
    target.usual_target = lambda real_arch: ARCHITECTURES[arch]
    target.target_of.cache_clear()
    compiler.bind = bind


def bind(compiled, constant, bind=compiler.bind):
    arch = compiled.metadata.target.arch
    if compiled.metadata.shared > (limit := ARCHITECTURES[f"sm_{arch}"].shared_bytes):
        raise RuntimeError(f"needs {compiled.metadata.shared} bytes of shared memory; sm_{arch} has {limit}")
    if arch != 90:
        compiled.kernel = assembled(compiled)
    return bind(compiled, constant)


def assembled(compiled):
    """For sm_90, by the ptxas that Triton takes for the other card."""
    if "tcgen05" in (ptx := compiled.asm["ptx"]):
        raise unittest.SkipTest("Hopper cannot run tcgen05")
    for pattern, steps in _IN_TWO_STEPS.items():
        ptx = re.sub(pattern, f"{{ .reg .b32 first; {steps} }}", ptx)
    ptx = _FLOAT_MAXIMUM.sub(_by_shuffles, _PAIRED.sub(_singly, ptx))
    ptx = re.sub(r"\.target sm_\w+", ".target sm_90", scaled_mma.emulated(ptx))
    cache = get_cache_manager(hashlib.sha256(ptx.encode()).hexdigest())
    if path := cache.get_file("sm_90.cubin"):
        return Path(path).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        ptxas = get_ptxas(compiled.metadata.target.arch).path
        done = subprocess.run(
            [ptxas, "--gpu-name=sm_90", source, "-o", binary], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{compiled.name} does not assemble for sm_90: {done.stderr[:500]}")
        cache.put(code := binary.read_bytes(), "sm_90.cubin")
    return code


def _singly(found):
    """Blackwell's arithmetic on a pair of float32."""
    operation, (result, *operands) = found[1], found[2].split(", ")
    text = "".join(f"mov.b64 {{low{at}, high{at}}}, {each}; " for at, each in enumerate(operands, 1))
    for half in ("low", "high"):
        text += f"{operation}.f32 {', '.join(f'{half}{at}' for at in range(len(operands) + 1))}; "
    return f"{{ .reg .b32 low<4>, high<4>; {text}mov.b64 {result}, {{low0, high0}}; }}"


def _by_shuffles(found):
    """Blackwell's float32 maximum over a warp. It traps unless all lanes take part."""
    result, value, lanes = found[1].split(", ")
    text = f"setp.ne.b32 some, {lanes}, -1; @some trap; mov.b32 best, {value}; "
    for distance in (1, 2, 4, 8, 16):
        text += f"shfl.sync.bfly.b32 other, best, {distance}, 31, -1; max.f32 best, best, other; "
    return f"{{ .reg .pred some; .reg .b32 best, other; {text}mov.b32 {result}, best; }}"


def install_for_peers(arch, load=CompiledKernel._init_handles):
    def assemble_and_load(compiled):
        if compiled.module is None and compiled.metadata.target.arch == 90:  # ours are assembled already
            compiled.kernel = assembled(compiled)
        load(compiled)

    triton.knobs.runtime.override_arch = arch.replace("_", "")
    CompiledKernel._init_handles = assemble_and_load


if __name__ == "__main__":
    install(sys.argv[1])
    install_for_peers(sys.argv[1])
    sys.exit(main(sys.argv[2:]))
