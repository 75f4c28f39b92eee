"""Shows a folder's modules under their real names, in `sys.modules`, and the folder in `sys.path`.

That is where pickle, importlib and a spawned process look. The whole process shares both, so they
show the folders whose code is running, and between calls the one that ran last. A name that two
of those have, or that the host program has too, stands for the module of whoever asks.
"""

import importlib
import inspect
import os
import sys
import sysconfig
import threading
from abc import ABC, abstractmethod
from collections import Counter
from functools import cache
from importlib.machinery import FileFinder
from types import FrameType, ModuleType
from typing import Any, Self

from ...system.import_path import PIPELINE_MARK, inherited_path

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_OWN_CODE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Owner(ABC):
    """A folder of modules. Its code runs inside `with` it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.users = 0
        # Folders that it has added to `sys.path`, and that share a name with another's.
        self.parts: list[Owner] = []
        self.private_entries: list[str] = []

    @abstractmethod
    def note_added(self, entry: str) -> bool:
        """Its code has put this entry on `sys.path`. True if that is now one of its parts."""

    @abstractmethod
    def release(self) -> None: ...

    def provider(self, name: str) -> "Owner | None":
        """The folder from which its code gets this top-level name."""
        wholes = (owner for owner in reversed(table.running.copy()) if self in owner.parts)
        folders = (each for owner in (self, *wholes) for each in (owner, *owner.parts))
        return next((folder for folder in folders if folder.claims(name)), None)

    @abstractmethod
    def claims(self, name: str) -> bool:
        """Whether it has a module of this top-level name, to be shown under that name."""

    @abstractmethod
    def contested(self) -> set[str]:
        """The names it claims that the host program has imported, or could import."""

    @abstractmethod
    def hides_a_library(self) -> bool:
        """Whether it has imported a module that is named like a library."""

    @abstractmethod
    def would_hide(self, name: str) -> bool:
        """Whether `sys.path` now leads to another module of this name, and its own is unused."""

    @abstractmethod
    def modules(self) -> dict[str, ModuleType]:
        """Those that are imported, by the names it claims."""

    @abstractmethod
    def import_name(self, name: str) -> ModuleType: ...

    def __enter__(self) -> Self:
        if not table.running:
            table.known_path = sys.path.copy()
        table.running.append(self)
        if table.settled is not self:
            table.update(entered=self)
        return self

    def __exit__(self, *_: object) -> None:
        if sys.path != table.known_path:
            table.note_path(self)
        table.running.remove(self)
        if self.private_entries and self not in table.running:
            table.take_off_path(self.private_entries)
        if table.settled is not self or not (table.lingers or table.running):
            table.update()


def is_library(file: str) -> bool:
    return (
        file.startswith(_STANDARD_LIBRARY) or "/site-packages" in file or "/dist-packages" in file
    )


def owner_of(frame: FrameType) -> Owner | None:
    """The folder whose code the frame runs."""
    owner = getattr(frame.f_builtins.get("__import__"), "__self__", None)
    return owner if isinstance(owner, Owner) else None


class _Table:
    def __init__(self) -> None:
        self.running: list[Owner] = []
        # The folder that is shown in full and alone, and whether it stays so between its calls.
        self.settled: Owner | None = None
        self.lingers = False
        self._last: Owner | None = None
        self._visible: list[Owner] = []
        # What we put in `sys.modules`, and the host's own modules that it replaces.
        self.shown: dict[str, ModuleType] = {}
        self.displaced: dict[str, ModuleType] = {}
        # Anything else on `sys.path` was put there by the code that is running.
        self.known_path: list[str] = []

    def note_path(self, owner: Owner) -> None:
        if not self.running or sys.path == self.known_path:
            return
        with lock:
            added = Counter(inherited_path()) - Counter(map(str, self.known_path))
            self.known_path = sys.path.copy()
            owner.private_entries += filter(owner.note_added, added.elements())

    def take_off_path(self, entries: list[str]) -> None:
        """Or other folders would import from them. Not sooner, as their owner may remove them."""
        with lock:
            path = sys.path.copy()
            while entries:
                if (entry := entries.pop()) in path:
                    path.remove(entry)
            sys.path, self.known_path = path, path.copy()

    def update(self, entered: Owner | None = None) -> None:
        with lock:
            # First, so that a folder which enters from now on waits for the lock.
            self.settled = None
            last = self._last = entered or self._last
            running = reversed(self.running.copy())
            visible = list(dict.fromkeys(each for o in running for each in (o, *o.parts)))
            contested = {owner: owner.contested() for owner in (*visible, last) if owner}
            self.lingers = last is not None and last.users > 0 and not contested[last]
            if last and self.lingers and last not in visible:
                visible.append(last)
            self._visible = visible
            self._show(self._wanted({name for owner in visible for name in contested[owner]}))
            self._show_folders([o for o in visible if contested[o] or o.hides_a_library()])
            if last and visible == [last] and not last.parts:
                self.settled = last

    def asker(self, name: str) -> Owner | None:
        """The folder whose module of this name the running code means, if it means a folder's."""
        top, frame = name.partition(".")[0], inspect.currentframe()
        asks_as_host = False
        while frame:
            if owner := owner_of(frame):
                # Code from another folder, such as one from torch.hub, may mean its own.
                if asks_as_host and (top in self.displaced or owner.would_hide(top)):
                    return None
                return owner.provider(top)
            file = frame.f_code.co_filename
            asks_as_host |= not (is_library(file) or file.startswith(_OWN_CODE))
            frame = frame.f_back
        # A library's own thread, such as a pool's. Or the host, in a package that it got from us.
        if asks_as_host and (top not in self.shown or type(self.shown[top]) is _Shared):
            return None
        return next((owner for owner in self._visible if owner.claims(top)), None)

    def is_foreign(self, name: str) -> bool:
        """Whether the host program has imported a module of this name."""
        return name in self.displaced or sys.modules.get(name) not in (None, self.shown.get(name))

    def replacement_of(self, name: str) -> ModuleType | None:
        """What a module has put in its own place in `sys.modules`, if anything."""
        module = sys.modules.get(name)
        return None if type(module) is _Shared or module is self.shown.get(name, module) else module

    def _wanted(self, contested: set[str]) -> dict[str, ModuleType]:
        wanted: dict[str, ModuleType] = {}
        shared = set(contested)
        for owner in self._visible:
            wanted |= (modules := owner.modules())
            for other in self._visible:
                if other is not owner:
                    shared.update(filter(other.claims, modules))
        if shared:
            wanted |= {name: _shared(name) for name in wanted if name.partition(".")[0] in shared}
        for top in filter(self.is_foreign, contested):
            wanted[top] = _shared(top)
            if hasattr(self.displaced.get(top) or sys.modules[top], "__path__"):
                inside = [name for name in sys.modules.copy() if name.startswith(f"{top}.")]
                wanted |= {name: _shared(name) for name in inside if self.is_foreign(name)}
        return wanted

    def _show(self, wanted: dict[str, ModuleType]) -> None:
        for name in self.shown.keys() - wanted.keys():
            original = self.displaced.pop(name, None)
            if sys.modules.get(name) is self.shown[name]:
                if original is None:
                    del sys.modules[name]
                else:
                    sys.modules[name] = original
        for name in (wanted.keys() & sys.modules.keys()) - self.shown.keys():
            if type(wanted[name]) is _Shared:
                self.displaced[name] = sys.modules[name]
        self.shown = wanted
        sys.modules.update(wanted)

    def _show_folders(self, in_front: list[Owner]) -> None:
        """For spawned processes. Last unless they need it first, since the host's see it too."""
        first = [owner.path + PIPELINE_MARK for owner in in_front]
        last = [owner.path + PIPELINE_MARK for owner in self._visible if owner not in in_front]
        for entry in first + last:
            # In this process the entry finds nothing: the folder's own finder does that.
            sys.path_importer_cache[entry] = _NOTHING
        others = [entry for entry in sys.path if not str(entry).endswith(PIPELINE_MARK)]
        if (path := first + others + last) != sys.path:
            sys.path = path  # A new list, since another thread may be going through the old one.


class _Shared(ModuleType):
    """Stands in `sys.modules` for a name that means different modules to different code."""

    def __getattribute__(self, attribute: str) -> Any:
        # Code that searches all of `sys.modules` for a `__file__` must not cause an import.
        is_search = attribute.startswith("__") and attribute not in ("__spec__", "__path__")
        return getattr(_meant_by(self, may_import=not is_search), attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        setattr(_meant_by(self, may_import=True), attribute, value)


def _meant_by(shared: _Shared, *, may_import: bool) -> ModuleType:
    name = ModuleType.__getattribute__(shared, "__name__")
    if owner := table.asker(name):
        module = owner.modules().get(name)
        return module or (owner.import_name(name) if may_import else ModuleType(name))
    if (module := table.displaced.get(name)) is not None:
        return module
    if name not in table.shown:
        return importlib.import_module(name)
    if not may_import:
        return ModuleType(name)
    raise ImportError(f"a running pipeline has a module {name!r} too; import yours before it runs")


_shared = cache(_Shared)
_NOTHING = FileFinder(os.devnull)
table = _Table()
