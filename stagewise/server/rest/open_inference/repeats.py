"""Requests that differ from an earlier one only in their numbers, and need no second check."""

import weakref

from ....executor.engine.request import Request, new_ticket
from ....executor.engine.version import Version
from ....executor.tensors.raw import Piece
from ....scheduler.values import Inline, Value
from ...inference.requests import InferCall


class Repeat:
    """What a request's JSON came to, for one version of its pipeline."""

    def __init__(self, call: InferCall, version: Version, request: Request) -> None:
        self.call, self._version = call, weakref.ref(version)
        self._outputs, self._wants_all, self._size = request.outputs, request.wants_all, 0
        self._inputs: list[tuple[str, str, tuple[int, ...], slice]] = []
        for source, value in request.inputs.items():
            assert isinstance(value, Inline)
            start, self._size = self._size, self._size + len(value.data)
            self._inputs.append((source, value.dtype, value.shape, slice(start, self._size)))

    @classmethod
    def of(cls, call: InferCall, version: Version, request: Request) -> "Repeat | None":
        """For one whose inputs all lay behind its JSON, if any other bytes there would pass too."""
        if request.unpacked or request.session or request.deadline:
            return None
        is_numbers = all(type(v) is Inline and v.dtype != "bool" for v in request.inputs.values())
        return cls(call, version, request) if is_numbers else None

    def request(self, version: Version, tail: Piece) -> Request | None:
        if self._version() is not version or len(tail) != self._size:
            return None
        inputs: dict[str, Value] = {}
        for source, dtype, shape, place in self._inputs:
            inputs[source] = Inline(dtype, shape, bytes(tail[place]))
        request = Request(new_ticket(), version.graph, self._outputs, inputs, size=self._size)
        request.wants_all = self._wants_all
        return request
