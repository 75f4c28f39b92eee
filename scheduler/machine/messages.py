"""What the dispatcher and a replica say to each other. Only `Report` and `Yielded` commit."""

from msgspec import Struct

from ..values import Value

# The values of one call: an input for each of the stage's slots, or a result for each kept output.
Row = list[Value | None]


class Message(Struct, array_like=True, gc=False):
    pass


class Step(Struct, array_like=True, gc=False):
    """Makes a task one step of an open call. Its row ends with elements for the iterators."""

    call: int
    # If so, the row starts with the call's inputs, of which those in `iterated` are iterators.
    opens: bool
    iterated: list[int] = []
    # For each iterator: how many elements the row has, and whether they are its last.
    counts: list[int] = []
    ends: list[bool] = []
    # When it is opened again after a death: the checkpoints of its elements, joined.
    resumes_from: bytes = b""
    # How many elements it may give. All but the last come as `Yielded`.
    most: int = 1


class Progress(Struct, array_like=True, gc=False):
    """How a step ended: with the call's end, with a wait for elements, or else with an element."""

    has_ended: bool
    # For each iterator, how many elements the module has taken in all.
    read: list[int]
    # The iterators that it waits for.
    wanted: list[int]
    # Of all its elements so far.
    digest: bytes
    # With an element, from a generator that can go on after it in another replica.
    checkpoint: bytes | None = None
    # What its module holds in that replica, for all of its calls.
    cache_bytes: int = 0


class RunTask(Message, tag=0):
    task: int
    stage: int
    # The outputs to bring back, by their position in the stage's `writes`.
    keep: tuple[int, ...]
    # More than one is a batch.
    calls: list[Row]
    # A buffer for each output that is expected to be large.
    grants: dict[int, int]
    seconds_left: float | None = None
    # If not 0, the pipeline has nothing else to do, and the task may use this many threads.
    lone_threads: int = 0
    step: Step | None = None
    # For `stateful: session`: the session's key and id, and whether the request is its last.
    session: tuple[int, str, bool] | None = None
    # It only closes the open call of `step`, or else what its stage keeps for `session`.
    closes: bool = False


class Revoke(Message, tag=1):
    """Nobody wants the task any more. It is still reported on."""

    task: int


class Grant(Message, tag=2):
    """The answer to `NeedBuffer`."""

    task: int
    buffer: int


class ParamUpdate(Struct, array_like=True, gc=False):
    """The arguments of one `set_params`."""

    values: dict[str, Value]
    # It builds on the updates before it, so none may be merged with it.
    incremental: bool = False


class ApplyParams(Message, tag=3):
    module: str
    params: dict[str, Value]


class CheckAlive(Message, tag=4):
    """In a cluster, a task's time is up. Answered by `Overran`, unless its node is gone."""

    task: int


Order = RunTask | Revoke | Grant | ApplyParams | CheckAlive


class Ready(Message, tag=10):
    """The replica has loaded its modules."""

    # Where it runs, in a cluster.
    node: str = ""


class Failure(Struct, array_like=True, gc=False):
    module: str
    text: str
    # The name of the class in `errors` that the caller gets.
    kind: str = "ModuleError"


class Report(Message, tag=11):
    """A task has ended: with results, with a failure, or with neither if it was revoked."""

    task: int
    started_at: float = 0.0
    results: list[Row] | None = None
    failure: Failure | None = None
    # The bytes that each large output took.
    sizes: dict[int, int] = {}
    # Buffers that a module still looks at. They stay leased until `Unpin`.
    pinned: list[int] = []
    ended_at: float = 0.0
    compute_s: float = 0.0
    copies: int = 0
    bytes_moved: int = 0
    progress: Progress | None = None
    # The calls of a batch, by position, that the replica could not join and has not run.
    unjoined: list[int] = []
    device_to_host_copies: int = 0
    device_to_host_bytes: int = 0


class NeedBuffer(Message, tag=12):
    task: int
    output: int
    size: int


class Unpin(Message, tag=13):
    buffers: list[int]


class ParamsApplied(Message, tag=14):
    failure: Failure | None = None
    # False if the module is known to be as it was.
    changed: bool = True


class StartFailed(Message, tag=15):
    """The replica could not load its modules, and is about to exit."""

    failure: Failure


class InputsFetched(Message, tag=17):
    """In a cluster, a task with a timeout has its buffers, and is about to run."""

    task: int


class InputsLost(Message, tag=16):
    """In place of a report: the task did not run, because a node took these buffers with it."""

    task: int
    buffers: list[int]


class Overran(Message, tag=18):
    task: int


class Loading(Message, tag=19):
    """In a cluster, the replica has a node and its files, and begins to load."""


class Exiting(Message, tag=20):
    """The replica is about to exit, for a reason that its exit status cannot carry."""

    reason: str


class Receiving(Message, tag=21):
    """From the driver: the replica has taken more of an order too large for one write."""


class Resumed(Message, tag=22):
    """An open call's wait is over: it has got on without elements, or has its place in a batch."""

    call: int


class Yielded(Message, tag=23):
    """An element of a step that goes on to make another. It lies in no shared buffer."""

    task: int
    results: Row
    progress: Progress


Reply = (
    Ready
    | Report
    | NeedBuffer
    | Unpin
    | ParamsApplied
    | StartFailed
    | InputsFetched
    | InputsLost
    | Overran
    | Loading
    | Exiting
    | Receiving
    | Resumed
    | Yielded
)
