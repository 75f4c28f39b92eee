"""Reads this process's clocks and memory."""

import mmap
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path


class Stopwatch:
    """Measures compute time and wait time since it was created."""

    def __init__(self) -> None:
        self._sleeps = _sleeps()
        self._run_queue_s = _run_queue_s()
        self._cpu_s = time.process_time()
        self._wall_s = time.perf_counter()

    def read(self) -> tuple[float, float]:
        """Seconds spent computing, and waiting. Time spent queued for a core counts as neither."""
        wall_s = time.perf_counter() - self._wall_s
        cpu_s = time.process_time() - self._cpu_s
        if self._sleeps and _sleeps() == self._sleeps:
            return cpu_s, 0.0
        return cpu_s, max(0.0, wall_s - cpu_s - (_run_queue_s() - self._run_queue_s))


def private_bytes(pid: int | str = "self") -> int:
    """The memory that another replica would need again. Without /proc, this process's peak."""
    with suppress(OSError):
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        return (resident - shared) * mmap.PAGESIZE
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def uses_a_gpu() -> bool:
    with suppress(OSError):
        return b"/dev/nvidia" in Path("/proc/self/maps").read_bytes()
    return False


def _sleeps() -> int:
    """How often the process gave up its core. Always 0 on a system that does not count."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _run_queue_s() -> float:
    with suppress(OSError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
