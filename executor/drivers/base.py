"""What every driver does: start replicas, pass on what they are told and say, and end them."""

from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection
from typing import Protocol

from ...scheduler.machine.events import Died, Received, Start
from ...scheduler.machine.messages import Order
from ...scheduler.plan import Plan
from ..engine.request import Request
from ..tensors.arrays import Array

# How long a replica gets to close its modules, and to come out of a call that nobody wants.
CLOSE_S = 10.0
BUSY_CLOSE_S = 2.0


class Memory(Protocol):
    """The dispatcher's access to shared buffers."""

    def read(self, buffer: int) -> Array: ...
    def write(self, buffer: int, size: int) -> Array: ...
    def discard(self, buffer: int) -> None: ...


class Driver(ABC):
    """All methods but `close` and `take_turn` are called under the dispatcher's lock.

    They run on any thread, and must neither block nor call `deliver`.
    """

    # None if every value rides in its message.
    memory: Memory | None = None
    # Replicas run on nodes, which can die and take buffers with them.
    is_cluster = False

    def __init__(
        self, plan: Plan, loop: AbstractEventLoop, deliver: Callable[[Received | Died], None]
    ) -> None:
        self._plan = plan
        self._loop = loop
        self._deliver = deliver

    @abstractmethod
    def start(self, command: Start) -> None: ...

    @abstractmethod
    def send(self, replica: int, order: Order) -> None: ...

    def flush(self) -> None:  # noqa: B027 - only some drivers gather what they send
        """Called after the commands of one event."""

    def take_turn(self, request: Request, is_alone: bool) -> None:  # noqa: B027 - not all share
        """This thread is about to wait for the request, and may deliver replies for a moment."""

    @abstractmethod
    def kill(self, replica: int) -> None: ...

    @abstractmethod
    def pid(self, replica: int) -> int | None: ...

    @abstractmethod
    def close(self, busy: Collection[int]) -> None:
        """Ends every replica and waits for that. Never called on the loop's thread."""
