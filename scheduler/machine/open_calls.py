"""Calls that stay open at a replica: generators, and readers with `iterate`.

The rules:
- An open call advances in steps. Each is a task, which ends when the module yields, needs an
  element that it has not been sent, or returns. Between steps its replica runs other tasks.
- A generator gets a step only if its channel has credit. With more credit, a quick one gives
  several elements in a step. Each is sent and committed as soon as it is made.
- After a death it is opened again and fed what it had read. The elements that it had given are
  passed over, and must have the same digest. One with side effects fails instead.
- One that gives a checkpoint with each element is sent those, and goes on after its last.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..errors import ModuleError, StagewiseError
from ..values import Value, count_items
from .messages import Progress, Row, Step
from .runs import Run
from .state import Call, Phase, Replica, Shared
from .streams import Channel, Cursor, Items, Next, Waiter

if TYPE_CHECKING:
    from .flow import Flow

MAX_ATTEMPTS = 3
# How much of what a call has read is kept, to feed it again after a death.
REPLAY_BYTES = 64 << 20
# Steps that may be under way at once, which hides the time that dispatch takes.
_STEPS_AHEAD = 2
_ELEMENTS_A_STEP = 8


class _Feed:
    """One `iterate` input."""

    def __init__(self, source: Cursor | Items) -> None:
        self.source = source
        # Every element so far, while that is within the limit.
        self.log: list[Value | None] = []
        # Counts of elements: taken from the source, and committed there.
        self.taken = self.committed = 0
        # In this attempt: how many the replica has been sent and has read.
        self.sent = self.read = 0

    def look(self) -> Next:
        return Next.READY if self.sent < self.taken else self.source.look()


class OpenCall(Run):
    """One call of a generator or an `iterate` reader. Raises ValueError as `FanOut` does."""

    def __init__(self, flow: "Flow", shared: Shared, call: Call) -> None:
        super().__init__(flow, call.frame)
        self._shared, self._call = shared, call
        self._head = head = call.vertex.stage.head
        self.module = head.name
        self._feeds: dict[int, _Feed] = {}
        inputs: list[Any] = call.inputs
        for at, slot in enumerate(call.vertex.stage.slots):
            if slot.port in head.iterate and (value := inputs[at]) is not None:
                if type(value) is not Cursor and count_items(value) is None:
                    raise ValueError(f"cannot iterate over {slot.port!r}, which is a scalar")
                self._feeds[at] = _Feed(
                    self._read(value) if type(value) is Cursor else Items(value)
                )
        if head.signature.yields:
            self.channel = Channel(flow, self, call.vertex.window)
        self._keeps_log, self._log_bytes = not head.side_effects, 0
        # The elements that have been committed, and their digest.
        self._given, self._digest = 0, b""
        self._checkpoints = bytearray()
        self._deaths = 0
        # The steps under way, and how many elements each may still give.
        self._steps: dict[Call, int] = {}
        self._reset()
        self.request.open_calls[self] = None

    def _reset(self) -> None:
        self._id = self._flow.new_id()
        self.replica: Replica | None = None
        self._is_opening = True
        self._has_returned = self._has_resumed = False
        self._at_replica = 0
        self._made = self._given if self._checkpoints else 0
        self._wanted: list[_Feed] = []
        for feed in self._feeds.values():
            feed.sent = feed.read = 0

    def on_sent(self, replica: Replica) -> None:
        self.replica = replica
        replica.open_calls[self._id] = self
        self._at_replica += 1

    def on_retired(self) -> None:
        """A step's task has left the replica. Only after the last may the call be closed."""
        self._at_replica -= 1
        if self not in self.request.open_calls:
            self._close_at_replica()

    def on_resumed(self) -> None:
        self._has_resumed = True
        self.wake()

    def on_yielded(self, step: Call, results: Row, progress: Progress) -> None:
        self._steps[step] -= 1
        self._on_element(results, progress)

    def on_progress(self, step: Call, results: Row, progress: Progress) -> None:
        del self._steps[step]
        if progress.cache_bytes and self.replica:
            self.replica.cache_bytes[step.vertex.stage] = progress.cache_bytes
        feeds = list(self._feeds.values())
        for feed, read in zip(feeds, progress.read, strict=True):
            feed.read = read
            while feed.committed < read:
                feed.committed += 1
                feed.source.commit()
        is_replaying = any(feed.sent < feed.taken for feed in feeds)
        is_too_much = self._shared.replay_bytes > self._shared.max_bytes // 2
        if self._log_bytes and (self._log_bytes > REPLAY_BYTES or is_too_much) and not is_replaying:
            self._drop_log()
        self._wanted = [feeds[at] for at in progress.wanted]
        self._has_returned = progress.has_ended
        if progress.has_ended and self._made < self._given:
            self.fail(self._mismatch(f"it ended after {self._made} elements"))
        elif progress.has_ended:
            self._end(results)
        elif not progress.wanted:
            self._on_element(results, progress)
        self.wake()

    def on_died(self, text: str, *, is_blamed: bool, has_begun: bool) -> None:
        self._withdraw_steps()
        self.replica = None
        self._deaths += is_blamed
        if self.error or self.is_over or self.request.finished:
            return
        if self._head.side_effects and has_begun:
            reason = "it has side effects, so the call is not tried again"
        elif not self._keeps_log and any(feed.taken for feed in self._feeds.values()):
            reason = (
                f"it had read more than is kept for a retry ({REPLAY_BYTES >> 20} MB for a call, "
                "and half of limits.max_memory_mb for all)"
            )
        elif self._deaths >= MAX_ATTEMPTS:
            reason = f"the call was tried {MAX_ATTEMPTS} times"
        else:
            self._reset()
            self.wake()
            return
        self.fail(ModuleError(f"{text}; {reason}", self._head.name))

    def take_error(self, call: Call, error: StagewiseError) -> bool:
        self.fail(error)
        return True

    def fail(self, error: StagewiseError) -> None:
        self.close()
        super().fail(error)

    def close(self) -> None:
        if self in self.request.open_calls:
            del self.request.open_calls[self]
            self._withdraw_steps()
            self._drop_log()
            self._close_at_replica()

    def _work(self) -> None:
        ahead, most = self._pace()
        while len(self._steps) < ahead:
            if self._wanted and not (self._has_news() or self._has_resumed):
                return
            promised = sum(self._steps.values())
            # Elements that are made again after a death are passed over, and need no credit.
            if (credit := self._given - self._made - promised) <= 0:
                credit = self.channel.credit(promised) if self.channel else 1
            if credit <= 0:
                return
            self._issue_step(min(credit, most))
            if self.error or self.request.finished:
                return

    def _pace(self) -> tuple[int, int]:
        """How many steps may be under way, and how many elements each may give."""
        replica = self.replica
        # A reader's step depends on the last one's report. In a cluster, a `Yielded` could be
        # overtaken by the report that follows it.
        if replica is None or self._feeds or replica.node:
            return 1, 1
        # The timeout is for each element.
        most = _ELEMENTS_A_STEP if self._head.timeout_s is None else 1
        # Few at first, so that they do not compete with the first element's way to its caller.
        if self._made < _ELEMENTS_A_STEP:
            return 1, min(most, self._made or 1)
        # With concurrency, two steps would run at the same time.
        return _STEPS_AHEAD if replica.worker.concurrency == 1 else 1, most

    def _has_news(self) -> bool:
        found = [feed.look() for feed in self._wanted]
        if Next.READY in found or Next.END in found:
            return True
        for feed in self._wanted:
            if isinstance(feed.source, Cursor) and (error := feed.source.channel.error):
                self.fail(error)
        return False

    def _issue_step(self, most: int) -> None:
        if self.error:
            return
        self._has_resumed = False
        call, step = self._call, Step(self._id, self._is_opening, most=most)
        inputs: Row = []
        if self._is_opening:
            self._is_opening, step.iterated = False, list(self._feeds)
            step.resumes_from = bytes(self._checkpoints)
            inputs = [None if at in self._feeds else value for at, value in enumerate(call.inputs)]
        for feed in self._feeds.values():
            elements = self._next_elements(feed)
            inputs += elements
            step.counts.append(len(elements))
            step.ends.append(feed.look() is Next.END)
        new = self._flow.new_call(call.frame, call.vertex, inputs, self, call.item)
        new.step, new.replica, new.deaths = step, self.replica, self._deaths
        if self._head.traits.batches_steps:
            # So it keeps its place in the batch, and later calls wait until one is free.
            new.rank = call.rank
        self._steps[new] = most
        self._flow.queues.enqueue(new)

    def _next_elements(self, feed: _Feed) -> Row:
        most = feed.read + self._shared.limits.stream_window
        if self._head.timeout_s is not None:
            # The timeout is for each element, so a step must not cover several.
            most = feed.sent + (feed in self._wanted)
        elements: Row = []
        while feed.sent < most and feed.look() is Next.READY:
            if feed.sent == feed.taken:
                feed.taken += 1
                elements.append(feed.source.take())
                self._keep(feed, elements[-1])
            else:
                elements.append(feed.log[feed.sent])
            feed.sent += 1
        return elements

    def _keep(self, feed: _Feed, element: Value | None) -> None:
        if self._keeps_log:
            feed.log.append(element)
            self._flow.leases.hold_all(self.request, [element])
            self._log_bytes += (size := self._flow.leases.cost_of([element]))
            self._shared.replay_bytes += size

    def _drop_log(self) -> None:
        self._shared.replay_bytes -= self._log_bytes
        self._keeps_log, self._log_bytes = False, 0
        for feed in self._feeds.values():
            self._flow.leases.drop_all(self.request, feed.log)
            feed.log = []

    def _on_element(self, row: Row, progress: Progress) -> None:
        assert self.channel is not None
        digest = progress.digest
        self._checkpoints += progress.checkpoint or b""
        self._made += 1
        if self._made > self._given:
            self._given, self._digest, self._deaths = self._made, digest, 0
            self.channel.append(row)
        elif self._made == self._given and digest != self._digest:
            self.fail(self._mismatch(f"its first {self._given} elements differed"))

    def _mismatch(self, what: str) -> ModuleError:
        name = self._head.name
        return ModuleError(
            f"module {name!r} was run again after its process died, and {what}; two runs are "
            "never spliced, so seed it, or declare `side_effects: true`",
            name,
        )

    def _end(self, results: Row) -> None:
        self.close()
        self._finish()
        self._flow.deliver(self._call, results)

    def _report(self, error: StagewiseError) -> None:
        owner = self._call.owner
        if not (owner and owner.take_error(self._call, error)):
            super()._report(error)

    def _may_stop(self, channel: Channel) -> bool:
        return channel.was_stopped or not (self._head.side_effects or self._call.vertex.runs_to_end)

    def _stop(self) -> None:
        self._end([None] * len(self._call.vertex.keep))

    def _blockers(self) -> Iterable[Waiter]:
        if self._steps:
            return ()
        sources = [feed.source for feed in self._wanted]
        starved = [s.channel.source for s in sources if type(s) is Cursor and s.is_starved()]
        if sources and len(starved) == len(sources):
            return starved
        return self.channel.lagging_readers() if self.channel else ()

    def _withdraw_steps(self) -> None:
        steps, self._steps = self._steps, {}
        self._flow.queues.withdraw(steps)

    def _close_at_replica(self) -> None:
        replica = self.replica
        if replica and not self._at_replica:
            self.replica = None
            del replica.open_calls[self._id]
            if replica.phase is not Phase.KILLED and not self._has_returned:
                self._flow.send_close(replica, self._call, self._id)
