"""The compile cache's storage: folders and small notes, by key, within a size limit.

A fault in the cache never fails a load. An entry appears atomically, by one rename. One that does
not match its manifest counts as missing, and if the folder is read-only the work is just done
again. Removing an entry never harms a process that has it mapped.
"""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ...scheduler.errors import ConfigError

T = TypeVar("T")

DEFAULT_LIMIT_MB = 10240
# Hashing less than this is as quick as looking the hash up.
_SMALL_FILE_BYTES = 1 << 20
# A file can change again within its timestamp's resolution, which is this coarse on some systems.
_SETTLED_NS = 2 * 10**9
_ABANDONED_S = 3600
_MANIFEST = "manifest"
_SCRATCH = "scratch-"


def key_of(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts, order="deterministic")).hexdigest()


class Cache:
    """The compile cache on disk, which processes share."""

    def __init__(self, spare_folder: str | None = None) -> None:
        """`spare_folder` is used if the usual folder cannot be written to."""
        self._spare_folders = [spare_folder] if spare_folder else []
        self.limit_bytes = _limit_bytes()
        # So that one load hashes a file once, even where no note can be written.
        self._remembered: dict[str, Any] = {}

    @cached_property
    def _roots(self) -> list[Path]:
        folders = [usual_folder(), *self._spare_folders]
        return [Path(folder).absolute() / "compiled" for folder in folders]

    def find(self, key: str) -> Path | None:
        """The entry's folder, if it is there and matches its manifest."""
        for root in self._roots:
            if _is_intact(entry := root / key):
                with suppress(OSError):
                    os.utime(entry)
                return entry
        return None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder, inside the cache if that can be written to."""
        folder = self._new_folder() or Path(tempfile.mkdtemp(prefix="stagewise-"))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def is_writable(self) -> bool:
        if folder := self._new_folder():
            shutil.rmtree(folder, ignore_errors=True)
        return folder is not None

    def publish(self, key: str, scratch: Path) -> None:
        """Makes a scratch folder the entry for `key`, unless another process was quicker."""
        root = scratch.parent
        if root not in self._roots:
            return
        with suppress(OSError):
            files = {str(file.relative_to(scratch)): _seal(file) for file in _files_in(scratch)}
            _write_checked(scratch / _MANIFEST, files)
            entry = root / key
            if os.path.lexists(entry) and not _is_intact(entry):
                _remove(entry)
            scratch.rename(entry)
        self._evict(root)

    def discard(self, key: str) -> None:
        for root in self._roots:
            _remove(root / key)

    def recall(self, key: str, kind: type[T]) -> T | None:
        for root in self._roots:
            path = root / f"{key}.note"
            if (value := _read_checked(path, kind)) is not None:
                with suppress(OSError):
                    os.utime(path)
                return value
        return None

    def note(self, key: str, value: object) -> None:
        if folder := self._new_folder():
            with suppress(OSError):
                _write_checked(folder / "note", value)
                (folder / "note").replace(folder.parent / f"{key}.note")
            shutil.rmtree(folder, ignore_errors=True)
            self._evict(folder.parent)

    def remember(self, key: str, kind: type[T], compute: Callable[[], T]) -> T:
        value: T | None = (
            self._remembered[key] if key in self._remembered else self.recall(key, kind)
        )
        if value is None:
            value = compute()
            self.note(key, value)
        self._remembered[key] = value
        return value

    def digest(self, path: str) -> str:
        """The hash of a file's content. A large file is read again only once it has changed."""
        status = os.stat(path)
        if status.st_size < _SMALL_FILE_BYTES or time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
            return _hash_file(path)
        key = key_of("digest", os.path.realpath(path), _stamp(status))
        return self.remember(key, str, lambda: _hash_file(path))

    def is_unchanged(self, path: str, digest: str) -> bool:
        """False also if the file cannot be read."""
        try:
            return self.digest(path) == digest
        except OSError:
            return False

    def _new_folder(self) -> Path | None:
        for root in self._roots if self.limit_bytes else ():
            with suppress(OSError):
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                return Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=root))
        return None

    def _evict(self, root: Path) -> None:
        """Removes the least recently used entries, and what killed processes left behind."""
        entries = []
        with suppress(OSError):
            for path in root.iterdir():
                with suppress(OSError):
                    used = path.stat().st_mtime
                    if not path.name.startswith(_SCRATCH):
                        entries.append((used, size_of(path), path))
                    elif time.time() - used > _ABANDONED_S:
                        _remove(path)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit_bytes:
                _remove(path)


def size_of(path: Path) -> int:
    files = _files_in(path) if path.is_dir() else [path]
    # The least that a file takes up on disk.
    return sum(max(file.stat().st_size, 4096) for file in files)


def usual_folder() -> str:
    if folder := os.environ.get("STAGEWISE_CACHE_DIR"):
        return os.path.expanduser(folder)
    import platformdirs

    return platformdirs.user_cache_dir("stagewise")


def _files_in(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _limit_bytes() -> int:
    text = os.environ.get("STAGEWISE_CACHE_MAX_MB") or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise ConfigError(f"STAGEWISE_CACHE_MAX_MB must be a whole number, not {text!r}")
    return int(text) << 20


def _stamp(status: os.stat_result) -> str:
    """Changes whenever the file does: unlike the time of modification, ctime cannot be set back."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(path: Path) -> tuple[str, str]:
    with open(path, "rb") as file:
        # Otherwise a power cut could leave the stamp without the data.
        os.fsync(file.fileno())
    return _stamp(path.stat()), _hash_file(path)


def _is_intact(entry: Path) -> bool:
    files = _read_checked(entry / _MANIFEST, dict[str, tuple[str, str]])
    try:
        return files is not None and all(
            _stamp((entry / name).stat()) == stamp or _hash_file(entry / name) == digest
            for name, (stamp, digest) in files.items()
        )
    except OSError:
        return False


def _write_checked(path: Path, value: object) -> None:
    text = msgspec.json.encode(value)
    path.write_bytes(hashlib.sha256(text).hexdigest().encode() + b"\n" + text)


def _read_checked(path: Path, kind: type[T]) -> T | None:
    with suppress(OSError, msgspec.DecodeError):
        digest, _, text = path.read_bytes().partition(b"\n")
        if digest == hashlib.sha256(text).hexdigest().encode():
            return msgspec.json.decode(text, type=kind)
    return None


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
