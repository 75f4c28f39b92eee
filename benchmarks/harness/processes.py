"""A system's processes: started, paused, weighed and ended together. Reads /proc."""

import os
import signal
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


class BenchError(Exception):
    pass


class Family:
    """A command's process and all its descendants."""

    def __init__(
        self, command: Sequence[object], variables: dict[str, str], log: Path, **settings: Any
    ) -> None:
        self.log = log
        with log.open("w") as stream:
            self.root = subprocess.Popen(
                [str(part) for part in command],
                env=variables,
                cwd=log.parent,
                stdout=stream,
                stderr=stream,
                start_new_session=True,
                **settings,
            )
        # By id, when each began: an id alone may have passed to a stranger.
        self._births: dict[int, int] = {}

    def pids(self) -> list[int]:
        children, births = defaultdict(list), {}
        found = {self.root.pid} if self.root.returncode is None else set()
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                with open(f"/proc/{pid}/stat", "rb") as file:
                    fields = file.read().rpartition(b")")[2].split()
                children[int(fields[1])].append(pid)
                births[pid] = int(fields[19])
                if self._births.get(pid) == births[pid]:
                    found.add(pid)
        queue = list(found)
        while queue:
            queue += (new := [pid for pid in children[queue.pop()] if pid not in found])
            found.update(new)
        self._births = {pid: births[pid] for pid in found if pid in births}
        return list(self._births)

    def signal(self, number: signal.Signals) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def last_words(self) -> str:
        return self.log.read_text(errors="replace")[-3000:]

    def stop(self) -> None:
        self.signal(signal.SIGCONT)
        self.root.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.root.wait(10)
        self.signal(signal.SIGKILL)
        self.root.wait()


def cpu_seconds(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        with suppress(OSError):
            total += time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid gives.
    return total


def busy_seconds() -> float:
    """The time for which our cores have run anything, or been taken by the hypervisor."""
    cores, ticks = {f"cpu{core}" for core in os.sched_getaffinity(0)}, 0
    for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in cores:
            ticks += sum(int(fields[index]) for index in (0, 1, 2, 5, 6, 7))
    return ticks / os.sysconf("SC_CLK_TCK")


def pss_mb(pids: Iterable[int]) -> float:
    """Includes the client's part of the libraries that it shares, which would flatter Stagewise."""
    ours = memory_kb(os.getpid())
    shared = ours["Pss"] - ours["Private_Clean"] - ours["Private_Dirty"]
    return (shared + sum(memory_kb(pid).get("Pss", 0) for pid in pids)) / 1024


def memory_kb(pid: int) -> dict[str, int]:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return {name.rstrip(":"): int(size) for name, size, _ in map(str.split, lines)}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
