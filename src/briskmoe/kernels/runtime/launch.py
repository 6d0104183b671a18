"""The one way in which kernels start, so that launches can also be listed and compiled ahead of time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime.jit import mangle_type

from briskmoe.kernels.runtime import compiler
from briskmoe.kernels.runtime.compiler import Audit, Start, Variant
from briskmoe.specs import Target

Grid = tuple[int, int]


def named(job: str) -> Callable[[Any], str]:
    """The `repr` of a kernel, which is its name in a profile. A GEMM's also has its role."""

    def name(variant: Any) -> str:
        constant = variant.constants[[*variant.signature][-1]]
        role = getattr(getattr(constant, "gemm", constant), "role", None)
        return "_".join(filter(None, ("briskmoe", role, job)))

    return name


@dataclass(eq=False)
class Kernel:
    """A device function with its last parameter, the only compile-time one, filled in."""

    function: triton.JITFunction
    constant: object
    target: Target
    warps: int = 4
    stages: int = 1
    registers: int = 0  # most for one thread, or 0 to leave it to the assembler
    aligned: tuple[str, ...] = ()  # parameters, or fields such as "stack.codes", that start on 16 bytes
    audit: Audit | None = None
    loaded: dict[tuple[object, ...], Start] = field(default_factory=dict, repr=False)

    @property
    def options(self) -> dict[str, Any]:
        # Triton 3.10 turns fusion off by default. Dequantizing relies on integers that wrap around.
        options: dict[str, Any] = {"enable_fp_fusion": True, "sanitize_overflow": False}
        options |= {"num_warps": self.warps, "num_stages": self.stages}
        if self.registers:  # an AMD SIMD shares 512 among its waves
            options |= (
                {"waves_per_eu": 512 // self.registers} if self.target.is_amd else {"maxnreg": self.registers}
            )
        return options | {"launch_pdl": True} if self.target.dependent_launch else options


@dataclass
class Launch:
    kernel: Kernel
    grid: Grid
    arguments: tuple[Any, ...]

    @functools.cached_property
    def variant(self) -> Variant:
        """For the types of the arguments. No integer or address is specialized."""
        kernel, aligned = self.kernel, []
        constants: dict[tuple[int, ...], object] = {(len(self.arguments),): kernel.constant}

        def type_of(name: str, value: Any, path: tuple[int, ...]) -> Any:
            if isinstance(value, tuple):
                fields = enumerate(zip(value._fields, value))  # type: ignore[attr-defined]
                return type(value)(
                    *(type_of(f"{name}.{key}", item, (*path, at)) for at, (key, item) in fields)
                )
            if value is None:
                constants[path] = None
                return "constexpr"
            if torch.is_tensor(value) and (
                name in kernel.aligned or name.partition(".")[0] in kernel.aligned
            ):
                assert value.data_ptr() % 16 == 0, f"{name} does not start on 16 bytes"
                aligned.append(path)
            return "i32" if isinstance(value, int) else mangle_type(value)

        *names, last = kernel.function.arg_names
        pairs = enumerate(zip(names, self.arguments, strict=True))
        signature = {name: type_of(name, value, (at,)) for at, (name, value) in pairs} | {last: "constexpr"}
        function, arch = f"{kernel.function.fn.__module__}:{kernel.function.__name__}", kernel.target.arch
        return Variant(function, arch, signature, constants, tuple(aligned), kernel.options, kernel.audit)

    @property
    def is_loaded(self) -> bool:
        return (self.variant.key, torch.cuda.current_device()) in _resident

    def load(self) -> Start:
        """Make the variant ready on the current GPU, without running it."""
        place = self.variant.key, torch.cuda.current_device()
        if place not in _resident:
            compiled = find_prebuilt(self.variant) or self.variant.compile()
            _resident.setdefault(place, compiler.bind(compiled, self.kernel.constant))
        return self.kernel.loaded.setdefault(_types_of(self.arguments), _resident[place])


# Never emptied: a captured graph may still launch a kernel, and unloading one would break a capture.
_resident: dict[tuple[str, int], Start] = {}
# Asked for a variant before it is compiled.
sources: list[Callable[[Variant], CompiledKernel | None]] = []
_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


def find_prebuilt(variant: Variant) -> CompiledKernel | None:
    return next((found for source in sources if (found := source(variant))), None)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect launches instead of running them. Their tensors may be on the meta device."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


def launch(kernel: Kernel, grid: Grid, *arguments: Any) -> None:
    if (launches := _recorded.get()) is not None:
        launches.append(Launch(kernel, grid, arguments))
    elif not isinstance(kernel.function, triton.JITFunction):  # the interpreter
        kernel.function[grid](*arguments, kernel.constant)
    else:
        start = kernel.loaded.get(_types_of(arguments)) or Launch(kernel, grid, arguments).load()
        start(grid, compiler.stream_getter()(), arguments)


def _types_of(arguments: tuple[Any, ...]) -> tuple[object, ...]:
    types: list[object] = [torch.cuda.current_device()]
    for argument in arguments:
        for value in argument if isinstance(argument, tuple) else (argument,):
            kind = type(value)
            types.append(value.dtype if issubclass(kind, torch.Tensor) else kind)
    return tuple(types)
