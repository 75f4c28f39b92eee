"""A system that has been started: a server with its client, or a library in a loop of its own."""

import asyncio
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from .connections import CallFailed
from .load import PATIENCE_S, Client, Timings
from .processes import BenchError, Family

START_S = 180


class Running:
    # The first holds the process that takes the requests.
    families: list[Family]

    async def turn(self, concurrency: int, seconds: float, *, apart: bool = False) -> Timings:
        raise NotImplementedError

    async def ready(self) -> None:
        raise NotImplementedError

    def pids(self) -> list[int]:
        return [pid for family in self.families for pid in family.pids()]

    def stop(self) -> None:
        for family in self.families:
            family.stop()


class Server(Running):
    def __init__(self, family: Family, client: Client) -> None:
        self.families, self.client = [family], client

    async def turn(self, concurrency: int, seconds: float, *, apart: bool = False) -> Timings:
        return await self.client.closed_loop(concurrency, seconds, apart=apart)

    async def ready(self) -> None:
        """A server is ready when it gives a right answer."""
        deadline = monotonic() + START_S
        while True:
            try:
                await self.turn(1, 0)
                return
            except (OSError, CallFailed) as error:
                is_broken = self.families[0].root.poll() is not None or "/1.1 500" in str(error)
                if is_broken or monotonic() > deadline:
                    raise BenchError(f"it did not start: {error}") from None
            await asyncio.sleep(0.2)


class Library(Running):
    """Processes that run `peers.turns.take_turns`, side by side."""

    def __init__(
        self,
        command: Sequence[object],
        variables: dict[str, str],
        folder: Path,
        *,
        copies: int = 1,
        least: int = 1,
    ) -> None:
        self.families, self._least = [], least
        self._replies: list[Any] = []
        for copy in range(copies):
            ours, theirs = os.pipe()
            own = variables | {"BENCH_REPLIES": str(theirs)}
            log = folder / f"output{copy}.log"
            self.families.append(
                Family(command, own, log, stdin=subprocess.PIPE, pass_fds=[theirs], bufsize=0)
            )
            os.close(theirs)
            self._replies.append(open(ours))  # noqa: SIM115  # Closed by `stop`.

    async def turn(self, concurrency: int, seconds: float, *, apart: bool = False) -> Timings:
        # A turn of no length is a warm-up, and need not cover every request.
        return await self._ask(concurrency, seconds, self._least if seconds else 1, PATIENCE_S)

    async def ready(self) -> None:
        await self._ask(1, 0, 1, START_S)

    async def _ask(self, concurrency: int, seconds: float, least: int, patience: float) -> Timings:
        order = json.dumps({"concurrency": concurrency, "seconds": seconds, "least": least})
        for family in self.families:
            assert family.root.stdin
            family.root.stdin.write(f"{order}\n".encode())
        async with asyncio.timeout(seconds + patience):
            lines = [await asyncio.to_thread(replies.readline) for replies in self._replies]
        if not all(lines):
            raise BenchError("its process ended")
        parts = [Timings(**json.loads(line)) for line in lines]
        latencies = [latency for part in parts for latency in part.latencies]
        return Timings(latencies, sum(part.rate for part in parts))

    def stop(self) -> None:
        super().stop()
        for replies in self._replies:
            replies.close()
