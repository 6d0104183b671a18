"""Looks in a kernel's machine code for two ways in which ptxas 12 is known to break `wgmma` silently.

It can derive a shared-memory descriptor from one that only another branch computes, and it can reuse a
register that a running wgmma still reads.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w\s+)?([^\s;]+)\s*([^;]*);")
_REGISTER = re.compile(r"\b(U?R)(\d+)\b")
_RESULT = re.compile(r"(?:U?P\w, )?(U?R)(\d+)\b")
_DESCRIPTOR_TOP = "0x40000040"  # the upper word of a descriptor with 128-byte swizzling


class _Instruction(NamedTuple):
    address: int
    is_conditional: bool
    name: str
    operands: str


def faults(listing: str) -> list[str]:
    """`listing` is what `cuobjdump -sass` prints."""
    code = [
        _Instruction(int(address, 16), bool(guard), name, operands)
        for address, guard, name, operands in _INSTRUCTION.findall(listing)
    ]
    by_address = {instruction.address: instruction for instruction in code}
    return sorted({*_stale_descriptors(by_address), *_overwritten_operands(by_address)})


def _successors(instruction: _Instruction) -> Iterator[int]:
    ends = instruction.name.startswith(("BRA", "EXIT"))
    if instruction.name.startswith("BRA"):
        yield int(instruction.operands.rpartition("0x")[2], 16)
    if not ends or instruction.is_conditional or "," in instruction.operands:
        yield instruction.address + 16


def _run_of(kind: str, first: int, count: int) -> list[str]:
    return [f"{kind}{first + index}" for index in range(count)]


def _written(instruction: _Instruction) -> list[str]:
    name, found = instruction.name, _RESULT.match(instruction.operands)
    if not found or "SETP" in name:
        return []
    if "GMMA" in name:
        count = int(name.split("x")[1]) // 2
    else:
        count = 4 if ".128" in name else 2 if ".64" in name or ".WIDE" in name or name == "CS2R" else 1
    return _run_of(found[1], int(found[2]), count)


def _stale_descriptors(code: dict[int, _Instruction]) -> Iterator[str]:
    """Follows the registers that hold a descriptor's upper word on every path."""
    known: dict[int, frozenset[str]] = {}
    pending = [(0, frozenset[str]())]
    while pending:
        address, tops = pending.pop()
        if address in known and known[address] <= tops:
            continue
        tops = known[address] = tops & known.get(address, tops)
        instruction = code[address]
        if written := _written(instruction):
            upper = len(written) - 1
            sources = [f"{kind}{int(at) + upper}" for kind, at in _REGISTER.findall(instruction.operands)[1:]]
            is_top = _DESCRIPTOR_TOP in instruction.operands or instruction.name.startswith("LDL")
            tops = tops.difference(written) | (
                {written[-1]} if is_top or tops.intersection(sources) else set()
            )
        pending += [(successor, tops) for successor in _successors(instruction)]
    for address, tops in known.items():
        found = re.search(r"gdesc\[UR(\d+)\]", code[address].operands)
        if found and f"UR{int(found[1]) + 3}" not in tops:
            yield f"the wgmma at {address:#x} has a descriptor that not every path computes"


def _overwritten_operands(code: dict[int, _Instruction]) -> Iterator[str]:
    """Follows the registers of each group of running wgmma. The last group is still open."""
    nothing = frozenset[str]()
    seen = set()
    pending: list[tuple[int, tuple[frozenset[str], ...]]] = [(0, (nothing,))]
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        instruction, groups = code[state[0]], state[1]
        if "GMMA" in instruction.name:
            # An empty group's wgmma has no operands.
            found = re.match(r"R\d+, R(\d+)", instruction.operands)
            used = groups[-1].union(_written(instruction), _run_of("R", int(found[1]), 4) if found else ())
            groups = (*groups[-8:-1], used, *[nothing] * ("gsb0" in instruction.operands))
        elif instruction.name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(instruction.operands.rpartition("0x")[2], 16) :]
        elif any(group.intersection(_written(instruction)) for group in groups):
            yield f"{instruction.name} at {instruction.address:#x} overwrites a register of a running wgmma"
        pending += [(successor, groups) for successor in _successors(instruction)]
