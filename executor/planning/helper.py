"""A helper process that times and fuses modules. If it fails, the plan is only slower."""

import socket
from collections.abc import Callable, Sequence

from ...scheduler.errors import ConfigError
from ...scheduler.graph import Module, Worker
from ..system.helper import Helper, HelperLost, serve_questions
from .messages import Answer, Fuse, Fused, Measure, Question


def fuse_here(modules: Sequence[Module], outputs: Sequence[str], folder: str) -> Module | str:
    """The fused module, or why there is none."""
    from ..backends.fusion import fuse

    try:
        return fuse(modules, outputs, folder)
    except ConfigError as refusal:
        return str(refusal)
    except Exception as error:
        return f"fusing them raised {type(error).__name__}: {error}"


class PlanningHelper(Helper[Answer]):
    """The planner's handle on its helper process."""

    def __init__(self) -> None:
        super().__init__(serve, Answer, Worker(threads=1))

    def fuse(self, modules: Sequence[Module], outputs: Sequence[str], folder: str) -> Module | str:
        try:
            answer = next(self.ask(Fuse(list(modules), list(outputs), folder)))
        except HelperLost as loss:
            return f"the process that fused them {loss}"
        assert isinstance(answer, Fused)
        return answer.module


def serve(channel: socket.socket) -> None:
    from .profiler import Profiler

    def answer(question: Question, send: Callable[[Answer], None]) -> None:
        if isinstance(question, Measure):
            Profiler(question, send).run()
        else:
            send(Fused(fuse_here(question.modules, question.outputs, question.folder)))

    serve_questions(channel, Question, answer)
