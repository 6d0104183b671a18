"""The stand-in for the CUDA driver refuses what the real one does."""

import ctypes

import pytest

from support.stand_ins import idle_driver

INVALID_VALUE, INVALID_IMAGE, INVALID_HANDLE = 1, 200, 400
MAX_DYNAMIC_SHARED_SIZE_BYTES, SHARED_MEMORY_MODE = 8, 17


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    return idle_driver.build(tmp_path_factory.mktemp("driver"))


def load(cuda):
    module, function = ctypes.c_uint64(), ctypes.c_uint64()
    assert cuda.cuModuleLoadData(ctypes.byref(module), b"\x7fELF") == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(function), module) == 0
    return module, function


def launch(cuda, function, grid=(1, 1, 1), threads=128, shared=0):
    return cuda.cuLaunchKernelEx((ctypes.c_uint * 7)(*grid, threads, 1, 1, shared), function, None)


def test_unloaded_modules_and_bad_handles(cuda):
    module, function = load(cuda)
    assert launch(cuda, function) == 0
    assert launch(cuda, module) == launch(cuda, ctypes.c_uint64(0)) == INVALID_HANDLE
    assert cuda.cuModuleUnload(module) == 0
    assert launch(cuda, function) == cuda.cuModuleUnload(module) == INVALID_HANDLE
    assert cuda.cuModuleLoadData(ctypes.byref(module), b"damaged") == INVALID_IMAGE


@pytest.mark.parametrize("grid", [(0, 1, 1), (1, 0, 1), (2**31, 1, 1), (1, 65536, 1), (1, 1, 65536)])
def test_empty_and_oversized_grids(cuda, grid):
    _, function = load(cuda)
    assert launch(cuda, function, (2**31 - 1, 65535, 65535)) == 0
    assert launch(cuda, function, grid) == launch(cuda, function, threads=1056) == INVALID_VALUE


def test_too_much_shared_memory(cuda):
    _, function = load(cuda)
    assert cuda.cuFuncSetAttribute(function, SHARED_MEMORY_MODE, 3) == INVALID_VALUE
    assert launch(cuda, function, shared=49 << 10) == INVALID_VALUE
    assert cuda.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, 228 << 10) == INVALID_VALUE
    assert cuda.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, 227 << 10) == 0
    assert launch(cuda, function, shared=227 << 10) == 0
