"""Groups the server's files into bundles, and reads them to send to cluster nodes."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import msgpack

from ....scheduler.errors import ConfigError
from ...backends.base import PathKind
from ...backends.cache import Cache
from ...backends.onnx.model_file import external_locations
from ...worker.setup import Setup
from .file_cache import Manifest
from .relocation import relocate

_CHUNK_BYTES = 16 << 20
# A larger file beside a stage file is sent only if it is code, or `files` names it.
_SMALL_BYTES = 1 << 20
_CODE_SUFFIXES = (".py", ".so")
_NOT_CODE = ("__pycache__", "node_modules", "site-packages")
# Keeps a stage file in a home folder from sending the whole folder.
_MOST_CODE_FILES = 10_000
_MOST_CODE_BYTES = 256 << 20


class Bundle:
    """Files that are sent together, and keep their relative paths."""

    def __init__(self, kind: PathKind, path: str) -> None:
        cache = Cache()
        self._root, names = _list(kind, path, cache)
        # Stage files as they were at load: a node that joins later must not get an edit.
        self._snapshot: dict[str, bytes] = {}
        self._digests: dict[str, str] = {}
        for name in names:
            file = os.path.join(self._root, name)
            if kind == "code":
                self._snapshot[name] = data = Path(file).read_bytes()
                self._digests[name] = hashlib.sha256(data).hexdigest()
            else:
                self._digests[name] = cache.digest(file)
        self.manifest = msgpack.encode(Manifest(kind, path, self._root, self._digests))

    def can_be_sent(self) -> bool:
        cache = Cache()
        return all(
            name in self._snapshot or cache.is_unchanged(os.path.join(self._root, name), digest)
            for name, digest in self._digests.items()
        )

    def chunks(self) -> Iterator[tuple[str, int, bytes]]:
        """Each piece's file, offset and bytes."""
        for name, expected in self._digests.items():
            if name in self._snapshot:
                yield name, 0, self._snapshot[name]
                continue
            path, digest, offset = os.path.join(self._root, name), hashlib.sha256(), 0
            with open(path, "rb") as file:
                while data := file.read(_CHUNK_BYTES):
                    digest.update(data)
                    yield name, offset, data
                    offset += len(data)
            if digest.hexdigest() != expected:
                raise ConfigError(f"{path} changed while it was sent to a node")


class Bundles:
    """The bundles of one pipeline.

    As on one machine, code and models are fixed at load, and `files` are read at each start.
    """

    def __init__(self) -> None:
        self._fixed: dict[tuple[PathKind, str], Bundle] = {}

    def needed_by(self, setup: Setup) -> list[Bundle]:
        needed: dict[tuple[PathKind, str], Bundle] = {}

        def note(kind: PathKind, path: str) -> str:
            key = kind, path
            if key in self._fixed:
                needed[key] = self._fixed[key]
            # Anything else, such as a device file, must already be on the node.
            elif key not in needed and (os.path.isfile(path) or os.path.isdir(path)):
                try:
                    needed[key] = Bundle(kind, path)
                except OSError as error:
                    raise ConfigError(f"cannot send {path} to the cluster: {error}") from None
                if kind != "data":
                    self._fixed[key] = needed[key]
            return path

        relocate(setup, note)
        return list(needed.values())


def _list(kind: PathKind, path: str, cache: Cache) -> tuple[str, list[str]]:
    """The bundle's folder, and its files from there."""
    if os.path.isdir(path):
        files = _code_in(path) if kind == "code" else _files_in(path, everything=True)
        return path, [os.path.relpath(file, path) for file in files]
    folder, name = os.path.split(path)
    weights = external_locations(path, cache) if kind == "model" else ()
    return folder, [name, *map(os.path.normpath, weights)]


def _code_in(folder: str) -> list[str]:
    files, total = [], 0
    for file in _files_in(folder, everything=False):
        size = os.path.getsize(file)
        if file.endswith(_CODE_SUFFIXES) or (size <= _SMALL_BYTES and os.access(file, os.R_OK)):
            files.append(file)
            total += size
        if len(files) > _MOST_CODE_FILES or total > _MOST_CODE_BYTES:
            raise ConfigError(
                f"the folder {folder} would go to every node, but holds over {_MOST_CODE_FILES} "
                f"files or {_MOST_CODE_BYTES >> 20} MB; give the stage files a folder of their own"
            )
    return files


def _files_in(folder: str, *, everything: bool, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Links are followed, since the Hub's cache is made of them, but not round a loop."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if not everything and (name.startswith(".") or name in _NOT_CODE):
            continue
        if os.path.isfile(path):
            yield path
        elif os.path.isdir(path) and (everything or _may_hold_code(path)):
            yield from _files_in(path, everything=everything, above=(*above, real))


def _may_hold_code(folder: str) -> bool:
    is_environment = os.path.exists(os.path.join(folder, "pyvenv.cfg"))
    return not is_environment and os.access(folder, os.R_OK | os.X_OK)
