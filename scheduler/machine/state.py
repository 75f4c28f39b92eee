"""What the state machine remembers.

A request runs in a *frame*, which holds its values. When a stage's inputs are there it makes a
*call*, or under `for_each` a *fan-out* of calls. Calls wait in their stage's queue, and leave it
in a *task*: alone, or as a batch. The call of a nested pipeline runs in a frame of its own.

    a request   running -> finished     its last stage ends, or it fails, expires or is cancelled
    a call      held -> queued          the `set_params` before its request is decided
                queued -> in a task     a replica has room
                in a task -> queued     its replica dies, or its batch fails
                any -> gone             its task is reported on, or its request finishes
    an open     stepping <-> suspended  it lacks credit or an element, and then gets it
    call        any -> opening again    its replica dies
                any -> closed           it returns or fails, or nobody reads it any more
    a replica   starting -> ready       it has loaded its modules
                ready <-> draining      it takes no new task, so as to get parameters or be replaced
                any -> killed           it has timed out, is being replaced, or has died
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from ..errors import StagewiseError
from ..graph import Binding, Condition, Limits, Module
from ..plan import Slot, Stage
from ..values import Value
from .buffers import BufferPool
from .events import Command, SetParams
from .messages import Failure, Row, Step
from .sessions import Session
from .timers import Timers

if TYPE_CHECKING:
    from .frames import Unfired
    from .open_calls import OpenCall
    from .runs import Run
    from .streams import Channel, Cursor, Waiter
    from .taps import Chunks

# In a frame's `waits`, for a stage that has fired.
FIRED = -1


class StageCounters(Struct, eq=False):
    tasks: int = 0
    calls: int = 0
    failed: int = 0
    queue_s: float = 0.0
    transfer_s: float = 0.0
    compute_s: float = 0.0


class StageState(Struct, eq=False):
    """A stage of the plan, with its queue."""

    number: int
    stage: Stage
    name: str
    head: Module
    slots: tuple[Slot, ...]
    # The storage group of each of the stage's `writes`.
    groups: tuple[int, ...]
    worker: "WorkerState | None"
    body: "list[StageState]"
    # The stage whose body it is in.
    outer: "StageState | None" = None
    # How many calls of one fan-out may be under way.
    window: int = 1
    # How many later requests may overtake this stage's calls, so that a batch can gather.
    max_overtakes: int = 0
    queue: "OrderedDict[Call, None]" = field(default_factory=OrderedDict)
    # The outputs that have been large lately, and for how many more tasks each counts as such.
    large: dict[int, int] = field(default_factory=dict)
    # Calls that wait for a change of parameters, in order.
    held: "dict[Call, None]" = field(default_factory=dict)
    # A moving average of a task's time in the replica.
    typical_s: float = float("inf")
    batch_timer: int = 0
    # The types of the latest call that was classified for batching, and what was found.
    last_kind: object = None
    last_class: tuple[object, int, tuple[tuple[int, ...], ...], int] = (None, 1, (), 0)
    # A generator, or a reader with `iterate`.
    stays_open: bool = False
    # By session, or under None for all.
    lanes: "dict[Session | None, Lane]" = field(default_factory=dict)
    # A request makes one call here, and need not be through before the next one's is queued.
    is_ordered_by_queue: bool = True
    # Stateful: why its state was lost, until a request has been told.
    lost_state: str | None = None
    counters: StageCounters = field(default_factory=StageCounters)


class Lane(Struct, eq=False):
    """Requests that must pass a stage in the order of their acceptance."""

    stage: StageState
    key: Session | None
    # Every request that has yet to pass, with its inputs once they are there.
    order: "OrderedDict[Request, tuple[Vertex, list[Any]] | None]" = field(
        default_factory=OrderedDict
    )
    active: "Request | None" = None
    is_paused: bool = False


class Vertex(Struct, eq=False):
    """A stage, as one choice of global outputs uses it."""

    index: int
    stage: StageState
    # For each slot; empty where only a step that does not run would read it.
    bindings: tuple[Binding, ...]
    required: tuple[int, ...]
    when: Condition | None
    reads: tuple[str, ...]
    keep: tuple[int, ...]
    kept_sources: tuple[str, ...]
    body: "Route | None"
    # With all its inputs there, it makes one call as soon as it fires.
    is_plain: bool
    # The modules that run, at any depth.
    modules: frozenset[str]
    # The rest names outputs by their column: their position in `keep`.
    streams: tuple[int, ...]
    # Those that a single call streams, and whether it streams at all.
    flat: tuple[int, ...]
    items_stream: bool
    # Something needs it to run to its end, even if nothing reads its streams.
    runs_to_end: bool
    # How far its streams may run ahead of a reader.
    window: int
    # Each input that is state, and the output that gives its next value.
    state_columns: tuple[tuple[str, int], ...]
    # Those that are kept only as state.
    unread: frozenset[int]
    has_readers: bool = False


class Route(Struct, eq=False):
    """The stages that one choice of global outputs needs."""

    vertices: list[Vertex]
    roots: list[Vertex]
    # The stages that have lanes.
    ordered: list[StageState]
    # For each vertex, how many sources it waits for.
    waits: list[int]
    waiters: dict[str, list[Vertex]]
    producers: dict[str, Vertex]
    # For each stream, the slots that read its elements.
    stream_readers: dict[str, list[tuple[Vertex, int]]]
    # For each source, how many vertices and global outputs read it.
    readers: dict[str, int]
    # Every input as absent, then the defaults.
    presets: dict[str, Value | None]
    outputs: dict[str, Binding]
    stream_outputs: set[str]
    modules: frozenset[str]
    has_streams: bool
    # Each output is given as soon as it is known, and a stream as it comes.
    gives_early: bool


class Request(Struct, eq=False):
    """A request that has not had its outcome."""

    ticket: str
    route: Route
    inputs: dict[str, Value]
    deadline: float | None
    is_warmup: bool
    # Rises in the order of acceptance.
    number: int
    session: Session | None = None
    ends_session: bool = False
    timer: int = 0
    finished: bool = False
    root: "Frame | None" = None
    # Every lease that its frames and fan-outs hold, so that all can be dropped at once.
    leases: dict[int, int] = field(default_factory=dict)
    # Its calls that are queued or in a task.
    calls: "dict[Call, None]" = field(default_factory=dict)
    # By module, how many calls with side effects have been sent to a replica.
    acted_on_by: dict[str, int] = field(default_factory=dict)
    # How often it has started over, having lost a value with a node.
    restarts: int = 0
    lanes: dict[StageState, Lane] = field(default_factory=dict)
    # Its tasks at stateful modules. Until they end it keeps its lanes, even if it has finished.
    stateful_tasks: int = 0
    # What its calls have made of the session's state, by module and input.
    state: dict[tuple[str, str], Value] = field(default_factory=dict)
    # Only if its caller streams.
    chunks: "Chunks | None" = None
    open_calls: "dict[OpenCall, None]" = field(default_factory=dict)
    # The channels whose sources wait for a reader, and those that have failed.
    blocked: "dict[Channel, None]" = field(default_factory=dict)
    failed_channels: "list[Channel]" = field(default_factory=list)
    # An error that waits for the elements before it.
    failure: StagewiseError | None = None
    gathered_bytes: int = 0


class Frame(Struct, eq=False):
    """The values of one run of a pipeline, or of a nested one."""

    request: Request
    route: Route
    # Lower runs first.
    rank: int
    # A Value, a Stream, or None if it is absent. A source that is not here is not known yet.
    values: dict[str, Any]
    # For each vertex, how many sources it still waits for; negative once it has fired.
    waits: list[int]
    unfinished: int
    parent: "Call | None"
    # Each source that lies in shared buffers, and how many have yet to read it.
    buffers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    readers: dict[str, int] = field(default_factory=dict)
    # What is under way beyond single calls: by vertex, or by the list that it gathers.
    runs: "dict[Vertex | str | None, Waiter]" = field(default_factory=dict)
    unfired: "dict[Vertex, Unfired]" = field(default_factory=dict)
    # Outputs that are to be given early and are not known yet, and their candidates' cursors.
    open_outputs: dict[str, Binding] = field(default_factory=dict)
    output_cursors: "dict[str, list[Cursor]]" = field(default_factory=dict)

    def waits_for(self) -> "Iterable[Waiter]":
        return self.runs.values()


class Call(Struct, eq=False):
    """One set of inputs for a stage."""

    frame: Frame
    vertex: Vertex
    inputs: Row
    rank: int
    queued_at: float
    # The `for_each` whose item it is, or the open call whose step it is.
    owner: "Run | None" = None
    item: int = 0
    step: Step | None = None
    # The only one that can run it.
    replica: "Replica | None" = None
    # Nobody waits for its result any more.
    is_withdrawn: bool = False
    task: "Task | None" = None
    deaths: int = 0
    # Calls with equal keys may be joined. None runs alone.
    batch_key: object = None
    rows: int = 1
    # For each input that may be padded, the sizes of its variable axes; and the most elements.
    padded: tuple[tuple[int, ...], ...] = ()
    length: int = 0
    # It has been passed over for the sake of an idle replica, and waits no longer.
    skips_wait: bool = False


class Task(Struct, eq=False):
    """Calls that have been sent to a replica together."""

    id: int
    stage: StageState
    calls: list[Call]
    replica: "Replica"
    sent_at: float
    # Held until the report or the replica's death, whatever becomes of the requests.
    leases: list[int]
    open_call: "OpenCall | None" = None
    # The requests for which it may change a stateful module's objects.
    changes_for: list[Request] = field(default_factory=list)
    timer: int = 0
    # A request has been failed for its taking too long.
    timed_out: bool = False
    # Its timeout has not begun: an input on a dead node is waited for, through no fault of its own.
    is_fetching: bool = False
    # It opens a call that has yet to get its place in the replica's batch.
    awaits_place: bool = False
    # Its replica's count, up to and including this task.
    sent_bytes: int = 0


class Phase:
    """Not an Enum, whose members are slow to look up on every report."""

    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    # Its replies no longer count.
    KILLED = "killed"


class Replica(Struct, eq=False):
    """One start of a worker's process, thread or actor."""

    id: int
    worker: "WorkerState"
    index: int
    # How many starts in a row have failed at this index.
    failed_starts: int
    phase: str = Phase.STARTING
    started_at: float = 0.0
    start_timer: int = 0
    ready_at: float = 0.0
    has_worked: bool = False
    failure: Failure | None = None
    # In the order that it runs them.
    tasks: dict[int, Task] = field(default_factory=dict)
    # Of all the values that have ridden to it in messages.
    sent_bytes: int = 0
    # While it drains: what to do once it has no task.
    on_idle: Callable[[], None] | None = None
    exit_reason: str = ""
    open_calls: "dict[int, OpenCall]" = field(default_factory=dict)
    # Those that have state in it, with the number of their tasks that may touch that.
    sessions: dict[Session, int] = field(default_factory=dict)
    # In a worker with concurrency: its tasks by stage, or under None for those that have none.
    running: dict[StageState | None, int] = field(default_factory=dict)
    # As each stage last reported.
    cache_bytes: dict[StageState, int] = field(default_factory=dict)
    # A task that is retried after a death, and runs with no other.
    alone: int = 0
    pins: list[int] = field(default_factory=list)
    last_ended_at: float = 0.0
    # Empty unless it runs in a cluster.
    node: str = ""


