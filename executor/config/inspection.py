"""Asks backends for their modules' signatures, in this process or in a short-lived one."""

import socket
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from ...scheduler.errors import ConfigError
from ...scheduler.graph import ModuleSpec, Worker
from ...scheduler.signature import Signature
from ..backends import registry
from ..backends.base import Resources
from ..system.helper import Helper, HelperLost, serve_questions

# A signature, or what went wrong.
Answer = Signature | str


class Question(msgspec.Struct, frozen=True):
    """Asks for one module's signature."""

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
        with Helper[Answer](serve, Answer, Worker(env=dict(env))) as inspector:
            ask = partial(_ask, inspector) if isolated else answer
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


def serve(channel: socket.socket) -> None:
    """The helper process, in which modules are imported to learn their signatures."""
    serve_questions(channel, Question, lambda question, send: send(answer(question)))


def _ask(inspector: Helper[Answer], question: Question) -> Answer:
    try:
        return next(inspector.ask(question))
    except HelperLost as loss:
        return f"the process that was loading it {loss}"
