"""Finds a module in a pipeline's folder or outside it, and loads it from the kept source."""

import importlib
import importlib.util
import io
import linecache
import os
import sys
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    ModuleSpec,
    PathFinder,
    SourceFileLoader,
)
from types import CodeType, ModuleType
from typing import Any, Protocol

from ...system.import_path import inherited_path
from .names import lock, table


class KeptSources(Protocol):
    """What loading needs of a folder."""

    sources: dict[str, bytes]
    builtins: dict[str, Any]

    def read(self, path: str) -> bytes: ...
    def note_change(self) -> None: ...


class OwnFinder:
    """Marks the entry of `sys.meta_path` that finds the modules of pipelines' folders."""


def places_of(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or [spec.origin or ""])


def find_elsewhere(name: str, folder: str) -> ModuleSpec | None:
    path = [entry for entry in inherited_path() if os.path.realpath(entry) != folder]
    for finder in sys.meta_path:
        if finder is PathFinder:
            specs = [spec for entry in path if (spec := PathFinder.find_spec(name, [entry]))]
            spec = next((spec for spec in specs if spec.loader), None)
            if specs and not spec:
                # As a plain list: importlib's own would follow `sys.path`, and so find the folder.
                spec = ModuleSpec(name, None, is_package=True)
                parts = (os.path.join(entry, name) for entry in path)
                spec.submodule_search_locations = list(filter(os.path.isdir, parts))
        else:
            spec = None if isinstance(finder, OwnFinder) else finder.find_spec(name, None)
        # An editable install may lead to the folder itself.
        if spec and os.path.dirname(os.path.realpath(places_of(spec)[0])) != folder:
            return spec
    return None


def find_in(folder: KeptSources, name: str, directory: str) -> ModuleSpec | None:
    def loader(name: str, path: str) -> KeptSourceLoader:
        return KeptSourceLoader(name, path, folder)

    last = name.rpartition(".")[2]
    stem = os.path.join(directory, last.replace("/", "."))
    for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
        if path in folder.sources or ("/" in last and path == f"{stem}.py"):
            return importlib.util.spec_from_file_location(name, path, loader=loader(name, path))
    # A new finder each time, since one remembers the listing of its folder.
    loaders: list[Any] = [
        (ExtensionFileLoader, EXTENSION_SUFFIXES),
        (loader, [".py"]),
    ]
    if any(path.startswith(stem + os.sep) for path in folder.sources.copy()):
        # A folder with no __init__.py, which may be gone by now.
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [stem]
        if not os.path.isdir(stem):
            return spec
    return FileFinder(directory, *loaders).find_spec(name)


class KeptSourceLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: KeptSources) -> None:
        super().__init__(name, path)
        self._folder = folder

    def get_code(self, fullname: str | None) -> CodeType:
        # Never from a .pyc, which misses an edit that keeps the file's size and second.
        source = self._folder.read(self.path)
        code = compile(source, self.path, "exec", dont_inherit=True)
        # Tracebacks quote the lines that ran, whatever the file holds by then.
        lines = io.StringIO(importlib.util.decode_source(source)).readlines()
        linecache.cache[self.path] = len(source), None, lines, self.path
        return code

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._folder.builtins
        private = module.__name__
        self._folder.note_change()
        table.update()
        name = module.__name__
        try:
            super().exec_module(module)
            with lock:
                if (replacement := table.replacement_of(name)) and not _is_ours(replacement, name):
                    sys.modules[private] = table.shown[name] = replacement
        finally:
            self._folder.note_change()


def _is_ours(module: object, name: str) -> bool:
    """Whether it is some folder's module of this name, which another thread is importing."""
    loader = getattr(module, "__loader__", None)
    return isinstance(loader, KeptSourceLoader) and getattr(module, "__name__", None) == name
