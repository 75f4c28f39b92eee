"""Imports a pipeline's own Python files, apart from every other pipeline's.

A folder's files are kept as the modules of a private package, and run with an `__import__` that
looks in that folder first. So an `import` statement always finds the right neighbour, in the
version that was loaded. They bear their real names, under which `names.py` shows them to the rest
of the process. Only a file that is named like a library keeps its private name.
"""

import builtins
import importlib
import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import (
    ExtensionFileLoader,
    ModuleSpec,
    PathFinder,
)
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from msgspec.structs import replace

from ....scheduler.errors import ConfigError
from ...system.files import changed_since_load, names_in
from ...system.import_path import inherited_path
from .added import find_added, read_added
from .finding import KeptSourceLoader, OwnFinder, find_elsewhere, find_in, places_of
from .names import Owner, is_library, lock, table
from .snapshot import Snapshot, files_named_in, imported_names

_PREFIX = "_stagewise_folder_"
_numbers = itertools.count()
_stamps = itertools.count(1)
_by_package: dict[str, "Folder"] = {}
_by_path: dict[str, "Folder"] = {}


class _Neighbour(NamedTuple):
    # What its name would import without the folder.
    other: ModuleSpec | None
    hides_library: bool


class Folder(Owner):
    """One import of a folder's files, shared until its users leave or one of the files changes."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.package = f"{_PREFIX}{next(_numbers)}"
        self.builtins = {**vars(builtins), "__import__": self._import}
        # What is here is never read from disk again.
        self.sources: dict[str, bytes] = {}
        # Any other file must be older than this.
        self._loaded_ns: int | None = None
        self._named_in: dict[str, set[str]] = {}
        self._listed: set[str] = set()
        self._neighbours: dict[str, _Neighbour | None] = {}
        # The private name of each module that was looked for and found, by its real name.
        self._found: dict[str, str] = {}
        # The names of neighbours that can be imported from another place too.
        self._elsewhere: set[str] = set()
        # Kept, since a replica may go from one folder to another at every call.
        self._modules: tuple[int, dict[str, ModuleType]] = -1, {}
        self._changes = 0
        # What its code has put on `sys.path`, with links followed.
        self._added: set[str] = set()
        self.added_sources: dict[str, bytes] = {}
        spec = ModuleSpec(self.package, None, is_package=True)
        spec.submodule_search_locations = [path]
        sys.modules[self.package] = importlib.util.module_from_spec(spec)
        _by_package[self.package] = self

    @staticmethod
    def at(path: str, snapshot: Snapshot | None = None) -> "Folder":
        """The folder as it is now, or as it was in `snapshot`."""
        # A cluster's node has a copy, in another place and with new times.
        original = snapshot if snapshot and snapshot.folder == path else None
        path = original.real_folder if original else os.path.realpath(path)
        kept = {os.path.join(path, n): s for n, s in snapshot.sources.items()} if snapshot else {}
        with lock:
            if _FINDER not in sys.meta_path:
                sys.meta_path.insert(0, _FINDER)
            folder = _by_path.get(path)
            if folder is None or (folder._differs_from(kept) if snapshot else folder._was_edited()):
                if folder and not folder.users:
                    folder._forget()
                folder = _by_path[path] = Folder(path)
            folder.sources |= kept
            folder.added_sources |= snapshot.added if snapshot else {}
            folder._loaded_ns = original.taken_ns if original else None
            folder._list()
            return folder

    def import_file(self, filename: str) -> ModuleType:
        with self:
            return importlib.import_module(
                f"{self.package}.{_escape(filename.removesuffix('.py'))}"
            )

    def import_name(self, name: str) -> ModuleType:
        """A neighbour of that name, or else the installed module."""
        local = self._neighbour(name.partition(".")[0])
        with self:
            return importlib.import_module(f"{self.package}.{name}" if local else name)

    def claims(self, name: str) -> bool:
        neighbour = self._neighbour(name) if name in self._listed else None
        return neighbour is not None and not neighbour.hides_library

    def contested(self) -> set[str]:
        imported = (self._listed & sys.modules.keys()) - table.shown.keys()
        return set(filter(self.claims, (*imported, *table.displaced, *self._elsewhere)))

    def hides_a_library(self) -> bool:
        return any(name in self._found and not self.claims(name) for name in tuple(self._elsewhere))

    def would_hide(self, name: str) -> bool:
        return name not in self._found and find_elsewhere(name, self.path) is not None

    def modules(self) -> dict[str, ModuleType]:
        changes, modules = self._modules
        if changes == self._changes:
            return modules
        changes, found, modules = self._changes, self._found.copy(), {}
        for name, private in found.items():
            if (module := sys.modules.get(private)) is None:
                changes = -1  # Its import may be about to begin.
            elif self.claims(name.partition(".")[0]):
                modules[name] = module
                if getattr(module, "__name__", None) == private:
                    module.__name__ = name
                    module.__package__ = str(module.__package__).partition(".")[2]
        self._modules = changes, modules
        return modules

    def note_change(self) -> None:
        self._changes = next(_stamps)
        table.settled = None

    def find(self, name: str, directories: Sequence[str]) -> ModuleSpec | None:
        """The module of this real name, under its private one."""
        private = f"{self.package}.{name}"
        specs = [spec for each in directories if (spec := find_in(self, private, each))]
        if not specs:
            return None
        spec = next((spec for spec in specs if spec.loader), specs[0])
        if isinstance(spec.loader, ExtensionFileLoader):
            self._check_unchanged(spec.loader.path)
        elif spec.loader is None:
            # A package with no __init__.py is made of all the folders of its name.
            if (neighbour := self._neighbours.get(name)) and neighbour.other:
                specs.append(neighbour.other)
            parts = [part for each in specs for part in each.submodule_search_locations or ()]
            spec.submodule_search_locations = parts
        self._found[name] = private
        self.note_change()
        return spec

    def snapshot(self, named: str, module: ModuleType) -> Snapshot:
        """The sources of `module`, and of the neighbours that it imports, now or in a call."""
        own = self.keep(named, [path for path in self._files_of(module) if path in self.sources])
        importers = {os.path.join(self.path, name): text for name, text in own.sources.items()}
        # A module need not add a folder that another has added already.
        added = {path for folder in list(_by_package.values()) for path in folder._added}
        added &= {*self._added, *map(os.path.realpath, inherited_path())}
        return replace(own, added=read_added(importers, added - {self.path}))

    def keep(self, named: str, files: Sequence[str]) -> Snapshot:
        """Those of the files that exist, and the neighbours that they import."""
        waiting = [os.path.join(self.path, file) for file in files]
        kept: dict[str, bytes] = {}
        while waiting:
            if (path := waiting.pop()) not in kept:
                with suppress(OSError):
                    kept[path] = self.read(path)
                    if path not in self._named_in:
                        self._named_in[path] = files_named_in(kept[path], path, self.path)
                    waiting += self._named_in[path]
        self._loaded_ns = time.time_ns()
        sources = {os.path.relpath(path, self.path): text for path, text in kept.items()}
        return Snapshot(named, self.path, self._loaded_ns, sources)

    def read(self, path: str) -> bytes:
        if path not in self.sources:
            source = Path(path).read_bytes()
            self._check_unchanged(path)
            self.sources[path] = source
        return self.sources[path]

    def _check_unchanged(self, path: str) -> None:
        # Not an ImportError, which a module may take for a library that it can do without.
        if self._loaded_ns and os.stat(path).st_ctime_ns > self._loaded_ns:
            raise ConfigError(changed_since_load(path))

    def acquire(self) -> None:
        with lock:
            self.users += 1
            table.update(entered=self)

    def release(self) -> None:
        with lock:
            self.users -= 1
            if not self.users:
                self._forget()

    def _list(self) -> None:
        files = [os.path.relpath(path, self.path) for path in self.sources.copy()]
        with suppress(OSError):
            files += os.listdir(self.path)
        names = (file.partition(os.sep)[0].partition(".") for file in files)
        self._listed = {
            name
            for name, _, suffix in names
            if (not suffix or suffix.endswith(("py", "so"))) and not name.startswith("__")
        }
        self._neighbours.clear()
        self._elsewhere.clear()
        self.note_change()

    def _neighbour(self, name: str) -> _Neighbour | None:
        if name not in self._neighbours:
            self._neighbours[name] = self._look_for(name) if name != "stagewise" else None
        return self._neighbours[name]

    def _look_for(self, name: str) -> _Neighbour | None:
        if (spec := find_in(self, name, self.path)) is None:
            return None
        if (other := find_elsewhere(name, self.path)) is None:
            return _Neighbour(None, hides_library=False)
        hides = other.origin in ("built-in", "frozen") or any(map(is_library, places_of(other)))
        if spec.loader is None and (hides or other.loader):
            return None  # A folder of data called `onnx` or `tokenizers` must not hide the library.
        if not hides and spec.origin == (path := os.path.join(self.path, f"{name}.py")):
            # A file that imports its own name wraps a library, wherever that is installed.
            with suppress(OSError):
                source = self.sources.get(path) or Path(path).read_bytes()
                hides = name in imported_names(source, path)
        self._elsewhere.add(name)
        return _Neighbour(other, hides)

    def add_part(self, part: "Folder", *, first: bool = False) -> None:
        self.parts.insert(0 if first else len(self.parts), part)
        part.acquire()

    def note_added(self, entry: str) -> bool:
        path = os.path.realpath(entry)
        is_part = any(part.path == path for part in self.parts)
        if is_part or path == self.path or path in self._added or is_library(path + os.sep):
            return is_part
        self._added.add(path)
        names = {file.partition(".")[0] for file in names_in(path) if not file.startswith("__")}
        if not any(self._clashes(name, path) for name in names if name.isidentifier()):
            return False
        kept = {
            os.path.relpath(file, path): text
            for file, text in self.added_sources.items()
            if file.startswith(path + os.sep)
        }
        snapshot = Snapshot(path, path, self._loaded_ns or 0, kept) if kept else None
        self.add_part(Folder.at(path, snapshot), first=inherited_path()[-1] != entry)
        return True

    def _clashes(self, name: str, path: str) -> bool:
        """Whether `path` has code of this name, and so has a place that is not this folder's."""
        if PathFinder.find_spec(name, [path]) is None:
            return False
        module = table.displaced.get(name) if name in table.shown else sys.modules.get(name)
        other = getattr(module, "__spec__", None) or find_elsewhere(name, path)
        if other is None or other.origin in ("built-in", "frozen"):
            return False
        return any(
            os.path.realpath(os.path.dirname(place)) not in (self.path, *self._added)
            for place in places_of(other)
            if not is_library(place)
        )

    def _forget(self) -> None:
        while self.parts:
            self.parts.pop().release()
        _by_package.pop(self.package, None)
        if _by_path.get(self.path) is self:
            del _by_path[self.path]
        for name in list(sys.modules):
            if name.partition(".")[0] == self.package:
                del sys.modules[name]
        table.update()

    @staticmethod
    def _files_of(module: ModuleType) -> list[str]:
        """Its own file, and those of the packages above it."""
        name = getattr(getattr(module, "__spec__", None), "name", "")
        names = itertools.accumulate(name.split("."), "{}.{}".format)
        return [getattr(sys.modules.get(name), "__file__", "") for name in names]

    def _differs_from(self, sources: Mapping[str, bytes]) -> bool:
        return any(self.sources.get(path, text) != text for path, text in sources.items())

    def _was_edited(self) -> bool:
        sources = self.sources | self.added_sources
        try:
            return any(Path(path).read_bytes() != text for path, text in sources.items())
        except OSError:
            return True

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        table.note_path(self)
        top, spec = name.partition(".")[0], (globals or {}).get("__spec__")
        if level and spec:
            with self:
                return builtins.__import__(name, {"__package__": spec.parent}, {}, fromlist, level)
        private = f"{self.package}.{top}"
        neighbour = None if level else self._neighbour(top)
        # A file that imports its own name, as whisper.py may, means the installed one.
        if neighbour and neighbour.other and spec and spec.name == private != spec.parent:
            neighbour = None
        if neighbour is None:
            if not level and isinstance(folder := self.provider(top), Folder) and folder != self:
                return folder._import(name, globals, locals, fromlist)
            if not level and top in table.shown and not table.is_foreign(top):
                with self:
                    if top in table.shown:
                        raise ModuleNotFoundError(f"No module named {top!r}", name=top)
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self:
            module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[private]


