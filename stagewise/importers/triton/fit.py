"""Tells, from its source alone, whether a Python-backend model can run on the adapter."""

import ast
from collections.abc import Iterator
from pathlib import Path

from . import backend_utils
from .steps import UTILS_MODULE

# Methods of Triton's requests, tensors and configuration that the adapter's lack, or have
# only for a decoupled or a sequence model.
_MISSING_METHODS = {
    "correlation_id",
    "from_dlpack",
    "get_response_sender",
    "set_release_flags",
    "to_dlpack",
    "triton_dtype",
}
# Other libraries have these too, so they count only on something called a request.
_MISSING_ON_REQUESTS = {"flags", "parameters", "timeout", "trace"}


def missing_features(model_file: Path, *, decoupled: bool, sequence: bool) -> list[str]:
    """What the model, or a file that it could import, uses and the adapter lacks."""
    version = model_file.parent
    found: set[str] = set()
    for path in (*version.rglob("*.py"), *version.parent.glob("*.py")):
        source = path.read_bytes()
        if path != model_file and UTILS_MODULE.encode() not in source:
            continue
        try:
            found.update(_missing_in(ast.parse(source)))
        except (SyntaxError, ValueError):
            found.add(f"syntax that this Python cannot read, in {path.name}")
    found -= {"get_response_sender"} if decoupled else set()
    found -= {"correlation_id", "flags"} if sequence else set()
    return sorted(found)


def _missing_in(tree: ast.Module) -> Iterator[str]:
    nodes = list(ast.walk(tree))
    aliases = {
        name.asname or name.name
        for node in nodes
        if isinstance(node, ast.Import)
        for name in node.names
        if name.name == UTILS_MODULE
    }
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == UTILS_MODULE:
            yield from (name.name for name in node.names if name.name not in backend_utils.__all__)
        elif isinstance(node, ast.AsyncFunctionDef) and node.name == "execute":
            yield "async execute"
        elif isinstance(node, ast.Attribute):
            owner = node.value.id if isinstance(node.value, ast.Name) else ""
            if (
                node.attr in _MISSING_METHODS
                or (owner in aliases and node.attr not in backend_utils.__all__)
                or (
                    owner.lower().endswith(("req", "request")) and node.attr in _MISSING_ON_REQUESTS
                )
            ):
                yield node.attr
