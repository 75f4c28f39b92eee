"""Holds signal handlers back while the main thread is in the middle of the executor's bookkeeping.

A KeyboardInterrupt there would leave a request half accepted or a report unheard, and in a
notebook the pipeline is used again afterwards. Handlers of SIGTERM and SIGALRM often raise too.
"""

# The wrappers in `signal` convert to and from enums, which costs more than all the rest.
import _signal  # type: ignore[import-not-found]
import os
import threading
from collections.abc import Callable
from types import FrameType

_HELD = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM)
_main_thread = threading.main_thread().ident


def _note_new_main_thread() -> None:
    global _main_thread
    _main_thread = threading.get_ident()


os.register_at_fork(after_in_child=_note_new_main_thread)


class Uninterrupted:
    __slots__ = ("_caught", "_handlers")

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._caught: tuple[tuple[int, FrameType | None], ...] = ()
        if threading.get_ident() != _main_thread:
            return
        try:
            for number in _HELD:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._note)
        except BaseException:
            # From a handler that was not held yet.
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        except BaseException:
            # From a handler that was restored already.
            self._restore()
            raise
        for number, frame in self._caught:
            self._handlers[number](number, frame)

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._caught += ((number, frame),)
