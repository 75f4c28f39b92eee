"""What modules were measured to cost, and the cores and memory that are available."""

from collections.abc import Iterable

from msgspec import Struct

from ..plan import Stage
from ..signature import TensorType

# Rough costs of Stagewise's own work. They matter only in close decisions.
HOP_S = 200e-6
HOP_S_PER_BYTE = 0.1e-9
SERVER_S = 200e-6
SERVER_S_PER_BYTE = 0.5e-9
PROCESS_BYTES = 50 << 20
_NOTICEABLE_SHARE = 0.05


class Cost(Struct, frozen=True):
    """What one module costs for one request."""

    cpu_s: float = 0.0
    # Asleep, or waiting for something other than a core.
    wait_s: float = 0.0
    # The size of its inputs.
    read_bytes: int = 0
    # What each replica needs for it. Mapped weights are shared, and do not count.
    memory_bytes: int = 0
    # The sample was made up, sizes included, or its stream was cut short, so real requests may
    # cost far more.
    is_guess: bool = False

    @property
    def wall_s(self) -> float:
        return self.cpu_s + self.wait_s

    @property
    def hop_s(self) -> float:
        return HOP_S + self.read_bytes * HOP_S_PER_BYTE

    @property
    def is_cheap(self) -> bool:
        return not self.is_guess and self.wall_s < self.hop_s


class Measurements(Struct, frozen=True):
    """The measured costs of a pipeline's modules."""

    # By module. One that could not be measured is missing.
    costs: dict[str, Cost] = {}
    # The size of a request's inputs and results.
    request_bytes: int = 0
    # Why modules are missing, a sentence for each cause.
    notes: tuple[str, ...] = ()

    @property
    def server_s(self) -> float:
        """What a request costs the one process that accepts, dispatches and answers it."""
        return SERVER_S + self.request_bytes * SERVER_S_PER_BYTE

    def waits(self, cost: Cost) -> bool:
        """Whether it would leave a core idle for long enough to matter."""
        work_s = sum(other.cpu_s for other in self.costs.values())
        return cost.wait_s > max(cost.cpu_s / 2, cost.hop_s, work_s * _NOTICEABLE_SHARE)

    def of(self, stage: Stage) -> Cost | None:
        return self.costs.get(stage.head.name)

    def total(self, stages: Iterable[Stage]) -> Cost:
        costs = [cost for stage in stages if (cost := self.of(stage))]
        return Cost(
            cpu_s=sum(cost.cpu_s for cost in costs),
            wait_s=sum(cost.wait_s for cost in costs),
            memory_bytes=sum(cost.memory_bytes for cost in costs),
            is_guess=any(cost.is_guess for cost in costs),
        )


class Budget(Struct, frozen=True):
    """The cores and memory that a plan may use."""

    cores: int
    # For all replicas together.
    memory_bytes: int


def has_fixed_size(port: TensorType) -> bool:
    if port.shape is None or port.sequence:
        return False
    return all(isinstance(axis, int) and axis >= 0 for axis in port.shape)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2g} ms" if seconds < 0.01 else f"{seconds * 1e3:.0f} ms"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
