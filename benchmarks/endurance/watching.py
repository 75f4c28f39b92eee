"""Starting a pipeline, and watching its processes. Reads /proc."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.processes import memory_kb

import stagewise
from stagewise.client import RemotePipeline

PATIENCE_S = 60


@contextmanager
def pipeline_file(text: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stages.py").write_text(Path(__file__).with_name("stages.py").read_text())
        (path := Path(folder, "pipeline.yaml")).write_text(f"name: chaos\n{text}")
        yield path


@contextmanager
def serving(text: str) -> Iterator[tuple[int, RemotePipeline]]:
    with pipeline_file(text) as path:
        command = [sys.executable, "-m", "stagewise", "serve", str(path)]
        flags = ["--port", "0", "--log-level", "error", "--grace", "0"]
        with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                with stagewise.Client(server.stdout.readline().split()[-1]) as client:
                    yield server.pid, client.pipeline("chaos")
            finally:
                server.terminate()


def wait_until(condition: Callable[[], object], what: str) -> None:
    ends_at = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > ends_at:
            raise TimeoutError(f"waited {PATIENCE_S} s for {what}")
        time.sleep(0.005)


def kill_one(pipeline: RemotePipeline, chance: random.Random) -> float:
    """Seconds from the kill until the worker's new process is ready."""
    name, worker = chance.choice(sorted(pipeline.stats()["workers"].items()))
    victim = chance.choice(worker["pids"])
    killed_at = time.monotonic()
    os.kill(victim, signal.SIGKILL)

    def has_recovered() -> bool:
        now = pipeline.stats()["workers"][name]
        return victim not in now["pids"] and now["ready"] == now["replicas"]

    wait_until(has_recovered, f"worker {name!r} to come back")
    return time.monotonic() - killed_at


def processes_of(pipeline: stagewise.Pipeline) -> list[int]:
    workers = pipeline.stats()["workers"].values()
    return [os.getpid(), *(pid for worker in workers for pid in worker["pids"])]


def memory_mb(pids: list[int]) -> float:
    """Heaps, and all of the shared memory, mapped or not.

    The pages of libraries are left out, since other programs change our share of them.
    """
    heaps = sum(each["Pss_Anon"] + each["SwapPss"] for each in map(memory_kb, pids))
    blocks = {}
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:"):
                blocks[link.stat().st_ino] = link.stat().st_blocks
    return (heaps + sum(blocks.values()) / 2) / 1024
