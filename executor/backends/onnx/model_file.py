"""A model on disk: its files, their hash, and clear errors if they cannot be read."""

import hashlib
import os
import shutil
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, msgpack
from msgspec.structs import replace

from ....scheduler.errors import ConfigError
from ...system.files import changed_since_load
from ..cache import Cache, key_of

if TYPE_CHECKING:
    from onnx import ModelProto

# A smaller model loads faster than a cache lookup.
SMALL_MODEL_BYTES = 1 << 20

# The key under which a tensor names its external file. A model without these bytes has none.
_LOCATION = b"location"
# The model's file name in a cache entry that holds a copy. Its external data lies beside it.
_COPY = "files/.original"
_MISTAKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<!doctype html": "is a web page; download the raw file instead",
    b"<html": "is a web page; download the raw file instead",
}


class Packing(Struct, frozen=True):
    """How to rewrite a model so that it skips padded positions."""

    mask: str
    # The other inputs that have its rows and positions.
    masked: tuple[str, ...]
    # The numbers of the ONNX nodes that skip the padding, each with those of its packed inputs.
    nodes: tuple[tuple[int, tuple[int, ...]], ...]
    format: int


class ModelFile(Struct, frozen=True):
    """Identifies the files of one ONNX model, as they were at load."""

    path: str
    ort_format: bool
    # The content of a small model with no other files, so that it outlives an edit of the file.
    data: bytes | None
    # Its external data files, as the model names them.
    locations: tuple[str, ...]
    # The hash and the size cover all its files.
    size: int
    files_digest: str
    # Where to read it instead of `path`.
    copy: str | None = None
    # How `read` rewrites the graph.
    packing: Packing | None = None

    @property
    def digest(self) -> str:
        """Covers all that `read` gives."""
        return key_of(self.files_digest, self.packing) if self.packing else self.files_digest

    def packed(self, packing: Packing) -> "ModelFile":
        return replace(self, packing=packing)

    @property
    def original(self) -> "ModelFile":
        """The model as its files have it."""
        return replace(self, packing=None)

    @property
    def source(self) -> str:
        return self.copy or self.path

    @staticmethod
    def at(path: str, cache: Cache) -> "ModelFile":
        ort_format = check_file(path)[4:8] == b"ORTM"
        size = os.path.getsize(path)
        if size < SMALL_MODEL_BYTES:
            data = Path(path).read_bytes()
            if ort_format or _LOCATION not in data:
                return ModelFile(path, ort_format, data, (), size, hashlib.sha256(data).hexdigest())
        digests = [cache.digest(path)]
        locations = () if ort_format else _locations(path, digests[0], cache)
        for location in locations:
            weights = _find_weights(path, location)
            digests.append(cache.digest(weights))
            size += os.path.getsize(weights)
        return ModelFile(path, ort_format, None, locations, size, key_of(digests))

    def snapshot(self) -> bytes:
        return msgpack.encode(self)

    @staticmethod
    def from_snapshot(snapshot: bytes, path: str) -> "ModelFile":
        """The model as it was at load, even if `path` has changed or is on another machine."""
        return replace(msgpack.decode(snapshot, type=ModelFile), path=path)

    def readable(self, cache: Cache, *, keep: bool) -> "ModelFile":
        """The model as it was at load: the cache's copy, or else the original if it is unchanged.

        `keep` makes the copy, for an ONNX session that will serve from these files. A restarted
        replica will need them, and ONNX Runtime maps external data, so it would see an edit.
        """
        if self.data is not None:
            return self
        key = key_of("original", self.files_digest)
        if not (entry := cache.find(key)):
            self.check_unchanged(cache)
            if keep and self.size <= cache.limit_bytes and cache.is_writable():
                self._copy_into(cache, key)
                entry = cache.find(key)
        return replace(self, copy=str(entry / _COPY)) if entry else self

    def check_unchanged(self, cache: Cache) -> None:
        if self.data is not None or self.copy:
            return
        with suppress(ConfigError, OSError):
            if ModelFile.at(self.path, cache).files_digest == self.files_digest:
                return
        raise ConfigError(changed_since_load(self.path))

    def _copy_into(self, cache: Cache, key: str) -> None:
        with suppress(OSError), cache.scratch() as folder:
            model = folder / _COPY
            copies = {self.path: model}
            for name in self.locations:
                copies[os.path.join(os.path.dirname(self.path), name)] = model.parent / name
            for original, copy in copies.items():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(original, copy)
            self.check_unchanged(cache)
            cache.publish(key, folder)

    def read(self) -> "ModelProto":
        """The graph and its inline weights. External tensors name their files by absolute path."""
        from . import protos

        model = protos.parse(self.source, self.data, self.path)
        for entry in protos.location_entries(model):
            entry.value = os.path.join(os.path.dirname(self.source), entry.value)
        if self.packing:
            from .padding.rewrite import skip_padding

            return skip_padding(model, self.packing)
        return model


def check_file(path: str, label: str = "model") -> bytes:
    """Checks for the common mistakes, and returns the file's first bytes."""
    if not os.path.isfile(path):
        if not os.path.exists(path):
            raise ConfigError(f"{label} {path} does not exist")
        models = sorted(file.name for file in Path(path).glob("*.onnx"))
        hint = f"; it is a folder that holds: {', '.join(models)}" if models else ""
        raise ConfigError(f"{label} {path} is not a file{hint}")
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(64)
    except OSError as error:
        raise ConfigError(f"cannot read {label} {path}: {error.strerror}") from None
    if not head:
        raise ConfigError(f"{label} {path} is empty")
    for start, mistake in _MISTAKES.items():
        if head.lower().startswith(start):
            raise ConfigError(f"{label} {path} {mistake}")
    return head


def external_locations(path: str, cache: Cache) -> tuple[str, ...]:
    """The files that the model keeps its weights in, whether or not they are there."""
    return () if check_file(path)[4:8] == b"ORTM" else _locations(path, cache.digest(path), cache)


def _locations(path: str, digest: str, cache: Cache) -> tuple[str, ...]:
    def read() -> list[str]:
        with open(path, "rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            if data.find(_LOCATION) < 0:
                return []
        from . import protos

        return sorted({entry.value for entry in protos.location_entries(protos.parse(path))})

    locations = cache.remember(key_of("locations", digest), list[str], read)
    for location in locations:
        if os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == "..":
            raise ConfigError(f"model {path} names external data outside its folder: {location!r}")
    return tuple(locations)


def _find_weights(model: str, location: str) -> str:
    folder = os.path.dirname(model)
    path = os.path.join(folder, location)
    check_file(path, f"external data of {os.path.basename(model)}:")
    # Links are followed only if the model is a link too, as in the Hub's cache. Otherwise a
    # downloaded archive could read any file as weights, which ONNX Runtime also refuses.
    if not os.path.islink(model) and not Path(path).resolve().is_relative_to(
        Path(folder).resolve()
    ):
        raise ConfigError(f"external data {path} is a link to a file outside the model's folder")
    return path
