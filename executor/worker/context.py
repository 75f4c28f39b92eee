"""What running a task needs from the place where it runs: a thread, a process or an actor."""

from collections.abc import Callable

from ...scheduler.machine.messages import Reply
from ..tensors.arrays import Array


class TaskContext:
    """As they are where nothing is shared and nothing is called off."""

    shares_memory = False
    # After this long a step begins no further element, so that other calls get their turn.
    longest_step_s = 0.0005
    # Exceptions that end the replica instead of failing the call.
    fatal: tuple[type[BaseException], ...] = ()

    def read(self, buffer: int) -> Array:
        """A new read-only uint8 array over a shared buffer."""
        raise NotImplementedError

    def write(self, buffer: int) -> Array:
        """A new writable uint8 array over a buffer that the task was granted."""
        raise NotImplementedError

    def ask_for_buffer(self, task: int, output: int, size: int) -> int:
        raise NotImplementedError

    def adopt(self, output: int, array: Array) -> int | None:
        """A buffer that holds these numbers without their being copied, if there can be one."""
        return None

    def is_revoked(self, task: int) -> bool:
        return False

    def look_for_revoke(self, task: int) -> bool:
        """As `is_revoked`, from inside a module's code, on any thread."""
        return self.is_revoked(task)

    def on_revoke(self, task: int, callback: Callable[[], object]) -> None:
        """Calls back, on any thread, if the task is revoked while it runs."""

    def announce(self, reply: Reply) -> None:
        """Tells the dispatcher, from any thread, of something that cannot wait for a report."""
        raise NotImplementedError

    def before_step(self, position: int) -> None:
        """Notes how far the task has come, for the case that the replica dies."""

    def after_step(self) -> None:
        """Runs as soon as a module's code has returned."""
