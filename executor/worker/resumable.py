"""A call that stays open in a replica between its steps: a generator, or a reader of iterators."""

import hashlib
import threading
from collections.abc import Callable, Generator, Mapping
from contextvars import copy_context
from typing import Any

from msgspec import msgpack

from ...scheduler.errors import InputError
from ...scheduler.machine.messages import Progress
from ..backends.base import Call
from ..backends.current import current_call
from ..tensors.arrays import Data
from ..tensors.packing import Packer, pack_small
from .feeds import Feed
from .guard import Copies, check_unchanged
from .program import Instruction, Result

Results = Mapping[str, Any]
# An element, the final results, an error, or nothing yet.
_Outcome = tuple[Results, bool] | BaseException | None

# How long a reader that is closed may take to end, before its thread is left to itself.
_CLOSE_S = 5.0


class ResumableCall(Call):
    """It is also the `Call` that its backend gets. A reader needs a thread, to wait on."""

    def __init__(
        self,
        instruction: Instruction,
        inputs: dict[str, Any],
        copies: Copies,
        iterated: list[str],
        first: Call,
        announce: Callable[[], object],
    ) -> None:
        super().__init__(instruction.ports, first.deadline)
        module = instruction.step.module
        self.module, self.iterated = module.name, iterated
        outputs = module.signature.outputs.items() if module.signature.yields else ()
        self.streams = {name for name, port in outputs if not port.final}
        self.session, self.may_be_interrupted = first.session, first.may_be_interrupted
        self.ends_session, self.resumes_from = first.ends_session, first.resumes_from
        self._step: Call | None = first
        self._on_cancel: Callable[[], object] | None = None
        self._changed = threading.Condition()
        self._feeds = [Feed(self._changed, self._on_change) for _ in iterated]
        inputs |= dict(zip(iterated, self._feeds, strict=True))
        self._elements = self._produce(instruction, inputs, copies)
        # Its own, so that the context variables of two streams do not mix.
        self._context = copy_context()
        self._context.run(current_call.set, self)
        self._thread: threading.Thread | None = None
        self._outcome: _Outcome = None
        self._announce, self._has_timeout = announce, module.timeout_s is not None
        # What it waited for when its last step ended, until it has announced a change.
        self._wanted: list[int] = []
        self._is_running = self._is_closed = False
        self._digest = None if module.side_effects else hashlib.sha256()

    def cancelled(self) -> bool:
        step = self._step
        return self._is_closed or (step is not None and step.cancelled())

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self._on_cancel = callback
        if step := self._step:
            step.on_cancel(callback)

    def begin(self) -> None:
        if self._has_timeout:
            self._announce()

    def advance(
        self, step: Call, feeds: list[tuple[list[Any], bool]]
    ) -> tuple[Results | None, Progress]:
        """Gives each iterator its elements and whether they end. No results if it needs more."""
        self._step = step
        try:
            if self._on_cancel:
                step.on_cancel(self._on_cancel)
            if self._feeds:
                outcome, wanted = self._advance_on_thread(feeds)
            else:
                outcome, wanted = self._context.run(self._next), []
        finally:
            self._step = None
        if isinstance(outcome, BaseException):
            raise outcome
        progress = Progress(False, [feed.read for feed in self._feeds], wanted, b"")
        if outcome is None:
            return None, progress
        results, progress.has_ended = outcome
        progress.checkpoint, progress.cache_bytes = self.checkpoint, self.cache_bytes
        return results, progress

    def note_element(self, outputs: list[tuple[Result, Data | None]]) -> bytes:
        """Returns the digest of all elements so far, by which a second run is compared."""
        for result, data in outputs:
            if isinstance(data, list):
                raise InputError(
                    f"it yielded a sequence as {result.label}, and streams do not nest"
                )
            if self._digest and data is None:
                self._digest.update(b"absent")
            elif self._digest and data is not None and (inline := pack_small(data)):
                self._digest.update(msgpack.encode(inline))
            elif self._digest and data is not None:
                Packer(data, result.type.dtype).digest_into(self._digest.update)
        return self._digest.digest() if self._digest else b""

    def close(self) -> None:
        with self._changed:
            self._is_closed, self._wanted = True, []
            for feed in self._feeds:
                feed.push((), closes=True)
            self._changed.notify_all()
        if self._thread:
            self._thread.join(_CLOSE_S)
        else:
            self._context.run(self._elements.close)
        self._outcome = None

    def _produce(
        self, instruction: Instruction, inputs: dict[str, Any], copies: Copies
    ) -> Generator[Results, None, Results]:
        module = instruction.step.module
        returned: Any = instruction.instance.run(inputs, self)
        if not module.signature.yields:
            check_unchanged(copies)
            return dict(returned)
        finals = {name for name, port in module.signature.outputs.items() if port.final}
        last: Results | None = None
        try:
            for results in returned:
                if last is not None:
                    raise InputError("it yielded more after its final outputs")
                if results and finals.issuperset(results):
                    last = results
                else:
                    yield results
        finally:
            if close := getattr(returned, "close", None):
                close()
        check_unchanged(copies)
        return last or {}

    def _next(self) -> _Outcome:
        try:
            return next(self._elements), False
        except StopIteration as end:
            return end.value, True
        except BaseException as error:
            return error

    def _advance_on_thread(self, feeds: list[tuple[list[Any], bool]]) -> tuple[_Outcome, list[int]]:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._context.run, args=(self._serve,), daemon=True
            )
            self._thread.start()
        with self._changed:
            self._wanted = []
            for feed, (elements, ends) in zip(self._feeds, feeds, strict=True):
                feed.push(elements, ends=ends)
            # A reader in the background may have yielded since the last step.
            self._is_running = self._outcome is None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._outcome or any(f.is_starved for f in self._feeds))
            outcome, self._outcome = self._outcome, None
            self._wanted = [] if outcome else self._starved()
            return outcome, self._wanted

    def _starved(self) -> list[int]:
        return [at for at, feed in enumerate(self._feeds) if feed.is_starved]

    def _on_change(self) -> None:
        """A reader may get on between steps: on a timeout, or in another task or thread."""
        self._changed.notify_all()
        if self._wanted and (self._outcome or not set(self._starved()) <= set(self._wanted)):
            self._wanted = []
            self._announce()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_running or self._is_closed)
                if self._is_closed:
                    break
            outcome = self._next()
            with self._changed:
                self._outcome, self._is_running = outcome, False
                self._on_change()
            del outcome
        self._elements.close()
