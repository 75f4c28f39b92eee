"""Holds Ctrl-C back while the main thread is in the middle of the executor's bookkeeping.

A KeyboardInterrupt there would leave a request half accepted, and in a notebook the pipeline is
used again afterwards.
"""

# The wrappers in `signal` convert to and from enums, which costs more than all the rest.
import _signal  # type: ignore[import-not-found]
import os
import threading

_main_thread = threading.main_thread().ident


def _note_new_main_thread() -> None:
    global _main_thread
    _main_thread = threading.get_ident()


os.register_at_fork(after_in_child=_note_new_main_thread)


class Uninterrupted:
    __slots__ = ("_is_holding", "_was_interrupted")

    def __enter__(self) -> None:
        self._was_interrupted = False
        self._is_holding = (
            threading.get_ident() == _main_thread
            and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
        )
        if self._is_holding:
            _signal.signal(_signal.SIGINT, self._note)

    def __exit__(self, *_: object) -> None:
        if self._is_holding:
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)
            if self._was_interrupted:
                raise KeyboardInterrupt

    def _note(self, *_: object) -> None:
        self._was_interrupted = True