class WorkerState(Struct, eq=False):
    """A worker of the plan, with its replicas."""

    name: str
    size: int
    concurrency: int
    lone_threads: int
    stages: list[StageState] = field(default_factory=list)
    # The stages that have calls queued.
    waiting: dict[StageState, None] = field(default_factory=dict)
    # The calls that need a certain replica.
    pinned: "dict[tuple[StageState, Replica], OrderedDict[Call, None]]" = field(
        default_factory=dict
    )
    replicas: list[Replica] = field(default_factory=list)
    # Those that take tasks.
    ready: list[Replica] = field(default_factory=list)
    restarts: int = 0
    slowest_start_s: float | None = None
    # Why the latest start failed, until one succeeds.
    start_failure: Failure | None = None

    @property
    def loaded(self) -> list[Replica]:
        return [each for each in self.replicas if each.phase in (Phase.READY, Phase.DRAINING)]

    @property
    def problem(self) -> str | None:
        if self.start_failure is None or self.loaded:
            return None
        return f"worker {self.name!r} cannot start: {self.start_failure.text}"


class ParamChange(Struct, eq=False):
    """A `set_params` that is not decided yet."""

    event: SetParams
    worker: WorkerState
    # Requests up to this number see the old values.
    after: int
    # Each replica that has been asked, with its timer until it answers.
    asked: dict[Replica, int] = field(default_factory=dict)
    sent: list[Replica] = field(default_factory=list)
    changed: list[Replica] = field(default_factory=list)
    failure: Failure | None = None
    timer: int = 0


class Shared(Struct, eq=False):
    """What all parts of the machine work on."""

    timers: Timers
    pool: BufferPool
    # What the event in hand has led to so far.
    commands: list[Command]
    limits: Limits
    max_bytes: int
    # Buffers can be lost there, so a request keeps its inputs to the end.
    is_cluster: bool = False
    # The dispatcher can write to the buffers that replicas read.
    shares_memory: bool = False
    now: float = 0.0
    # What open calls have read, and keep for a retry.
    replay_bytes: int = 0
    # The requests that have begun and not finished, oldest first.
    running: OrderedDict[Request, None] = field(default_factory=OrderedDict)
    # By module, oldest first.
    changes: dict[str, deque[ParamChange]] = field(default_factory=dict)
    # The workers that may be able to take a task.
    needs_dispatch: dict[WorkerState, None] = field(default_factory=dict)
