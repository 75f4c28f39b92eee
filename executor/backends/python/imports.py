"""Imports a pipeline's own Python files, apart from every other pipeline's.

A folder's files become the modules of a private package, and run with an `__import__` that looks
in that folder first. So `import helpers` finds the neighbour, at the top of a file or inside a
function, while `sys.path` stays as it was and no name in `sys.modules` is shadowed.
"""

import builtins
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import io
import itertools
import linecache
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import FileFinder, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from ....scheduler.errors import ConfigError
from ...system.files import changed_since_load
from .snapshot import Snapshot, files_named_in

_PREFIX = "_stagewise_folder_"
_numbers = itertools.count()
_lock = threading.RLock()
_by_package: dict[str, "Folder"] = {}
_by_path: dict[str, "Folder"] = {}


class Folder:
    """One import of a folder's files, shared until its users leave or one of the files changes."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.package = f"{_PREFIX}{next(_numbers)}"
        self.builtins = {**vars(builtins), "__import__": self._import}
        # What is here is never read from disk again.
        self.sources: dict[str, bytes] = {}
        # Any other file must be older than this.
        self._loaded_ns: int | None = None
        self._named_in: dict[str, set[str]] = {}
        self._is_neighbour: dict[str, bool] = {}
        self._users = 0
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
        with _lock:
            if _PrivateFinder not in sys.meta_path:
                sys.meta_path.insert(0, _PrivateFinder)
                sys.meta_path.append(_PlainNameFinder)
            folder = _by_path.get(path)
            if folder is None or (folder._differs_from(kept) if snapshot else folder._was_edited()):
                if folder and not folder._users:
                    folder._forget()
                folder = _by_path[path] = Folder(path)
            folder.sources |= kept
            folder._loaded_ns = original.taken_ns if original else None
            folder._is_neighbour.clear()
            _PlainNameFinder.forget()
            return folder

    @staticmethod
    def owns(frame: FrameType) -> "Folder | None":
        """The folder whose code the frame runs."""
        return _by_package.get(str(frame.f_globals.get("__name__")).partition(".")[0])

    def import_file(self, filename: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{_escape(filename.removesuffix('.py'))}")

    def import_name(self, name: str) -> ModuleType:
        """A neighbour of that name, or else the installed module."""
        local = self.has(name.partition(".")[0])
        return importlib.import_module(f"{self.package}.{name}" if local else name)

    def has(self, name: str) -> bool:
        known = self._is_neighbour.get(name)
        if known is None:
            spec = _find(self, name, self.path) if name != "stagewise" else None
            # A folder of data called `onnx` or `tokenizers` must not hide the library.
            known = spec is not None and (spec.loader is not None or not _is_installed(name))
            self._is_neighbour[name] = known
        return known

    def snapshot(self, named: str, module: ModuleType) -> Snapshot:
        """The sources of `module`, and of the neighbours that it imports, now or in a call."""
        waiting = [path for path in self._files_of(module) if path in self.sources]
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
            self.check_unchanged(path)
            self.sources[path] = source
        return self.sources[path]

    def check_unchanged(self, path: str) -> None:
        # Not an ImportError, which a module may take for a library that it can do without.
        if self._loaded_ns and os.stat(path).st_ctime_ns > self._loaded_ns:
            raise ConfigError(changed_since_load(path))

    def enter(self) -> None:
        """Before its code runs: a plain name in `sys.modules` may stand for another's neighbour."""
        if _PlainNameFinder.aliases:
            _PlainNameFinder.forget(but=self)

    def acquire(self) -> None:
        with _lock:
            self._users += 1

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                self._forget()

    def _forget(self) -> None:
        _by_package.pop(self.package, None)
        if _by_path.get(self.path) is self:
            del _by_path[self.path]
        for name in list(sys.modules):
            if name.partition(".")[0] == self.package:
                del sys.modules[name]
        _PlainNameFinder.forget()

    @staticmethod
    def _files_of(module: ModuleType) -> list[str]:
        """Its own file, and those of the packages above it."""
        names = itertools.accumulate(module.__name__.split("."), "{}.{}".format)
        return [getattr(sys.modules.get(name), "__file__", "") for name in names]

    def _differs_from(self, sources: Mapping[str, bytes]) -> bool:
        return any(self.sources.get(path, text) != text for path, text in sources.items())

    def _was_edited(self) -> bool:
        try:
            return any(
                Path(path).read_bytes() != text for path, text in self.sources.copy().items()
            )
        except OSError:
            return True

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self.has(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        private = f"{self.package}.{top}"
        if globals and globals.get("__name__") == private and _wraps_library(globals, top):
            return builtins.__import__(name, globals, locals, fromlist)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[private]


def public_text(text: str) -> str:
    """`text` without the names of private packages, which mean nothing to a user."""
    for package in list(_by_package):
        text = text.replace(f"{package}.", "")
    return text


def _wraps_library(namespace: Mapping[str, object], name: str) -> bool:
    """Whether a file that imports its own name, as whisper.py may, means the installed one."""
    return "__path__" not in namespace and _is_installed(name)


def _is_installed(name: str) -> bool:
    for finder in sys.meta_path:
        if finder is not _PlainNameFinder and (spec := finder.find_spec(name, None)):
            return spec.loader is not None or finder is PathFinder
    return False


def _escape(stem: str) -> str:
    # A dot in a module's name would be read as a package. No file name holds a slash.
    return stem.replace(".", "/")


def _find(folder: Folder, name: str, directory: str) -> ModuleSpec | None:
    def loader(name: str, path: str) -> _SourceLoader:
        return _SourceLoader(name, path, folder)

    def extension_loader(name: str, path: str) -> importlib.machinery.ExtensionFileLoader:
        folder.check_unchanged(path)
        return importlib.machinery.ExtensionFileLoader(name, path)

    last = name.rpartition(".")[2]
    stem = os.path.join(directory, last.replace("/", "."))
    for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
        if path in folder.sources or ("/" in last and path == f"{stem}.py"):
            return importlib.util.spec_from_file_location(name, path, loader=loader(name, path))
    # A new finder each time, since one remembers the listing of its folder.
    loaders: list[Any] = [
        (extension_loader, importlib.machinery.EXTENSION_SUFFIXES),
        (loader, [".py"]),
    ]
    if any(path.startswith(stem + os.sep) for path in folder.sources.copy()):
        # A folder with no __init__.py, which may be gone by now.
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [stem]
        if not os.path.isdir(stem):
            return spec
    return FileFinder(directory, *loaders).find_spec(name)


class _SourceLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: Folder) -> None:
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
        super().exec_module(module)


