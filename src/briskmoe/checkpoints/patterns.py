"""Whether a quantization config's list of names, wildcards and regular expressions covers a module."""

import fnmatch
import functools
import math
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from briskmoe.checkpoints.settings import wrong

_REGEX = re.compile(r"^re:|^\.\*|[\\(|^$+]")
_WILDCARD = re.compile(r"[*?\[]")
_REPEATED_REPEAT = re.compile(r"\((\?:)?(\.|\\?\w|\[[^][]*\])[*+]\??\)[*+]")  # such as (.*)*
_MAX_COUNTED_REPEATS = 10_000  # they multiply, and compiling unrolls them
_SECONDS = 2.0  # of CPU time for one expression, over all the names that it is tried on


class _Expression:
    """A config can come from anyone, and `re` has no time limit."""

    def __init__(self, entry: str, expression: str, text: str) -> None:
        self.entry, self.text = entry, text  # `text` occurs in every name that it matches
        self._expression, self._seconds_left = expression, _SECONDS

    def matches(self, name: str) -> bool:
        if self.text not in name:
            return False
        match, start = self._compiled.match, time.thread_time()
        try:
            found = match(name, timeout=_SECONDS)
        except TimeoutError:
            raise self._too_slow() from None
        self._seconds_left -= time.thread_time() - start
        if self._seconds_left < 0:
            raise self._too_slow()
        return found is not None

    @functools.cached_property
    def _compiled(self) -> Any:
        import regex

        counts = (int(count[:9]) or 1 for count in re.findall(r"\{(\d+)", self._expression))
        if _REPEATED_REPEAT.search(self._expression) or math.prod(counts) > _MAX_COUNTED_REPEATS:
            raise self._too_slow()
        try:
            return regex.compile(self._expression)
        except (regex.error, RecursionError) as error:
            raise wrong("a module pattern", self.entry, f"a regular expression ({error})") from None

    def _too_slow(self) -> ValueError:
        return wrong("a module pattern", self.entry, "one that is quick to match, without repeats of repeats")


def _literal_of(expression: str) -> str:
    """The longest text that every match holds, for the usual expressions of names and `.*`."""
    if not re.fullmatch(r"(?:\.\*|\\\.|[\w.^$])*+", expression):
        return ""
    return max(re.split(r"(?<!\\)\.\*?|[$^]", expression), key=len).replace("\\", "")


class Patterns:
    """A plain name covers a module if it is a run of the module's dotted parts: `gate` is not `gate_proj`."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._plain: dict[str, str] = {}
        self._expressions: list[_Expression] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._expressions.append(_Expression(entry, entry[3:], _literal_of(entry[3:])))
            elif _REGEX.search(entry):
                self._expressions.append(
                    _Expression(entry, rf"(?:{entry})(?:(?<=\.)|(?=\.|$))", _literal_of(entry))
                )
            elif _WILDCARD.search(entry):
                with_children = f"{fnmatch.translate(entry)}|{fnmatch.translate(entry + '.*')}"
                self._expressions.append(_Expression(entry, with_children, _WILDCARD.split(entry)[0]))
            else:
                self._plain[entry.strip(".").removesuffix(".weight")] = entry
        self._last_parts = {name.rpartition(".")[2] for name in self._plain}

    def covering(self, names: list[str]) -> str | None:
        """The entry that covers one of a module's `names`: the longest plain one, or the first other."""
        if found := [run for name in names for run in self._runs(name) if run in self._plain]:
            return self._plain[max(found, key=len)]
        every_name = "\n".join(names)  # lists have hundreds of entries, and this rules out most at once
        for each in self._expressions:
            # One that means "all but ..." also matches the names that the module does not really have.
            if each.text in every_name and (all if each.matches("?") else any)(map(each.matches, names)):
                return each.entry
        return None

    def _runs(self, name: str) -> Iterator[str]:
        parts = name.split(".")
        for last, part in enumerate(parts):
            if part in self._last_parts:
                yield from (".".join(parts[start : last + 1]) for start in range(last + 1))
