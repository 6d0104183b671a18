"""A compiled kernel as bytes, with the resources that it takes."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from briskmoe.specs import Target

if TYPE_CHECKING:
    from briskmoe.kernels.runtime.compiler import CompiledKernel, Variant


class Resources(NamedTuple):
    registers: int  # of one thread; vector registers on AMD
    spill_bytes: int  # of one thread
    shared_bytes: int


class Binary(NamedTuple):
    code: bytes  # a cubin or an hsaco
    metadata: bytes  # Triton's JSON, which its launcher needs
    resources: Resources


def binary_of(variant: "Variant", target: Target) -> Binary:
    """Raises ValueError for a kernel that its GPU could not load."""
    compiled = variant.compile()
    resources = resources_of(compiled)
    if resources.shared_bytes > target.shared_bytes:
        raise ValueError(
            f"needs {resources.shared_bytes} bytes of shared memory; {target.arch} has {target.shared_bytes}"
        )
    (metadata,) = (path for name, path in compiled.metadata_group.items() if name.endswith(".json"))
    return Binary(compiled.kernel, Path(metadata).read_bytes(), resources)


def resources_of(compiled: "CompiledKernel") -> Resources:
    if "hsaco" in compiled.asm:
        # vgpr_spill_count would also count moves to accumulator registers, which touch no memory.
        registers, spilled = (
            _code_object_note(compiled.kernel, key)
            for key in (b".vgpr_count", b".private_segment_fixed_size")
        )
        return Resources(registers, spilled, compiled.metadata.shared)
    from briskmoe.kernels.runtime.compiler import dump_cubin

    listing = dump_cubin(compiled, "-res-usage")
    stack = _number("STACK:", listing)
    is_used = stack and " STL" in dump_cubin(compiled, "-sass")  # LLVM can leave a frame that nothing touches
    return Resources(_number("REG:", listing), stack if is_used else 0, compiled.metadata.shared)


def _code_object_note(hsaco: bytes, key: bytes) -> int:
    """The note is MessagePack, in which a number follows its key: as one byte, or a tag and 1, 2 or 4."""
    tag, *rest = hsaco.partition(key)[2][:5]
    return tag if tag < 0x80 else int.from_bytes(bytes(rest[: 1 << tag - 0xCC]))


def _number(label: str, listing: str) -> int:
    return max(map(int, re.findall(rf"{label}(\d+)", listing)))
