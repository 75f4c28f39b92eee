"""Asks backends for their modules' signatures, in this process or in a short-lived one."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Pipe
from typing import Self

import msgspec
from msgspec.structs import replace

from ...scheduler.errors import ConfigError
from ...scheduler.graph import ModuleSpec, Worker
from ...scheduler.signature import Signature
from ..backends import registry
from ..backends.base import Resources
from ..system.import_path import inherited_path

# A signature, or what went wrong.
Answer = Signature | str

# A child of the inspector may hold its socket open, so silence does not show that it lives.
_LIVENESS_INTERVAL_S = 0.2


class Question(msgspec.Struct, frozen=True):
    spec: ModuleSpec
    device: str


def inspect_all(modules: Sequence[tuple[ModuleSpec, Worker]], *, isolated: bool) -> list[Answer]:
    """An answer for each module. If `isolated`, no user code runs in this process."""
    keys = []
    by_env: dict[tuple[tuple[str, str], ...], dict[bytes, Question]] = {}
    for spec, worker in modules:
        env = tuple(sorted(worker.env.items())) if isolated else ()
        key = msgspec.msgpack.encode((replace(spec, name=""), worker.device, env))
        by_env.setdefault(env, {}).setdefault(key, Question(spec, worker.device))
        keys.append(key)
    answers: dict[bytes, Answer] = {}
    for env, questions in by_env.items():
        with _Inspector(dict(env)) as inspector:
            ask = inspector.ask if isolated else answer
            answers.update((key, ask(question)) for key, question in questions.items())
    return [answers[key] for key in keys]


def answer(question: Question) -> Answer:
    try:
        backend = registry.find_backend(question.spec.kind)
        return backend.inspect(question.spec, Resources(device=question.device))
    except (Exception, SystemExit) as error:
        return describe_failure(error)


def describe_failure(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        text = f"it called sys.exit({error.code!r}) while it was loaded"
    else:
        text = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
    return text.encode(errors="backslashreplace").decode()


class _Inspector:
    """A process that answers questions. It starts when asked, and again after a crash."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def ask(self, question: Question) -> Answer:
        try:
            process = self._process or self._start()
        except OSError as error:
            return f"no process could be started to load it: {error.strerror}"
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(question))
            while not self._connection.poll(_LIVENESS_INTERVAL_S):
                if process.poll() is not None:
                    raise EOFError
            reply: Answer = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Answer)
            return reply
        except msgspec.DecodeError as error:
            self._stop()
            return f"its backend gave no valid signature: {error}"
        except (EOFError, OSError):
            self._stop()
            return f"the process that was loading it {_describe_exit(process.returncode)}"

    def _start(self) -> "subprocess.Popen[bytes]":
        env = {**os.environ, **self._env}
        paths = [self._env.get("PYTHONPATH"), *map(os.path.abspath, inherited_path())]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    f"{__package__}.inspector",
                    f"{theirs.fileno()}",
                ],
                stdin=subprocess.DEVNULL,
                # Standard output is for results.
                stdout=2,
                env=env,
                pass_fds=[theirs.fileno()],
            )
        return self._process

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
