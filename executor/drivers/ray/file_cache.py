"""A cluster node's cache of the file bundles that it was sent, named by content.

A bundle appears atomically, by one rename. A replica holds a shared lock on those that it uses, and
one that nobody has used for a week is removed when another arrives.
"""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, msgpack

from ...backends.base import PathKind
from ...backends.cache import Cache, key_of, usual_folder

_UNUSED_S = 7 * 24 * 3600
_ARRIVING = "arriving-"
# Long enough for a new workspace to have been locked.
_ABANDONED_S = 60


class Manifest(Struct, frozen=True):
    """Lists the files of a bundle, with their hashes."""

    kind: PathKind
    # On the server: the path that the pipeline names, and the folder that `digests` start from.
    path: str
    root: str
    digests: dict[str, str]


class FileCache:
    """Receives bundles on a cluster node, and finds them again."""

    def __init__(self) -> None:
        self._folder = Path(usual_folder()).absolute() / "shipped"
        self._local_paths: dict[tuple[PathKind, str], str] = {}
        self._arriving: Path | None = None

    def find(self, kind: PathKind, path: str) -> str:
        return self._local_paths.get((kind, path), path)

    def look_for(self, message: bytes) -> bool:
        """Whether this node has the bundle. If not, `receive` and `seal` bring it."""
        manifest = msgpack.decode(message, type=Manifest)
        if _is_already_here(manifest):
            self._local_paths[manifest.kind, manifest.path] = manifest.path
            return True
        return self._use(manifest)

    def receive(self, name: str, offset: int, data: bytes) -> None:
        with open(self._create(name), "r+b") as file:
            file.seek(offset)
            file.write(data)

    def seal(self, message: bytes) -> None:
        manifest = msgpack.decode(message, type=Manifest)
        for name in manifest.digests:
            with open(self._create(name), "rb") as file:
                os.fsync(file.fileno())
        arrived, self._arriving = self._workspace(), None
        try:
            arrived.rename(self._entry(manifest))
        except OSError:
            # Another server may have been quicker.
            shutil.rmtree(arrived)
        if not self._use(manifest):
            raise OSError(f"{self._entry(manifest)} is in the way")

    def _workspace(self) -> Path:
        if self._arriving is None:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._evict()
            self._arriving = Path(tempfile.mkdtemp(prefix=_ARRIVING, dir=self._folder))
            _hold(self._arriving)
        return self._arriving

    def _create(self, name: str) -> Path:
        path = self._workspace() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    def _entry(self, manifest: Manifest) -> Path:
        return self._folder / key_of(manifest.digests)

    def _use(self, manifest: Manifest) -> bool:
        entry = self._entry(manifest)
        try:
            _hold(entry)
            os.utime(entry)
        except OSError:
            return False
        if not all((entry / name).is_file() for name in manifest.digests):
            shutil.rmtree(entry, ignore_errors=True)
            return False
        local_path = entry / os.path.relpath(manifest.path, manifest.root)
        self._local_paths[manifest.kind, manifest.path] = str(local_path)
        return True

    def _evict(self) -> None:
        for entry in self._folder.iterdir():
            with suppress(OSError):
                limit = _ABANDONED_S if entry.name.startswith(_ARRIVING) else _UNUSED_S
                if time.time() - entry.stat().st_mtime > limit:
                    descriptor = os.open(entry, os.O_RDONLY)
                    try:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(entry)
                    finally:
                        os.close(descriptor)


def _hold(folder: Path) -> None:
    """Keeps it from being evicted, until this process ends."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def _is_already_here(manifest: Manifest) -> bool:
    """Whether the node has the same files at the same paths: a shared disk, or the same image."""
    cache = Cache()
    return os.path.exists(manifest.path) and all(
        cache.is_unchanged(os.path.join(manifest.root, name), digest)
        for name, digest in manifest.digests.items()
    )
