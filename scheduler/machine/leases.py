"""Counts the leases that a request holds, so that all can be dropped when it finishes."""

from collections.abc import Iterable
from typing import Any

from ..values import ELEMENT_BYTES, Inline, buffers_of, size_of
from .state import Request, Shared
from .streams import GAP


class Leases:
    """Does nothing for a request that has finished."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared

    def hold(self, request: Request, buffers: tuple[int, ...]) -> None:
        if buffers and not request.finished:
            self._shared.pool.retain(buffers)
            for buffer in buffers:
                request.leases[buffer] = request.leases.get(buffer, 0) + 1

    def drop(self, request: Request, buffers: tuple[int, ...]) -> None:
        if buffers and not request.finished:
            self._shared.pool.release(buffers, self._shared.now)
            for buffer in buffers:
                request.leases[buffer] -= 1
                if not request.leases[buffer]:
                    del request.leases[buffer]

    def hold_all(self, request: Request, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is not Inline:
                self.hold(request, buffers_of(value))

    def drop_all(self, request: Request, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is not Inline:
                self.drop(request, buffers_of(value))

    def drop_request(self, request: Request) -> None:
        held = [buffer for buffer, times in request.leases.items() for _ in range(times)]
        self._shared.pool.release(held, self._shared.now)

    def cost_of(self, elements: Iterable[Any]) -> int:
        """The bytes that keeping these elements takes."""
        total = 0
        for value in elements:
            total += ELEMENT_BYTES
            if value is not None and value is not GAP:
                total += max(size_of(value), self._shared.pool.text_bytes(value))
        return total