class _PrivateFinder:
    """Finds the modules of the private packages."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if folder := _by_package.get(name.partition(".")[0]):
            for directory in path or ():
                if spec := _find(folder, name, directory):
                    return spec
        return None


class _PlainNameFinder(importlib.abc.Loader):
    """The last resort, for imports that a library makes on a file's behalf.

    `importlib.import_module("helpers")` and `torch.load` go round `__import__`. The nearest caller
    that belongs to a folder says whose `helpers` is meant.
    """

    aliases: dict[str, ModuleType] = {}  # noqa: RUF012 - as global as sys.modules

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        frame = inspect.currentframe() if path is None else None
        while frame:
            if folder := Folder.owns(frame):
                if not folder.has(name):
                    return None
                return ModuleSpec(name, cls(), loader_state=folder)
            frame = frame.f_back
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        name = module.__name__
        sys.modules[name] = self.aliases[name] = module.__spec__.loader_state.import_name(name)

    @classmethod
    def forget(cls, but: Folder | None = None) -> None:
        for alias, module in cls.aliases.copy().items():
            if but and module.__name__.partition(".")[0] == but.package:
                continue
            cls.aliases.pop(alias, None)
            if sys.modules.get(alias) is module:
                for name in [name for name in list(sys.modules) if name.partition(".")[0] == alias]:
                    del sys.modules[name]
