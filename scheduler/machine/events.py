"""Events go into the state machine and commands come out.

A replica's id is new for every start, so a dead one's reply cannot be taken for its successor's.
"""

from msgspec import Struct

from ..errors import StagewiseError
from ..values import Tensor, Value
from .messages import Order, ParamUpdate, Reply, Report
from .sessions import Session


class Begin(Struct):
    """Start the workers."""

    # From an earlier machine that this one replaces: what was set, and why its state is lost.
    params: dict[str, list[ParamUpdate]] = {}
    lost_state: str | None = None


class Reserve(Struct):
    """Lease a buffer to write a request's input into. Answered by `Reserved`."""

    source: str
    size: int


class Release(Struct):
    """Give back the leases that came with `Reserved` or `Finish`."""

    buffers: tuple[int, ...]


class Submit(Struct):
    """An accepted request. It takes over the leases on its inputs."""

    ticket: str
    # By source.
    inputs: dict[str, Value]
    outputs: tuple[str, ...]
    deadline: float | None = None
    # A warm-up, which skips modules with side effects.
    is_warmup: bool = False
    # The outputs come as `Chunk`s, and not with the `Finish`.
    streams: bool = False
    session: Session | None = None
    ends_session: bool = False


class SubmitAll(Struct):
    """Requests that arrived together. All begin before any is dispatched."""

    requests: list[Submit]


class Credit(Struct):
    """The caller has read this many more of a request's chunks."""

    ticket: str
    count: int


class EndSession(Struct):
    """It has no request left, and will get none."""

    session: Session


class Cancel(Struct):
    """End a request with this error, or else with CancelledError."""

    ticket: str
    error: StagewiseError | None = None


class SetParams(Struct):
    """Answered by `ParamsSet`."""

    id: int
    module: str
    update: ParamUpdate


class Received(Struct):
    """Replies from a replica, in the order in which it sent them."""

    replica: int
    replies: list[Reply]


class Died(Struct):
    """The replica is reaped, and all that it sent has been received."""

    replica: int
    cause: str
    # The step of its stage that it had reached, where the driver knows.
    step: int = 0


class Tick(Struct):
    """The time that `Machine.wake_at` asked for has come."""

    # Only timers up to this time are run: replies have been read up to then.
    until: float = float("inf")


Event = (
    Begin
    | Reserve
    | Release
    | Submit
    | SubmitAll
    | Credit
    | EndSession
    | Cancel
    | SetParams
    | Received
    | Died
    | Tick
)


class Start(Struct):
    replica: int
    worker: str
    index: int
    # The parameters set so far, by module.
    params: dict[str, list[ParamUpdate]]
    # What became of the replica that it replaces.
    because: str | None = None


class Send(Struct):
    replica: int
    order: Order


class Kill(Struct):
    """End the replica. `Died` must follow."""

    replica: int


class Reserved(Struct):
    buffer: int


class Discard(Struct):
    """Return a buffer's pages to the system."""

    buffer: int


class Store(Struct):
    """Write a tensor that lies in pieces into a buffer. If that fails, cancel the request."""

    buffer: int
    tensor: Tensor
    ticket: str


class Finish(Struct):
    """A request's one outcome. Whoever takes it holds a lease on each of `buffers`."""

    ticket: str
    outputs: dict[str, Value]
    error: StagewiseError | None = None
    buffers: tuple[int, ...] = ()


class Chunk(Struct):
    """Some outputs of a request that streams. It comes with leases, as `Finish` does."""

    ticket: str
    outputs: dict[str, Value]
    buffers: tuple[int, ...]


class KeepState(Struct):
    """Copy these values out of shared memory into the session's state, before any later command."""

    session: Session
    values: dict[tuple[str, str], Value]


class ParamsSet(Struct):
    id: int
    error: StagewiseError | None


class Record(Struct):
    """What became of a task, for a machine that was asked to keep records."""

    stage: str
    worker: str
    index: int
    tickets: tuple[str, ...]
    queued_at: float
    sent_at: float
    queue_s: float
    transfer_s: float
    report: Report


Command = (
    Start
    | Send
    | Kill
    | Reserved
    | Discard
    | Store
    | KeepState
    | Chunk
    | Finish
    | ParamsSet
    | Record
)
