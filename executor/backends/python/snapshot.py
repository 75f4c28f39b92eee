"""A module's sources as they were at load, which is what every replica of that version runs."""

import ast
import os
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.machinery import EXTENSION_SUFFIXES

from msgspec import Struct, msgpack


class Snapshot(Struct, frozen=True):
    # As the spec names it, and with its links followed.
    folder: str
    real_folder: str
    taken_ns: int
    # By path from the folder.
    sources: dict[str, bytes]
    # The folders that the module imports from by itself, as its class's `_kept_files` names them.
    others: dict[str, "Snapshot"] = {}
    # By whole path: the sources that it imports from folders that were added to `sys.path`.
    added: dict[str, bytes] = {}

    def encode(self) -> bytes:
        return zlib.compress(msgpack.encode(self))

    def content(self) -> bytes:
        """Its sources, without the time at which they were read."""
        others = {name: other.content() for name, other in self.others.items()}
        return msgpack.encode((self.sources, others, self.added), order="deterministic")

    @staticmethod
    def decode(data: bytes) -> "Snapshot":
        return msgpack.decode(zlib.decompress(data), type=Snapshot)


# While a module's class is being built, its snapshot's `others`.
kept_folders: ContextVar[dict[str, Snapshot]] = ContextVar("kept_folders")


def files_named_in(source: bytes, path: str, root: str) -> set[str]:
    """The files under `root` that the source may import, now or in a later call."""
    found = set()
    for start, name in _imports(source, path, root):
        for part in filter(None, name.split(".")):
            start = os.path.join(start, part)
            found.add(os.path.join(start, "__init__.py"))
            # A compiled neighbour takes precedence over its source.
            if not any(os.path.isfile(start + suffix) for suffix in EXTENSION_SUFFIXES):
                found.add(f"{start}.py")
    return {file for file in found if file.startswith(root) and os.path.isfile(file)}


def imported_names(source: bytes, path: str) -> set[str]:
    """The top-level names that the source may import."""
    return {name.partition(".")[0] for start, name in _imports(source, path, "") if not start}


def _imports(source: bytes, path: str, root: str) -> Iterator[tuple[str, str]]:
    """Each dotted name, with the folder that it starts from."""
    try:
        tree = ast.parse(source, path)
    except (SyntaxError, ValueError, RecursionError):
        return  # It is reported if the file is ever imported.
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((root, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                start = path if level else root
                for _ in range(level):
                    start = os.path.dirname(start)
                yield from ((start, f"{module or ''}.{alias.name}") for alias in names)
            case ast.Call(args=[ast.Constant(value=str(name)), *_], func=function) if (
                "import" in getattr(function, "attr", getattr(function, "id", ""))
            ):
                yield root, name
