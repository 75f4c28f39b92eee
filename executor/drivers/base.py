"""What every driver does: start replicas, carry their orders and replies, and end them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, Generic, Protocol, TypeVar

from ...scheduler.machine.events import Died, Received, Start
from ...scheduler.machine.messages import Order
from ...scheduler.plan import Plan
from ..tensors.arrays import Array
from ..worker.setup import Setup

# How long a replica gets to close its modules, and to come out of a call that nobody wants.
CLOSE_S = 10.0
BUSY_CLOSE_S = 2.0


class Owner(Protocol):
    """The dispatcher, as its driver sees it."""

    loop: asyncio.AbstractEventLoop

    def handle(self, event: Received | Died) -> None:
        """On the loop, and never from inside a command."""

    def guard(self, action: Callable[..., object], *args: Any) -> None:
        """Calls `action` now. Every callback that the loop makes must go through here."""

    def post(self, action: Callable[..., object], *args: Any) -> None:
        """From any thread: has the loop call `action`, guarded."""

    def count_tasks(self, replica: int) -> int:
        """Those that it has been sent, and has not reported on."""


class Memory(Protocol):
    """The dispatcher's access to shared buffers."""

    def read(self, buffer: int) -> Array: ...
    def write(self, buffer: int, size: int) -> Array: ...
    def discard(self, buffer: int) -> None: ...


class Link(ABC):
    """The dispatcher's end of one replica. Its methods run on the loop, and never block."""

    pid: int | None = None

    def __init__(self, replica: int, owner: Owner) -> None:
        self._replica = replica
        self._owner = owner
        self.ended: asyncio.Future[None] = owner.loop.create_future()

    @abstractmethod
    def send(self, order: Order) -> None: ...

    @abstractmethod
    def shut_down(self) -> None:
        """Lets the replica close its modules and end."""

    @abstractmethod
    def kill(self) -> None: ...

    def poll(self) -> None:  # noqa: B027 - most replies come by `post`, and need no polling
        """Hands on the replies that have arrived and not been read yet."""

    def flush(self) -> None:  # noqa: B027 - only some links gather what they send
        """Called after the commands of one event."""

    def _end(self, cause: str, step: int = 0) -> None:
        if not self.ended.done():
            self.ended.set_result(None)
            self._owner.handle(Died(self._replica, cause, step))


L = TypeVar("L", bound=Link)


class Driver(ABC, Generic[L]):
    """The replicas of one version of a pipeline."""

    # None if every value rides in its message.
    memory: Memory | None = None
    # Replicas run on nodes, which can die and take buffers with them.
    is_cluster = False

    def __init__(self, plan: Plan, owner: Owner) -> None:
        self._plan = plan
        self._owner = owner
        self.links: dict[int, L] = {}

    @abstractmethod
    def _connect(self, command: Start, setup: Setup) -> L: ...

    async def open(self) -> None:
        """Called once, before the first `start`."""

    def start(self, command: Start) -> None:
        self.links = {n: link for n, link in self.links.items() if not link.ended.done()}
        try:
            self.links[command.replica] = self._connect(command, Setup.of(self._plan, command))
        except (OSError, RuntimeError, MemoryError, ValueError) as error:
            death = Died(command.replica, f"could not be created ({error or type(error).__name__})")
            self._owner.post(self._owner.handle, death)

    async def close(self, busy: Collection[int]) -> None:
        """Ends every replica and waits for that. `busy` ones are in a call that nobody wants."""
        await asyncio.gather(
            *(_end(link, BUSY_CLOSE_S if n in busy else CLOSE_S) for n, link in self.links.items())
        )


async def _end(link: Link, seconds: float) -> None:
    for action, limit in ((link.shut_down, seconds), (link.kill, CLOSE_S)):
        if not link.ended.done():
            action()
            await asyncio.wait([link.ended], timeout=limit)
