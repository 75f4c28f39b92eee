"""A short-lived child process that answers questions, so that users' code runs outside of ours."""

import os
import socket
from collections.abc import Callable, Iterator
from math import inf
from time import monotonic
from typing import Any, Generic, NoReturn, Self, TypeVar

from ...scheduler.graph import Worker
from .child import Child
from .framing import READ_BYTES, BadFrame, FrameReader, frame
from .threads import check_wanted

A = TypeVar("A")

# A child of the helper may keep its socket open, so check this often that the helper is alive.
_POLL_S = 0.1


class HelperLost(Exception):
    """The helper gave no full answer. The text completes "the process ..."."""


class HelperDied(HelperLost):
    """The helper's process ended by itself. The text says how."""


class Helper(Generic[A]):
    """The parent's side. The process starts at the first question, and again after it was lost."""

    def __init__(self, main: Callable[[socket.socket], None], answers: Any, worker: Worker) -> None:
        self._main = main
        self._answers = answers
        self._worker = worker
        self._child: Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def ask(self, question: object, seconds: float = inf) -> Iterator[A]:
        """The answers as they come, for `seconds` after the first."""
        check_wanted()
        try:
            child = self._child = self._child or Child(self._main, self._worker)
        except OSError as error:
            raise HelperLost(f"could not be created ({error})") from None
        cause = None
        try:
            yield from self._converse(child, question, seconds)
            cause = f"ran out of its {seconds:g} s"
        except BadFrame as error:
            yield from error.before
            cause = f"gave an answer that does not decode ({error})"
        except (EOFError, OSError):
            pass
        ending = self._close()
        raise HelperLost(cause) if cause else HelperDied(ending)

    def _converse(self, child: Child, question: object, seconds: float) -> Iterator[A]:
        reader: FrameReader[A] = FrameReader(self._answers)
        child.socket.settimeout(None)
        child.socket.sendall(frame(question))
        child.socket.settimeout(_POLL_S)
        end = inf
        while monotonic() < end:
            check_wanted()
            try:
                data = child.socket.recv(READ_BYTES)
            except TimeoutError:
                if not child.has_exited():
                    continue
                data = b""
            if not data:
                raise EOFError
            end = min(end, monotonic() + seconds)
            yield from reader.feed(data)

    def _close(self) -> str:
        child, self._child = self._child, None
        return child.close() if child else ""


def serve_questions(
    channel: socket.socket, questions: Any, answer: Callable[[Any, Callable[[Any], None]], None]
) -> NoReturn:
    """The child's side. `answer` gets a question, and a function that sends an answer."""
    own_pid = os.getpid()

    def send(message: object) -> None:
        if os.getpid() != own_pid:
            os._exit(0)  # A module forked, and only one of us may answer.
        channel.sendall(frame(message))

    reader: FrameReader[Any] = FrameReader(questions)
    try:
        while data := channel.recv(READ_BYTES):
            for question in reader.feed(data):
                answer(question, send)
    finally:
        # Without waiting for threads that a module left running.
        os._exit(1)
