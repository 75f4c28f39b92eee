"""Messages between the planner and its helper process."""

from msgspec import Struct

from ...scheduler.graph import Module
from ...scheduler.passes.costs import Cost
from ...scheduler.plan import Block
from ...scheduler.values import Value


class Measure(Struct, tag=0):
    """Asks the helper to time the modules."""

    root: Block
    # The modules that may be called.
    modules: set[str]
    # With none, only made-up inputs are used.
    samples: tuple[dict[str, Value], ...]


class Fuse(Struct, tag=1):
    """Asks the helper to fuse the modules into one."""

    modules: list[Module]
    outputs: list[str]
    folder: str


class Began(Struct, tag=2):
    """The helper is about to load or call a module, which is blamed if it dies or hangs."""

    module: str


class Timed(Struct, tag=3):
    """One run of some modules, on one sample."""

    sample: int
    costs: dict[str, Cost]


class Failed(Struct, tag=4):
    """A module could not be measured."""

    module: str
    reason: str


class Measured(Struct, tag=5):
    """The last answer to `Measure`."""

    request_bytes: int


class Fused(Struct, tag=6):
    """The answer to `Fuse`."""

    # Or why there is none.
    module: Module | str


Question = Measure | Fuse
Answer = Began | Timed | Failed | Measured | Fused
