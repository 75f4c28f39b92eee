"""The live sessions of a pipeline, and why others have ended."""

from collections import OrderedDict
from itertools import count
from time import monotonic

from ...scheduler.errors import InputError, OverloadedError, SessionError
from ...scheduler.graph import Graph
from ...scheduler.machine.events import EndSession
from ...scheduler.machine.sessions import Session
from ...scheduler.values import ELEMENT_BYTES, size_of
from .dispatcher import Dispatcher
from .request import Request, SessionUse


class LiveSession:
    """A session, from its start until its last request has finished."""

    __slots__ = (
        "dispatcher",
        "has_ended",
        "held",
        "idle_since",
        "open",
        "running",
        "shared",
        "size",
    )

    def __init__(self, shared: Session) -> None:
        self.shared = shared
        # Where its latest requests have run.
        self.dispatcher: Dispatcher | None = None
        # Its requests that have no outcome; those that run; those that wait for an older version.
        self.open = self.running = 0
        self.held: list[Request] = []
        self.idle_since = monotonic()
        self.has_ended = False
        self.size = 0

    def next_for(self, current: Dispatcher) -> Request | None:
        """After a reload, its requests are held until it has none on the older version."""
        if self.held and not (self.running and self.dispatcher is not current):
            return self.held.pop(0)
        return None

    def run_on(self, dispatcher: Dispatcher) -> None:
        """Its next request runs on this dispatcher. None may be running on another."""
        shared, old, types = self.shared, self.dispatcher, dispatcher.version.state_types
        if old and old is not dispatcher:
            when = "after an internal error" if old.crash else "in a reload"
            before = old.version.state_types
            changed = (key for key in shared.state if types.get(key) != before[key])
            if shared.replicas:
                lost = f"module {next(iter(shared.replicas))!r} was loaded again {when}"
                shared.loss = shared.loss or f"lost its state: {lost}"
            elif key := next(changed, None):
                what = "changed type" if key in types else "was removed"
                shared.loss = f"lost its state: {key[1]!r} of module {key[0]!r} {what} {when}"
            if shared.replicas:
                old.post(old.handle, EndSession(shared))
            if shared.loss:
                shared.state = {}
        self.dispatcher = dispatcher
        self.running += 1


class Sessions:
    """Touched only by its engine's loop."""

    def __init__(self) -> None:
        self._live: dict[str, LiveSession] = {}
        # Those with no request, the longest idle first.
        self._idle: OrderedDict[LiveSession, None] = OrderedDict()
        # What became of the latest that are gone.
        self._endings: OrderedDict[str, str] = OrderedDict()
        self._keys = count(1)
        self._most_endings = 0
        self.state_bytes = 0

    def __len__(self) -> int:
        return len(self._live)

    def check(self, use: SessionUse, graph: Graph) -> None:
        """Raises what a request to this session would get. Changes nothing that a caller sees."""
        live = self._live.get(name := use.id)
        if live and live.shared.loss:
            self.end(live, live.shared.loss)
            live = None
        if not use.starts:
            if live is None:
                ending = self._endings.get(name, "was never started, or ended long ago")
                raise SessionError(f"session {name!r} {ending}")
        elif live and not use.restarts:
            raise InputError(f"session {name!r} is live, and cannot be started again")
        elif not live and len(self._live) >= graph.limits.max_sessions:
            raise OverloadedError(f"limits.max_sessions of {graph.limits.max_sessions} is reached")
        self._most_endings = graph.limits.max_sessions

    def join(self, request: Request, use: SessionUse) -> None:
        """After `check`. The session is busy until the request has left it."""
        if use.starts:
            if earlier := self._live.get(use.id):
                self.end(earlier, "was started again")
            self._endings.pop(use.id, None)
            self._live[use.id] = LiveSession(Session(use.id, next(self._keys)))
        live = request.live_session = self._live[use.id]
        request.shared_session = live.shared
        self._idle.pop(live, None)
        live.open += 1
        if use.ends:
            self.end(live, "has ended")

    def leave(self, request: Request, has_run: bool) -> LiveSession:
        live: LiveSession = request.live_session
        request.live_session = None
        live.open -= 1
        live.running -= has_run
        if request in live.held:
            live.held.remove(request)
        state = live.shared.state
        size = ELEMENT_BYTES * len(state) + sum(map(size_of, state.values()))
        self.state_bytes += size - live.size
        live.size = size
        if not live.open and live.has_ended:
            self._drop(live)
        elif not live.open:
            live.idle_since, self._idle[live] = monotonic(), None
        return live

    def end(self, live: LiveSession, ending: str) -> None:
        """Requests that it has accepted still run."""
        if live.has_ended:
            return
        live.has_ended = True
        del self._live[live.shared.id]
        self._endings[live.shared.id] = ending
        while len(self._endings) > self._most_endings:
            self._endings.popitem(last=False)
        if not live.open:
            del self._idle[live]
            self._drop(live)

    def end_all(self, ending: str) -> None:
        for live in list(self._live.values()):
            self.end(live, ending)

    def expire(self, ttl_s: float) -> float | None:
        """Ends the sessions whose time is up. Returns the seconds until the next one's is."""
        now = monotonic()
        while self._idle:
            live = next(iter(self._idle))
            if now < live.idle_since + ttl_s:
                return live.idle_since + ttl_s - now
            self.end(live, live.shared.loss or f"expired after limits.session_ttl_s of {ttl_s:g} s")
        return None

    def _drop(self, live: LiveSession) -> None:
        self.state_bytes -= live.size
        live.shared.state, live.size = {}, 0
        if live.dispatcher and live.shared.replicas:
            live.dispatcher.post(live.dispatcher.handle, EndSession(live.shared))


def lose_state(request: Request, cause: Exception) -> None:
    """For a request that has failed, but may have committed its session's state."""
    if (session := request.shared_session) and request.graph.needs_session:
        session.loss = session.loss or f"lost its state: {cause}"
