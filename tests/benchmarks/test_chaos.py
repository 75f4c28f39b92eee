"""The checks of benchmarks/chaos.py pass on a small run, and notice what they look for."""

import mmap
import subprocess
import sys
from argparse import Namespace

import pytest
from support.examples import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the checks read /proc")


@pytest.fixture(autouse=True)
def checks_on_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_a_tiny_run_finds_no_fault():
    flags = ["--only", "streams,sessions", "--streams", "12", "--sessions", "24", "--kills", "2"]
    command = [sys.executable, ROOT / "benchmarks/chaos.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "12 right" in done.stdout


def test_a_session_that_starts_afresh_is_a_fault(monkeypatch):
    from endurance import kills

    forgetful = "python: stages.py:fold_state, outputs: [y, so_far]"
    monkeypatch.setattr(kills, "HELD", forgetful)
    assert kills.check_sessions(Namespace(sessions=3, kills=0, seed=0))["wrong or failed"] == 3


def test_memory_that_grows_is_a_fault(monkeypatch):
    from endurance import endless

    kept = []

    def memory_mb(pids, real=endless.memory_mb):
        # Fresh pages: malloc would reuse what earlier tests have freed.
        kept.append(mmap.mmap(-1, 2 << 20, mmap.MAP_PRIVATE))
        kept[-1].write(b"x" * (2 << 20))
        return real(pids)

    monkeypatch.setattr(endless, "memory_mb", memory_mb)
    faults = endless.check_endless(Namespace(seconds=0.5))
    assert faults["MB too much growth"] > 0 == faults["wrong"]
