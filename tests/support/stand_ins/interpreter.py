"""Mends Triton's interpreter, and makes it check every address.

Left alone, it adds and multiplies the bit patterns of bfloat16, misrounds casts to bfloat16 and FP8,
and in Triton 3.6 lacks e4m3fnuz and `dot_scaled`. Call `mend` after setting TRITON_INTERPRET=1.
"""

import functools
import warnings

import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

# NumPy lacks these types, so the interpreter holds them as unsigned integers.
_AS_BITS = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz}
_E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@functools.cache
def _value_table(dtype):
    codes = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return torch.from_numpy(codes).view(dtype).float().numpy()


def _values(handle):
    dtype = _AS_BITS.get(handle.dtype.scalar.name)
    return _value_table(dtype)[handle.data] if dtype else handle.data


def _rounded(values, ty):
    """Rounds to nearest even. FP8 saturates, as the conversion instructions of GPUs do."""
    dtype = _AS_BITS.get(ty.name)
    if dtype is None:
        return TensorHandle(values.astype(interpreter._get_np_dtype(ty)), ty)
    wide = torch.from_numpy(np.array(values, np.float32, order="C"))
    if ty.is_fp8():
        wide = wide.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return TensorHandle(wide.to(dtype).view(torch.uint8 if ty.is_fp8() else torch.uint16).numpy(), ty)


def _scaled_rows(data, scale, format):
    if format.name == "E2M1":
        rows = np.stack([_E2M1[data & 15], _E2M1[data >> 4]], -1).reshape(len(data), -1)
    elif format.name == "FP16":
        rows = data.astype(np.float32)
    else:
        rows = _value_table({"E4M3": torch.float8_e4m3fn, "BF16": torch.bfloat16}[format.name])[data]
    if scale is None:
        return rows
    exponents = scale.data.view(np.uint8).repeat(32, 1).astype(np.int32)
    return np.where(exponents == 255, np.float32("nan"), np.ldexp(rows, exponents - 127))


def _mend_arithmetic():
    binary_op = InterpreterBuilder.binary_op

    def binary(self, a, b, op):
        if not a.dtype.scalar.is_bf16():
            return binary_op(self, a, b, op)
        result = op(_values(a), _values(b))
        return _rounded(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    def cast(self, source, ty, rounding=None):
        return _rounded(_values(source), ty.scalar)

    def dot(self, a, b, total, *_):
        return _rounded(
            np.matmul(_values(a), _values(b), dtype=total.data.dtype) + total.data, total.dtype.scalar
        )

    def dot_scaled(self, a, a_scale, a_format, b, b_scale, b_format, fast, a_along_k, b_along_k, total):
        assert a_along_k and b_along_k, "4-bit operands must be packed along K"
        product = _scaled_rows(a.data, a_scale, a_format) @ _scaled_rows(b.data.T, b_scale, b_format).T
        return TensorHandle(product + total.data, tl.float32)

    InterpreterBuilder.binary_op = binary
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.create_fma = lambda self, a, b, c: _rounded(
        _values(a) * _values(b) + _values(c), c.dtype.scalar
    )
    InterpreterBuilder.get_bf16 = lambda self, value: _rounded(np.array([value]), tl.bfloat16)
    # A GPU's minimum and maximum drop a NaN, unless the kernel asks for it to propagate.
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    if not hasattr(InterpreterBuilder, "create_dot_scaled"):
        InterpreterBuilder.create_dot_scaled = dot_scaled
        semantic = interpreter.TritonSemantic.dot_scaled
        interpreter.TritonSemantic.dot_scaled = (
            lambda self, a, a_scale, a_format, b, b_scale, b_format, *rest: semantic(
                self, a, a_scale, tl.constexpr(a_format), b, b_scale, tl.constexpr(b_format), *rest
            )
        )


def _mend_language():
    patch_language = interpreter._patch_lang
    is_patched = False

    def unmark():
        nonlocal is_patched
        is_patched = False

    def patch_once(function):
        """Triton patches again at every call of a device function, which takes most of a kernel's time."""
        nonlocal is_patched
        if is_patched:
            return interpreter._LangPatchScope()
        scope = patch_language(patch_once)  # it patches the modules that a function sees: tl and core
        to_ir, restore = core.dtype.to_ir, scope.restore
        scope.set_attr(core.dtype, "to_ir", lambda ty, builder: ty if ty.is_fp8e4b8() else to_ir(ty, builder))
        scope.set_attr(core.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        scope.restore = lambda: (restore(), unmark())
        is_patched = True
        return scope

    interpreter._patch_lang = patch_once
    # Its overflow checks double the integer work, and are reported only in debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def _tensors_in(argument):
    if isinstance(argument, tuple | list):
        return [tensor for item in argument for tensor in _tensors_in(item)]
    for candidate in (argument, getattr(argument, "base", None)):
        if isinstance(candidate, torch.Tensor):
            return [candidate]
    return []


def _check_addresses():
    """An access must lie inside one of the tensors that the launch was given."""
    spans = []

    def span_of(tensor):
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1
        return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            low, high = int(addresses.min()), int(addresses.max()) + width
            if not any(start <= low and high <= end for start, end in spans):
                raise IndexError(f"bytes {low:#x} to {high:#x} are not inside one tensor argument")

    def checked(name, pointer_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def method(self, *arguments):
            check(arguments[pointer_at], arguments[mask_at])
            return access(self, *arguments)

        setattr(InterpreterBuilder, name, method)

    launch = GridExecutor.__call__

    def launch_within_arguments(self, *arguments, **keywords):
        spans[:] = [span_of(t) for t in _tensors_in([*arguments, *keywords.values()]) if t.numel()]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, about NaNs
            return launch(self, *arguments, **keywords)

    GridExecutor.__call__ = launch_within_arguments
    checked("create_masked_load", 0, 1)
    checked("create_masked_store", 0, 2)
    checked("create_atomic_rmw", 1, 3)


@functools.cache
def mend():
    _mend_arithmetic()
    _mend_language()
    _check_addresses()