def public_text(text: str) -> str:
    """`text` without the names of private packages, which mean nothing to a user."""
    for package in list(_by_package):
        text = text.replace(f"{package}.", "")
    return text


def _escape(stem: str) -> str:
    # A dot in a module's name would be read as a package. No file name holds a slash.
    return stem.replace(".", "/")


class _Finder(OwnFinder):
    """Finds the modules of the private packages, and neighbours that are asked for by name."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if folder := _by_package.get(top):
            return folder.find(rest, path or ())
        # `importlib.import_module` and `torch.load` go round a folder's `__import__`.
        is_claimed = any(folder.claims(top) for folder in list(_by_package.values()))
        if not isinstance(asker := table.asker(name) if is_claimed else None, Folder):
            running = (each for each in table.running.copy() if isinstance(each, Folder))
            kept = {file: text for each in running for file, text in each.added_sources.items()}
            return find_added(name, path, kept)
        if not (found := asker.find(name, path or [asker.path])):
            return None
        spec = ModuleSpec(name, _ByName(name, found.origin or "", asker), origin=found.origin)
        spec.submodule_search_locations = found.submodule_search_locations
        return spec


_FINDER = _Finder()


class _ByName(KeptSourceLoader):
    """Gives the folder's module in place of a second one."""

    _folder: Folder

    def exec_module(self, module: ModuleType) -> None:
        # importlib's blank module must not pass for one of the host's.
        with lock:
            for modules in (sys.modules, table.displaced):
                if modules.get(self.name) is module:
                    del modules[self.name]
        found = self._folder.import_name(self.name)
        with lock:
            sys.modules[self.name] = table.shown.setdefault(self.name, found)
