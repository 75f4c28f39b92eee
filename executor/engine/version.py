"""One version of a pipeline file: read, checked and planned, with nothing running yet."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from ...scheduler.errors import ConfigError, UnavailableError
from ...scheduler.graph import Mode
from ...scheduler.linking.tensor_types import without_axis_names
from ...scheduler.plan import Plan
from ...scheduler.redaction import Redactor
from ..config.loader import load_graph
from ..drivers.base import Driver, Owner
from ..drivers.processes import ProcessDriver
from ..drivers.ray import driver_for_cluster
from ..drivers.serial import SerialDriver
from ..planning.planner import make_plan, scratch_folder
from ..system.budget import memory_budget
from ..system.logs import log
from .inputs import InputChecker


class Version:
    """Making one blocks, and may run users' code, so it is never done on an engine's loop."""

    def __init__(
        self, path: str | os.PathLike[str], *, mode: Mode | None = None, optimize: bool = True
    ) -> None:
        self.path = os.path.abspath(path)
        self.graph = graph = load_graph(path, mode=mode)
        for warning in graph.warnings:
            report = log.warning if warning in graph.serious_warnings else log.info
            report("%s", warning)
        self.checker = InputChecker(graph)
        self.max_bytes = graph.limits.max_memory_bytes or memory_budget() // 4
        self.has_streams = any(module.streams or module.iterate for module in graph.walk())
        self.has_stream_outputs = graph.has_stream_outputs
        self.has_state = any(module.needs_session or module.stateful for module in graph.walk())
        self.state_types = {
            (module.name, port): without_axis_names(replace(state.type, optional=False))
            for module in graph.walk()
            for port, state in module.state.items()
        }
        self.redact = Redactor(graph.secrets).redact
        self.make_driver: Callable[[Plan, Owner], Driver[Any]] = ProcessDriver
        with ExitStack() as cleanup:
            try:
                scratch = cleanup.enter_context(scratch_folder())
                self.plan = make_plan(graph, optimize=optimize, scratch=scratch)
                if graph.mode == "serial":
                    self.make_driver = SerialDriver
                elif graph.ray_address is not None:
                    self.make_driver = driver_for_cluster(graph)
            except (ConfigError, UnavailableError) as error:
                raise type(error)(self.redact(str(error))) from None
            self.depth = self.plan.depth()
            # Removes the plan's files: when called, or else when the version is dropped.
            self.close = weakref.finalize(self, _close_in, os.getpid(), cleanup.pop_all())


def _close_in(pid: int, cleanup: ExitStack) -> None:
    if os.getpid() == pid:
        cleanup.close()
