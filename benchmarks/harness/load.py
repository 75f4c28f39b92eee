"""The client of every server: a closed loop, and an open one for overload."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
from peers.stream_steps import ELEMENTS

from .connections import CallFailed, Connection
from .protocols import Script, Wire
from .workloads import REQUESTS_A_SESSION

MAX_REQUESTS = 2_000_000
MAX_UNANSWERED = 120_000
# How long a server may take over what is in flight when a turn ends.
PATIENCE_S = 90
# Overload is measured once the server starts to refuse, or after this long if it never does.
MAX_LEAD_IN_S = 6
# Any other failure is a fault.
REFUSAL = "limits.max_"


@dataclass
class Timings:
    latencies: list[float]
    rate: float
    # Those that opened a connection. They cost CPU time, and are in neither figure.
    untimed_calls: int = 0


@dataclass
class Flood:
    """Requests a second, and how long a refusal took from when its request was due."""

    offered: float
    completed: float
    refused: float
    refusal_p50_ms: float
    refusal_p99_ms: float


class Client:
    round_size = 1

    def __init__(self, port: int, wire: Wire, script: Script) -> None:
        self._port, self._wire, self._script = port, wire, script
        self._numbers = count()

    @asynccontextmanager
    async def _connect(
        self, number: int, seconds: float, kind: type[Connection] | None = None
    ) -> AsyncIterator[list[Connection]]:
        kind = kind or self._wire.connection
        async with asyncio.timeout(seconds + PATIENCE_S), AsyncExitStack() as stack:
            # A collection over thousands of waiting calls would stall the client.
            gc.disable()
            stack.callback(gc.enable)
            connections = []
            for _ in range(number):
                connections.append(await kind.open(self._port, self._wire.path))
                stack.push_async_callback(connections[-1].close)
            # A new connection's first call pays for its handshake.
            await asyncio.gather(*map(self._round, connections, count()))
            yield connections

    async def _call(self, connection: Connection) -> float:
        return await self._send(connection, next(self._numbers) % len(self._script.requests))

    async def _round(self, connection: Connection, caller: int) -> list[float]:
        """What a caller does without a break: the latency of each thing that counts in the rate."""
        return [await self._call(connection)]

    async def _send(self, connection: Connection, index: int) -> float:
        began = perf_counter()
        reply = await connection.call(self._script.requests[index])
        latency = perf_counter() - began
        self._script.check(index, reply)
        return latency

    async def closed_loop(self, concurrency: int, seconds: float, *, apart: bool) -> Timings:
        """Keeps `concurrency` requests in flight, each on its own connection if `apart`.

        The time runs until the last reply, so no work is done outside it.
        """
        latencies: list[float] = []

        async def keep_calling(connection: Connection, caller: int) -> None:
            for _ in range(MAX_REQUESTS // concurrency):
                latencies.extend(await self._round(connection, caller))
                if perf_counter() >= end:
                    return

        number = concurrency if apart or not self._wire.connection.multiplexes else 1
        async with self._connect(number, seconds) as connections:
            start = perf_counter()
            end = start + seconds
            callers = (keep_calling(connections[at % number], at) for at in range(concurrency))
            await asyncio.gather(*callers)
            rate = len(latencies) / (perf_counter() - start)
            return Timings(latencies, rate, number * self.round_size)

    async def open_loop(self, rate: float, seconds: float) -> Flood:
        """Sends at `rate` whether or not replies come, and counts over the last `seconds`."""
        sent = completed = refused = 0
        refusals: list[float] = []

        async def call(connection: Connection, due: float) -> None:
            nonlocal completed, refused
            try:
                await self._call(connection)
                completed += 1
            except CallFailed as failure:
                if REFUSAL not in str(failure):
                    raise
                refused += 1
                refusals.append(perf_counter() - due)

        async def send_for(limit: float, *, or_first_refusal: bool = False) -> float:
            nonlocal sent
            began = perf_counter()
            while (now := perf_counter()) < began + limit and not (or_first_refusal and refused):
                room = min(completed + refused + MAX_UNANSWERED, MAX_REQUESTS)
                for _ in range(min(int((now - start) * rate), room) - sent):
                    calls.create_task(call(connection, start + sent / rate))
                    sent += 1
                await asyncio.sleep(0.002)
            return now - began

        async with (
            self._connect(1, MAX_LEAD_IN_S + seconds, self._wire.pool) as (connection,),
            asyncio.TaskGroup() as calls,
        ):
            start = perf_counter()
            await send_for(MAX_LEAD_IN_S, or_first_refusal=True)
            before = sent, completed, refused
            elapsed = await send_for(seconds)
            after = sent, completed, refused
        rates = [(late - early) / elapsed for early, late in zip(before, after, strict=True)]
        waits = refusals[before[2] : after[2]] or [0]
        return Flood(*rates, *np.percentile(waits, [50, 99]) * 1e3)


class StreamClient(Client):
    """The rate counts elements, and the latency is the time to the first."""

    round_size = ELEMENTS

    async def _round(self, connection: Any, caller: int) -> list[float]:
        index = next(self._numbers) % len(self._script.requests)
        began = perf_counter()
        replies = await connection.gather(self._script.requests[index], ELEMENTS)
        self._script.check(index, replies.messages)
        return [replies.first_at - began] * ELEMENTS


class SessionClient(Client):
    """Each caller has a session, which it takes from start to end, again and again."""

    round_size = REQUESTS_A_SESSION

    async def _round(self, connection: Connection, caller: int) -> list[float]:
        first = caller * REQUESTS_A_SESSION
        return [await self._send(connection, first + turn) for turn in range(REQUESTS_A_SESSION)]
