"""The planner's side of the probe. Whatever goes wrong there costs speed, and is no error."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from math import inf
from time import monotonic
from typing import Self

import msgspec

from ...scheduler.graph import Module, Worker
from ..drivers.child import environment_for
from ..system.framing import READ_BYTES, FrameReader, frame
from ..system.import_path import inherited_path
from .messages import Answer, Fuse, Fused, Question

# A child of the probe may hold its socket open, so silence does not show that it lives.
_LIVENESS_INTERVAL_S = 0.1
_STANDARD_ERROR = 2


class ProbeLost(Exception):
    """The probe gave no full answer. The text completes "the probe ..."."""


def fuse_here(modules: Sequence[Module], outputs: Sequence[str], folder: str) -> Module | str:
    """The fused module, or why there is none."""
    from ..backends.fusion import NotFusable, fuse

    try:
        return fuse(modules, outputs, folder)
    except NotFusable as refusal:
        return refusal.reason
    except Exception as error:
        return f"fusing them raised {type(error).__name__}: {error}"


class Probe:
    """Its process starts at the first question, and again after it was lost."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def fuse(self, modules: Sequence[Module], outputs: Sequence[str], folder: str) -> Module | str:
        try:
            answer = next(self.ask(Fuse(list(modules), list(outputs), folder), inf))
        except ProbeLost as loss:
            return f"the process that fused them {loss}"
        assert isinstance(answer, Fused)
        return answer.module

    def ask(self, question: Question, seconds: float) -> Iterator[Answer]:
        """The answers as they come, for `seconds` after the first."""
        reader: FrameReader[Answer] = FrameReader(Answer)
        end = inf
        try:
            process = self._process or self._start()
            self._channel.settimeout(None)
            self._channel.sendall(frame(question))
            self._channel.settimeout(_LIVENESS_INTERVAL_S)
            while monotonic() < end:
                try:
                    data = self._channel.recv(READ_BYTES)
                except TimeoutError:
                    if process.poll() is None:
                        continue
                    data = b""
                if not data:
                    raise EOFError
                end = min(end, monotonic() + seconds)
                yield from reader.feed(data)
            cause = f"ran out of its {seconds:g} s"
        except (EOFError, OSError, msgspec.DecodeError):
            cause = "died" if self._process else "could not start"
        self._stop()
        raise ProbeLost(cause)

    def _start(self) -> "subprocess.Popen[bytes]":
        paths = os.pathsep.join(map(os.path.abspath, inherited_path()))
        with ExitStack() as theirs:
            self._channel, channel = socket.socketpair()
            self._cleanup.enter_context(self._channel)
            theirs.enter_context(channel)
            lifeline, our_end = os.pipe()
            self._cleanup.callback(os.close, our_end)
            theirs.callback(os.close, lifeline)
            descriptors = channel.fileno(), lifeline
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=descriptors,
                env=environment_for(Worker(threads=1, env={"PYTHONPATH": paths})),
                start_new_session=True,
            )
        return self._process

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._cleanup.close()
