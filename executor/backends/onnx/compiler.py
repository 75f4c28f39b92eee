"""Opens ONNX sessions, through the compile cache where that is faster.

A cached model is already optimised and its weights are already packed for this CPU's kernels, so an
ONNX session only maps them, and every replica shares the same pages.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ....scheduler.errors import ConfigError
from ....scheduler.signature import Signature
from ...tensors.arrays import Array
from ..cache import Cache, key_of, size_of
from . import engines, runtime
from .model_file import SMALL_MODEL_BYTES, ModelFile
from .ports import read_signature
from .runtime import OnnxSession
from .settings import Settings

if TYPE_CHECKING:
    from onnx import ModelProto

# Raise it when the same model would be cached differently: its signature, or a fused graph.
_FORMAT = 4
_MODEL = "model.onnx"
# A user who sets one of these wants the optimiser to run on the original.
_OPTIMIZER_ENTRIES = (
    "ep.",
    "session.disable_prepacking",
    "session.load_model_format",
    "session.optimized_model",
    "session.save_",
)
SPIN_DURING_A_CALL = {"session.intra_op.allow_spinning": "1", "session.force_spinning_stop": "1"}

# Opens an ONNX session on the original files, and saves the optimised model if given a path.
Build = Callable[[Path | None], OnnxSession]


class Compiler:
    """Opens ONNX sessions with one set of options, and fills the compile cache."""

    def __init__(self, settings: Settings, threads: int, cache: Cache) -> None:
        runtime.check_providers(settings)
        self.cache = cache
        self.settings = settings
        self._threads = threads
        self._can_save = (
            # Other providers compile the graph into a form that cannot be saved.
            settings.is_on_cpu
            # Constants that a custom operator computed would stay cached after its code changed.
            and not settings.libraries
            and "optimized_model_filepath" not in settings.attributes
            and not any(key.startswith(_OPTIMIZER_ENTRIES) for key in settings.entries)
        )

    def signature(self, file: ModelFile) -> Signature:
        """Also fills the cache, so that replicas find the model ready."""
        if file.size < SMALL_MODEL_BYTES or self.settings.libraries:
            return read_signature(self.open(file), file)
        key = self._key("signature", file.digest)
        signature = self.cache.recall(key, Signature)
        # Opening checks that the device exists, and caches the model again if it was evicted.
        session = self.open(file)
        if signature is None:
            signature = read_signature(session, file)
            file.check_unchanged(self.cache)
            self.cache.note(key, signature)
        return signature

    def open(self, file: ModelFile) -> OnnxSession:
        if (file.size < SMALL_MODEL_BYTES or file.ort_format) and not self.settings.converts:
            return self._open_original(file, None)
        return self.cached(file.digest, file.size, lambda path: self._open_original(file, path))

    def open_with(self, file: ModelFile, params: Mapping[str, Array], module: str) -> OnnxSession:
        """Opens the original model, since optimisation folds initializers into each other.

        It computes on the padding again, since skipping that was checked with the file's weights.
        """
        from . import protos

        file = file.original.readable(self.cache, keep=True)
        model = file.read()
        file.check_unchanged(self.cache)
        protos.replace_initializers(model, params, module)
        if self.settings.converts:
            return self._convert(model, None)
        if not file.locations:
            return self.open_draft(model.SerializeToString())
        with self.cache.scratch() as folder:
            return self.open_draft(protos.write(model, folder))

    def open_draft(self, model: Path | bytes, save_to: Path | None = None) -> OnnxSession:
        return runtime.open_session(model, self.settings, self._threads, save_to=save_to)

    def cached(self, digest: str, size: int, build: Build) -> OnnxSession:
        """The ONNX session that `build` makes. `digest` must cover all that `build` reads."""
        if not self._can_save or size > self.cache.limit_bytes:
            return build(None)
        key = self._key("model", digest)
        if session := self._open_entry(key):
            return session
        # Tried again the next day, or with another limit: the disk may only have been full.
        hopeless = key_of("not cached", key, self.cache.limit_bytes, date.today())
        if self.cache.recall(hopeless, bool) or not self.cache.is_writable():
            return build(None)
        self._fill(key, build)
        if session := self._open_entry(key):
            return session
        # If the model itself is broken, this raises the error.
        session = build(None)
        self.cache.note(hopeless, True)
        return session

    def reopen(self, digest: str, threads: int) -> OnnxSession | None:
        """Opens a second ONNX session on a cached model, to use cores that are idle."""
        if not self._can_save or "intra_op_num_threads" in self.settings.attributes:
            return None
        settings = replace(self.settings, entries=SPIN_DURING_A_CALL | self.settings.entries)
        wider = Compiler(settings, threads, self.cache)
        return wider._open_entry(self._key("model", digest))

    def _key(self, what: str, digest: str) -> str:
        builds = runtime.machine(), engines.version_of(self.settings)
        return key_of(what, _FORMAT, digest, self.settings, builds)

    def _convert(self, model: "ModelProto", save_to: Path | None) -> OnnxSession:
        with self.cache.scratch() as folder:
            return engines.convert(model, folder, self.settings, self._threads, save_to)

    def _fill(self, key: str, build: Build) -> None:
        with suppress(ConfigError, OSError), self.cache.scratch() as folder:
            build(folder / _MODEL)
            if size_of(folder) <= self.cache.limit_bytes:
                self.cache.publish(key, folder)

    def _open_entry(self, key: str) -> OnnxSession | None:
        if entry := self.cache.find(key):
            try:
                return engines.open_saved(entry / _MODEL, self.settings, self._threads)
            except ConfigError:
                self.cache.discard(key)
        return None

    def _open_original(self, file: ModelFile, save_to: Path | None) -> OnnxSession:
        file = file.readable(self.cache, keep=save_to is None)
        try:
            session = self._open_files(file, save_to)
        except ConfigError as error:
            if not file.ort_format:
                file.read()  # Gives a clearer message for a corrupt file.
            failure = "cannot convert" if self.settings.converts else "ONNX Runtime cannot load"
            raise ConfigError(f"{failure} {file.path}: {error}") from None
        # Otherwise an edited file would be cached under its old key.
        file.check_unchanged(self.cache)
        return session

    def _open_files(self, file: ModelFile, save_to: Path | None) -> OnnxSession:
        if self.settings.converts:
            return self._convert(file.read(), save_to)
        try:
            if not file.packing:
                return runtime.open_session(
                    file.data or file.source,
                    self.settings,
                    self._threads,
                    ort_format=file.ort_format,
                    save_to=save_to,
                )
        except ConfigError:
            # ONNX Runtime follows only some links to external data, depending on its version.
            if not (file.locations and os.path.islink(file.source)):
                raise
        from . import protos

        with self.cache.scratch() as folder:
            return self.open_draft(protos.write(file.read(), folder), save_to)
