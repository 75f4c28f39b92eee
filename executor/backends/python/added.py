"""Keeps the sources that modules import from the folders that they add to `sys.path`.

Those are ordinary modules of the process. Only the place that their text is read from changes.
"""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

from ...system.import_path import PIPELINE_MARK
from .snapshot import files_named_in


def read_added(importers: Mapping[str, bytes], folders: Collection[str]) -> dict[str, bytes]:
    """By path, the files in `folders` that the importers may import, directly or not."""
    kept: dict[str, bytes] = {}
    waiting = list(importers.items())
    while waiting:
        path, source = waiting.pop()
        named = {file for root in folders for file in files_named_in(source, path, root)}
        for file in sorted(named - kept.keys() - importers.keys()):
            with suppress(OSError):
                kept[file] = Path(file).read_bytes()
                waiting.append((file, kept[file]))
    return kept


def find_added(
    name: str, path: Sequence[str] | None, kept: Mapping[str, bytes]
) -> ModuleSpec | None:
    """The kept module, if an ordinary import would look at its file first."""
    last = name.rpartition(".")[2]
    files = os.path.join(last, "__init__.py"), f"{last}.py"
    if name in sys.builtin_module_names or not any(file.endswith(files) for file in kept):
        return None
    for entry in map(str, sys.path if path is None else path):
        # Such an entry is for spawned processes alone.
        if entry.endswith(PIPELINE_MARK):
            continue
        for file in files:
            if (source := kept.get(os.path.join(os.path.realpath(entry), file))) is not None:
                loader = _KeptLoader(name, os.path.join(entry, file), source)
                return spec_from_file_location(name, loader.path, loader=loader)
        if (other := PathFinder.find_spec(name, [entry])) and other.loader:
            break
    return None


class _KeptLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)
