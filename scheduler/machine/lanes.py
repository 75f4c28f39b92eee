"""Keeps requests in order at the stages that remember them, and carries a session's state.

The rules:
- Such a stage has a lane for each session. A `stateful: true` one has a single lane, for all.
- A request joins its lanes when it begins, and a lane lets requests through in that order.
- A request's calls see the state that its earlier calls left. The session gets it only if the
  request succeeds, and until then the session's next request waits at that stage.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import StagewiseError, TooLargeError
from ..values import Inline, buffers_of, size_of
from .events import KeepState
from .messages import Row
from .state import Call, Frame, Lane, Request, Shared, StageState, Vertex

if TYPE_CHECKING:
    from .flow import Flow


class Lanes:
    """`run` is called for a request whose turn has come."""

    def __init__(
        self, flow: "Flow", shared: Shared, run: Callable[[Frame, Vertex, list[Any]], None]
    ) -> None:
        self._flow = flow
        self._shared = shared
        self._run = run

    def join(self, request: Request) -> None:
        for stage in request.route.ordered:
            key = None if stage.head.stateful else request.session
            lane = request.lanes[stage] = stage.lanes.get(key) or Lane(stage, key)
            stage.lanes[key] = lane
            lane.order[request] = None

    def arrive(self, request: Request, vertex: Vertex, inputs: list[Any]) -> None:
        lane = request.lanes[vertex.stage]
        lane.order[request] = vertex, inputs
        self._advance(lane)

    def leave(self, request: Request, stage: StageState) -> None:
        if lane := request.lanes.pop(stage, None):
            lane.order.pop(request, None)
            if lane.active is request:
                lane.active = None
            if lane.order:
                self._flow.pending.append((Lanes._advance, self, lane))
            else:
                self._advance(lane)

    def leave_all(self, request: Request) -> None:
        """For a request that has finished."""
        for stage, lane in list(request.lanes.items()):
            if not (request.stateful_tasks and lane.active is request):
                self.leave(request, stage)

    def fill_state(self, call: Call) -> None:
        request, head = call.frame.request, call.vertex.stage.head
        for at, slot in enumerate(call.vertex.stage.slots):
            if state := head.state.get(slot.port):
                key = head.name, slot.port
                kept = request.session.state if request.session else {}
                call.inputs[at] = request.state.get(key, kept.get(key, state.initial))

    def take_state(self, call: Call, results: Row) -> None:
        """An output that is absent leaves its state as it was."""
        request, leases = call.frame.request, self._flow.leases
        for port, column in call.vertex.state_columns:
            if (value := results[column]) is not None:
                key = call.vertex.stage.head.name, port
                if type(value) is not Inline or request.state:
                    leases.hold(request, buffers_of(value))
                    leases.drop(request, buffers_of(request.state.get(key)))
                request.state[key] = value

    def commit(self, request: Request) -> StagewiseError | None:
        """For a request that has succeeded. Returns why its state cannot be kept."""
        if (session := request.session) is None:
            return None
        state, size, is_inline = session.state | request.state, 0, True
        for value in state.values():
            if type(value) is Inline:
                size += len(value.data)
            else:
                size += max(size_of(value), self._shared.pool.text_bytes(value))
                is_inline = is_inline and not buffers_of(value)
        if size > self._shared.max_bytes:
            return TooLargeError(
                f"the session's state would take {size / (1 << 20):.1f} MB, and "
                f"limits.max_memory_mb is {self._shared.max_bytes / (1 << 20):g}"
            )
        if is_inline:
            session.state = state
            return None
        # It outlives this machine's memory, so it is copied out. The lanes wait for that.
        self._shared.commands.append(KeepState(session, request.state))
        for lane in request.lanes.values():
            lane.is_paused = True
            self._flow.next_event.append((Lanes._resume, self, lane))
        return None

    def _resume(self, lane: Lane) -> None:
        lane.is_paused = False
        self._advance(lane)

    def _advance(self, lane: Lane) -> None:
        stage = lane.stage
        while lane.order and lane.active is None and not lane.is_paused:
            request, ready = next(iter(lane.order.items()))
            if ready is None or request.root is None:
                return
            del lane.order[request]
            # One call keeps its order in the queue; anything more must be through before the next.
            if not stage.is_ordered_by_queue:
                lane.active = request
            self._run(request.root, *ready)
        is_idle = not (lane.order or lane.active or lane.is_paused)
        if is_idle and lane.key is not None and stage.lanes.get(lane.key) is lane:
            del stage.lanes[lane.key]
