"""A Hopper card for a process that has no GPU. Kernels are compiled, loaded and launched, but do not run."""

import contextlib
import ctypes
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from briskmoe.calls import dispatch
from briskmoe.kernels import packing
from briskmoe.kernels.runtime import compiler
from briskmoe.specs import Target
from support.tuning_helpers import layouts_of

CARD = Target("sm_90", "A card with fewer processors", 78, 227 << 10)
_DIMENSIONS = 7  # of the grid, of a block, and the bytes of shared memory


class Launched(NamedTuple):
    function: int
    dimensions: list[int]
    parameters: list[int]  # without tensor maps; empty for a prebuilt kernel, which has no PTX


launched: list[Launched] = []
_parameter_types = {}
_folder = tempfile.TemporaryDirectory()


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
def _on_launch(dimensions, function, parameters):
    types = enumerate(_parameter_types[function])
    values = [kind.from_address(parameters[index]).value for index, kind in types if kind]
    launched.append(Launched(function, dimensions[:_DIMENSIONS], values))


def _bind(compiled, constant, bind=compiler.bind):
    start = bind(compiled, constant)
    types = {"32": ctypes.c_uint32, "64": ctypes.c_uint64}
    widths = re.findall(r"^\s*\.param \.[a-z]+(\d*)", compiled.asm.get("ptx", ""), re.M)
    _parameter_types[compiled.function] = [types.get(width) for width in widths]
    return start


def build(folder):
    library = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True
    )
    return ctypes.CDLL(library)


def install():
    """From now on, CPU tensors are packed for the card and go to its kernels."""
    hook = ctypes.c_void_p.in_dll(build(_folder.name), "on_launch")
    hook.value = ctypes.cast(_on_launch, ctypes.c_void_p).value
    triton.knobs.nvidia.libcuda_path = _folder.name

    torch.cuda.current_device = lambda: 0
    torch.cuda.device = lambda device: contextlib.nullcontext()
    driver = CudaDriver()
    driver.get_current_stream = lambda device: 0
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)

    compiler.bind = _bind
    dispatch.target_for = lambda device: CARD
    packing.layout_for = layouts_of(CARD.arch)
