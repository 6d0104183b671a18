"""Finds a server's calls of AITER's public MoE functions in its source, and holds them against ours."""

import ast
import gc
import importlib
import importlib.util
import inspect
import re
from pathlib import Path

import pytest

MOE = re.compile(
    r"moe|topk_(softmax|sigmoid|gating)|(grouped|fused)_topk|get_hip_quant|ActivationType|QuantType"
    r"|aiter\.(ops\.shuffle|ops\.quant|utility\.fp4_utils)\."
)


def call_sites(package):
    """Each call's place, AITER's dotted name for what it calls, and its node."""
    (root,) = importlib.util.find_spec(package).submodule_search_locations
    for path in sorted(Path(root).rglob("*.py")):
        if not re.search(rb"(from|import) aiter\b", source := path.read_bytes()):
            continue
        nodes = list(ast.walk(ast.parse(source)))
        imported = dict(pair for node in nodes for pair in _imports(node))
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            head, dot, rest = _dotted(call.func).partition(".")
            name = f"{imported.get(head)}{dot}{rest}"
            is_method = name.endswith((".get", ".cache_clear"))
            is_public_function = re.fullmatch(r"aiter(\.[a-zA-Z]\w*)+", name) and not is_method
            if is_public_function and MOE.search(name):
                yield f"{path.relative_to(root)}:{call.lineno}", name, call


def _dotted(node):
    return (
        f"{_dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")
    )


def _imports(node):
    for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
        name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        if name.partition(".")[0] == "aiter":
            is_bare = isinstance(node, ast.Import) and not alias.asname
            yield ("aiter", "aiter") if is_bare else (alias.asname or alias.name, name)


def check_call_sites(package):
    """Every call fits our signature, or is refused by name. Returns the names of those that fit."""
    fitting = set()
    gc.freeze()  # else the syntax trees make it walk the whole server again and again
    for place, name, call in call_sites(package):
        module, _, last = name.rpartition(".")
        function = getattr(importlib.import_module(f"briskmoe.compat.{module}"), last, None)
        assert function, f"{place}: {name} is missing"
        if function.__module__.endswith("_unsupported"):
            with pytest.raises(NotImplementedError, match=f"^{last}: "):
                function()
        elif not inspect.isclass(function):
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            inspect.signature(function).bind_partial(*call.args, **keywords)
            fitting.add(last)
    return fitting
