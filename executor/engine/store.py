"""Decides whether there is room for a request, and keeps results until they are fetched."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

from ...scheduler.errors import (
    InputError,
    NotFoundError,
    OverloadedError,
    StoppedError,
    TooLargeError,
)
from ...scheduler.graph import Limits
from ..system.budget import memory_budget
from .request import Request

OUTCOMES = ("ok", "failed", "cancelled", "deadline", "unavailable")
_MB = 1 << 20
# What a result costs beyond its tensors. It bounds the number of fetched results that are kept.
_RESULT_OVERHEAD = 4096


def memory_limit(limits: Limits) -> int:
    return limits.max_memory_bytes or memory_budget() // 4


class Ledger:
    """A request holds a place from `admit` until it is fetched, expires, or needs no keeping."""

    def __init__(self, limits: Limits, fetched_bytes: int) -> None:
        self._lock = threading.Lock()
        self._most_fetched_bytes = fetched_bytes
        self._running = 0
        self._held_bytes = 0
        self._last_result_bytes = 0
        self._fetched_bytes = 0
        self._by_ticket: dict[str, Request] = {}
        self._by_id: dict[str, Request] = {}
        # In the order of finishing, and of fetching.
        self._unfetched: OrderedDict[Request, None] = OrderedDict()
        self._fetched: OrderedDict[Request, None] = OrderedDict()
        self._waiting_for_room: list[Callable[[], object]] = []
        self._counts: dict[str, int] = dict.fromkeys(("accepted", "refused", *OUTCOMES), 0)
        # From acceptance to outcome, summed over the requests with each outcome.
        self.seconds = dict.fromkeys(OUTCOMES, 0.0)
        self.is_closed = False
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        self._limits = limits
        self._max_bytes = memory_limit(limits)

    def admit(self, request: Request, keep: bool) -> Request:
        """Returns `request`, or the earlier one that it repeats."""
        if self._unfetched or self._fetched:
            self.expire()
        with self._lock:
            if request.identity and (earlier := self._by_id.get(request.identity[0])):
                if earlier.identity != request.identity:
                    raise InputError(
                        f"request_id {request.identity[0][:200]!r} was used with other inputs"
                    )
                return earlier
            if self.is_closed:
                raise StoppedError("the pipeline is stopped")
            if keep and self._held_bytes:
                # Small inputs may have a large result, which needs its room too.
                request.size = max(request.size, min(self._last_result_bytes, self._max_bytes))
            if refusal := self._refusal(request.size):
                self._counts["refused"] += 1
                raise refusal
            self._counts["accepted"] += 1
            self._running += 1
            self._held_bytes += request.size
            if keep or request.identity:
                self._by_ticket[request.ticket] = request
            if request.identity:
                self._by_id[request.identity[0]] = request
            if self._fetched:
                self._evict()
            return request

    def finish(self, request: Request, outcome: str, size: int) -> bool:
        """Whether its result is kept."""
        with self._lock:
            self._counts[outcome] += 1
            self._running -= 1
            self._held_bytes -= request.size
            request.size, request.finished_at = size, monotonic()
            self.seconds[outcome] += request.finished_at - request.accepted_at
            if outcome == "ok":
                self._last_result_bytes = size
            if is_kept := request.ticket in self._by_ticket:
                self._unfetched[request] = None
                self._held_bytes += size
        self._announce_room()
        return is_kept

    def find(self, ticket: str) -> Request:
        self.expire()
        request = self._by_ticket.get(ticket) if isinstance(ticket, str) else None
        if request is None or (request.done and self._has_expired(request, monotonic())):
            raise NotFoundError(
                f"there is no request with ticket {str(ticket)[:64]!r}; a result is kept for "
                f"{self._limits.result_ttl_s:g} s, or once fetched until its memory is needed"
            )
        return request

    def is_kept(self, ticket: str) -> bool:
        return ticket in self._by_ticket

    def note_fetched(self, request: Request) -> None:
        if request not in self._unfetched:
            return
        with self._lock:
            if self._unfetched.pop(request, True) is None:
                self._held_bytes -= request.size
                self._fetched[request] = None
                self._fetched_bytes += request.size + _RESULT_OVERHEAD
                self._evict(spare=request)
        self._announce_room()

    def expire(self) -> float | None:
        """Drops the results whose time is up. Returns the seconds until the next one's is."""
        now, freed = monotonic(), False
        with self._lock:
            while self._unfetched and self._has_expired(next(iter(self._unfetched)), now):
                request, _ = self._unfetched.popitem(last=False)
                self._held_bytes -= request.size
                self._forget(request)
                freed = True
            while self._fetched and self._has_expired(next(iter(self._fetched)), now):
                self._drop_oldest_fetched()
            firsts = [
                next(iter(kept)).finished_at for kept in (self._unfetched, self._fetched) if kept
            ]
        if freed:
            self._announce_room()
        return min(firsts) + self._limits.result_ttl_s - now if firsts else None

    def when_room(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self.is_closed and (self._running or self._unfetched):
                self._waiting_for_room.append(callback)
                return
        callback()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        self._announce_room()

    def stats(self) -> tuple[dict[str, int], dict[str, int]]:
        """Of requests, and of memory."""
        self.expire()
        with self._lock:
            live = {"running": self._running, "unfetched": len(self._unfetched)}
            memory = {"held_bytes": self._held_bytes, "limit_bytes": self._max_bytes}
            return {**self._counts, **live}, memory

    def _refusal(self, size: int) -> OverloadedError | None:
        if size > self._max_bytes:
            return TooLargeError(
                f"the request's inputs take {size / _MB:.1f} MB, "
                f"and limits.max_memory_mb is {self._max_bytes / _MB:g}"
            )
        if self._running + len(self._unfetched) >= self._limits.max_requests:
            return OverloadedError(
                f"limits.max_requests of {self._limits.max_requests} is reached: "
                f"{self._running} are running and {len(self._unfetched)} wait to be fetched"
            )
        if self._held_bytes + size > self._max_bytes:
            return OverloadedError(
                f"limits.max_memory_mb of {self._max_bytes / _MB:g} is reached: "
                f"inputs and unfetched results hold {self._held_bytes / _MB:.1f} MB"
            )
        return None

    def _evict(self, spare: Request | None = None) -> None:
        """The result fetched last may exceed the share of fetched ones, but not the limit."""
        while self._fetched and next(iter(self._fetched)) is not spare:
            is_over_share = self._fetched_bytes > self._most_fetched_bytes
            is_over_limit = self._fetched_bytes + self._held_bytes > self._max_bytes
            if not is_over_limit and not (is_over_share and len(self._fetched) > 1):
                return
            self._drop_oldest_fetched()

    def _drop_oldest_fetched(self) -> None:
        request, _ = self._fetched.popitem(last=False)
        self._fetched_bytes -= request.size + _RESULT_OVERHEAD
        self._forget(request)

    def _forget(self, request: Request) -> None:
        del self._by_ticket[request.ticket]
        if request.identity:
            del self._by_id[request.identity[0]]

    def _has_expired(self, request: Request, now: float) -> bool:
        return now - request.finished_at >= self._limits.result_ttl_s

    def _announce_room(self) -> None:
        if self._waiting_for_room:
            with self._lock:
                callbacks, self._waiting_for_room = self._waiting_for_room, []
            for callback in callbacks:
                callback()
