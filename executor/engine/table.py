"""The request table: decides whether there is room for a request, and keeps its result."""

from collections import OrderedDict
from time import monotonic

from ...scheduler.errors import (
    CancelledError,
    DeadlineError,
    InputError,
    NotFoundError,
    OverloadedError,
    TooLargeError,
    UnavailableError,
)
from ...scheduler.graph import Limits
from .request import ADMITTED, DONE, WAITING, Outcome, Request

OUTCOMES = ("ok", "failed", "cancelled", "deadline", "unavailable")
_NAMES = {
    type(None): "ok",
    CancelledError: "cancelled",
    DeadlineError: "deadline",
    UnavailableError: "unavailable",
}
_SMALL_BYTES = 64 << 10
_MB = 1 << 20
# What a result costs beyond its tensors. It bounds the number of fetched results that are kept.
_RESULT_OVERHEAD = 4096
# Requests that wait for room may number this many, and hold the memory limit or else this much.
MAX_WAITING = 4096
_LEAST_WAITING_BYTES = 64 * _MB


def outcome_name(outcome: Outcome) -> str:
    return _NAMES.get(type(outcome.error), "failed")


class RequestTable:
    """A request counts against the limits from `admit` until it is fetched or expires.

    One that is not to be kept counts only until it finishes.
    """

    def __init__(self, limits: Limits, max_bytes: int, fetched_bytes: int) -> None:
        self.limits = limits
        self.max_bytes = max_bytes
        self._most_fetched_bytes = fetched_bytes
        # Every request that runs, and every result that is kept.
        self.by_ticket: dict[str, Request] = {}
        self._by_id: dict[str, Request] = {}
        # Oldest first, each with the bytes that its front holds meanwhile.
        self.waiting: OrderedDict[Request, int] = OrderedDict()
        # In the order of finishing, and of fetching.
        self._unfetched: OrderedDict[Request, None] = OrderedDict()
        self._fetched: OrderedDict[Request, None] = OrderedDict()
        self.last_result_bytes = 0
        # What the sessions' state takes.
        self.state_bytes = 0
        self._running = 0
        self._held_bytes = 0
        self._waiting_bytes = 0
        self._fetched_bytes = 0
        self._counts: dict[str, int] = dict.fromkeys(("accepted", "refused", *OUTCOMES), 0)
        # From acceptance to outcome, summed over the requests with each outcome.
        self.seconds = dict.fromkeys(OUTCOMES, 0.0)

    def repeated_by(self, identity: tuple[str, bytes]) -> Request | None:
        """The earlier request with this `request_id`."""
        self.expire()
        earlier = self._by_id.get(identity[0])
        if earlier and earlier.streams:
            text = (
                f"request_id {identity[0][:200]!r} is that of a stream, whose chunks are not kept"
            )
            raise InputError(text)
        if earlier and earlier.identity != identity:
            raise InputError(
                f"request_id {identity[0][:200]!r} was used with other inputs, outputs or session "
                "fields, or without streaming"
            )
        return earlier

    def refusal(self, request: Request) -> OverloadedError | None:
        size = self._charge(request)
        if size > self.max_bytes:
            return TooLargeError(
                f"the request's inputs take {size / _MB:.1f} MB, "
                f"and limits.max_memory_mb is {self.max_bytes / _MB:g}"
            )
        if refusal := self.refusal_by_count():
            return refusal
        if self._held_bytes + self.state_bytes + size > self.max_bytes:
            return OverloadedError(
                f"limits.max_memory_mb of {self.max_bytes / _MB:g} is reached: "
                f"inputs and unfetched results hold {self._held_bytes / _MB:.1f} MB"
                + (f", and sessions {self.state_bytes / _MB:.1f} MB" if self.state_bytes else "")
            )
        return None

    def refusal_by_count(self) -> OverloadedError | None:
        if self._running + len(self._unfetched) < self.limits.max_requests:
            return None
        return OverloadedError(
            f"limits.max_requests of {self.limits.max_requests} is reached: "
            f"{self._running} are running and {len(self._unfetched)} wait to be fetched"
        )

    def has_ample_room(self, request: Request, pending: int) -> bool:
        """Half of each limit is the margin for what other threads do meanwhile."""
        each = max(self.last_result_bytes, _SMALL_BYTES)
        size = self._held_bytes + self.state_bytes + (pending + 1) * each
        count = self._running + len(self._unfetched) + pending + 1
        is_small = request.size <= _SMALL_BYTES and not self.waiting
        return is_small and 2 * count <= self.limits.max_requests and 2 * size <= self.max_bytes

    def refuse(self, error: OverloadedError) -> OverloadedError:
        self._counts["refused"] += 1
        return error

    def wait(self, request: Request, held_bytes: int) -> None:
        """Raises OverloadedError. Requests whose callers hold their own bytes are not limited."""
        most_bytes = max(self.max_bytes, _LEAST_WAITING_BYTES)
        is_full = len(self.waiting) >= MAX_WAITING or self._waiting_bytes + held_bytes > most_bytes
        if is_full and held_bytes and self.waiting:
            text = (
                f"too much waits for room already: {len(self.waiting)} requests of {MAX_WAITING}, "
                f"with {self._waiting_bytes / _MB:.1f} MB of {most_bytes / _MB:g}"
            )
            raise self.refuse(OverloadedError(text))
        self.waiting[request] = held_bytes
        self._waiting_bytes += held_bytes
        if request.identity:
            self._by_id[request.identity[0]] = request
        request.advance(WAITING)

    def stop_waiting(self, request: Request) -> None:
        self._waiting_bytes -= self.waiting.pop(request)
        if request.identity:
            del self._by_id[request.identity[0]]

    def admit(self, request: Request) -> None:
        request.size, request.accepted_at = self._charge(request), monotonic()
        self._counts["accepted"] += 1
        self._running += 1
        self._held_bytes += request.size
        self.by_ticket[request.ticket] = request
        if request.identity:
            self._by_id[request.identity[0]] = request
            request.keep = True
        if self._fetched:
            self._evict()
        request.advance(ADMITTED)

    def finish(self, request: Request, size: int) -> None:
        """The admitted request has its outcome, of `size` bytes."""
        name = outcome_name(request.outcome)
        self._counts[name] += 1
        self._running -= 1
        self._held_bytes -= request.size
        request.size, request.finished_at = size, monotonic()
        self.seconds[name] += request.finished_at - request.accepted_at
        if name == "ok":
            self.last_result_bytes = size
        if request.keep:
            self._unfetched[request] = None
            self._held_bytes += size
        else:
            del self.by_ticket[request.ticket]

    def find(self, ticket: str) -> Request:
        request = self.by_ticket.get(ticket) if isinstance(ticket, str) else None
        if not (request and request.keep) or self._has_expired(request, monotonic()):
            raise NotFoundError(
                f"there is no request with ticket {str(ticket)[:64]!r}; a result is kept for "
                f"{self.limits.result_ttl_s:g} s, or once fetched until its memory is needed"
            )
        return request

    def note_fetched(self, request: Request) -> None:
        if self._unfetched.pop(request, True) is None:
            self._held_bytes -= request.size
            self._fetched[request] = None
            self._fetched_bytes += request.size + _RESULT_OVERHEAD
            self._evict(spare=request)

    def expire(self, now: float | None = None) -> float | None:
        """Drops the results whose time is up. Returns the seconds until the next one's is."""
        now = now or monotonic()
        while self._unfetched and self._has_expired(next(iter(self._unfetched)), now):
            request, _ = self._unfetched.popitem(last=False)
            self._held_bytes -= request.size
            self._forget(request)
        while self._fetched and self._has_expired(next(iter(self._fetched)), now):
            self._drop_oldest_fetched()
        firsts = [next(iter(kept)).finished_at for kept in (self._unfetched, self._fetched) if kept]
        return min(firsts) + self.limits.result_ttl_s - now if firsts else None

    def stats(self) -> tuple[dict[str, int], dict[str, int]]:
        """Of requests, and of memory."""
        live = {"running": self._running, "unfetched": len(self._unfetched)}
        memory = {"held_bytes": self._held_bytes + self.state_bytes, "limit_bytes": self.max_bytes}
        return {**self._counts, **live}, memory

    def _charge(self, request: Request) -> int:
        """Small inputs may have a large result, which needs its room too."""
        if request.keep and self._held_bytes:
            return max(request.size, min(self.last_result_bytes, self.max_bytes))
        return request.size

    def _evict(self, spare: Request | None = None) -> None:
        """The result fetched last may exceed the share of fetched ones, but not the limit."""
        while self._fetched and next(iter(self._fetched)) is not spare:
            is_over_share = self._fetched_bytes > self._most_fetched_bytes
            is_over_limit = self._fetched_bytes + self._held_bytes > self.max_bytes
            if not is_over_limit and not (is_over_share and len(self._fetched) > 1):
                return
            self._drop_oldest_fetched()

    def _drop_oldest_fetched(self) -> None:
        request, _ = self._fetched.popitem(last=False)
        self._fetched_bytes -= request.size + _RESULT_OVERHEAD
        self._forget(request)

    def _forget(self, request: Request) -> None:
        del self.by_ticket[request.ticket]
        if request.identity:
            del self._by_id[request.identity[0]]

    def _has_expired(self, request: Request, now: float) -> bool:
        return request.state == DONE and now - request.finished_at >= self.limits.result_ttl_s
