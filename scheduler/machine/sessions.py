"""What a machine and its owner both know of a session."""

from math import inf
from typing import Any

from msgspec import Struct

from ..values import Value


class Session(Struct, eq=False):
    """It outlives any one machine, so that its state survives a reload."""

    id: str
    # Unlike the id, which can be started again, this is never used twice.
    key: int
    # By module and input. The values need no shared memory.
    state: dict[tuple[str, str], Value] = {}
    # By module, the replica that holds objects of the session's.
    replicas: dict[str, Any] = {}
    # Why its state is lost.
    loss: str | None = None
    # When the first request was accepted that changed its state and could not be answered.
    unanswered_at: float = inf
    # Its objects are to be closed, once no replica has a task of its own.
    is_ending: bool = False
