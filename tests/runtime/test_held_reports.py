"""Reports on brief tasks share a write. Neither a slow task nor a death may cost them."""

import os
from contextlib import suppress

import pytest
from support.behaviour import module
from support.waiting import wait_until

import stagewise
from stagewise.executor.drivers.processes import _Process
from stagewise.executor.tensors.arena import nameless_file
from stagewise.executor.worker.notes import NOTES_BYTES, Notes, read_notes

STAGES = """
from stagewise.executor.worker import process
process._BRIEF_S = process._Process.longest_step_s = 60

def step(x, folder):
    gated(x, folder)
    if x == 7:
        ctypes.PyDLL(None).sleep(600)  # It keeps the interpreter's lock.
    if x == 8:
        time.sleep(600)
    return os._exit(1) if x == 9 else x

def garbling(x, folder):
    is_first_try = not Path(folder, "log").exists()
    for number in range(x):
        if is_first_try and number == 9:
            time.sleep(0.1)  # For the next step to arrive.
            garble_channel()
        if is_first_try and number == 16:
            note(folder, "log", number)
            time.sleep(600)
        yield number
"""


@pytest.fixture
def always_held(bench, monkeypatch):
    """Starts a worker to which every task is brief, however busy the machine is."""
    monkeypatch.setattr("stagewise.scheduler.machine.prefetch._BRIEF_S", 60)

    def start(look_s, function="step"):
        monkeypatch.setattr("stagewise.executor.drivers.processes._LOOK_S", look_s)
        with open(bench.folder / "stages.py", "a") as file:
            file.write(STAGES)
        modules = {"m": module(function, args=bench.args, worker={})}
        pipeline = bench.start(modules, limits={"stream_window": 64})
        pipeline.infer({"x": 0})
        return pipeline

    return start


def run_together(bench, pipeline, numbers):
    bench.hold(pipeline)
    tickets = [pipeline.run({"x": x}) for x in numbers]
    bench.open_gate()
    return tickets


def test_a_death_loses_no_held_report_and_is_blamed_on_the_running_call(bench, always_held):
    pipeline = always_held(600)
    one, two, poison, after = run_together(bench, pipeline, [1, 2, 9, 3])
    with pytest.raises(stagewise.ModuleError, match="tried 3 times"):
        pipeline.get_output(poison)
    assert [pipeline.get_output(ticket)["y"] for ticket in (one, two, after)] == [1, 2, 3]
    assert bench.lines() == ["0", "-1", "1", "2", "9", "9", "9", "3"]


@pytest.mark.parametrize("slow", [7, 8])
def test_a_call_that_turns_out_slow_does_not_keep_earlier_results(bench, always_held, slow):
    pipeline = always_held(0.01)
    one, two, _ = run_together(bench, pipeline, [1, 2, slow])
    assert [pipeline.get_output(ticket, timeout=30)["y"] for ticket in (one, two)] == [1, 2]
    wait_until(lambda: bench.lines()[-1] == str(slow))
    os.kill(pipeline.stats()["workers"]["m"]["pids"][0], 9)


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")
def test_a_held_report_does_not_overtake_replies_that_were_garbled(bench, always_held, monkeypatch):
    kill = _Process._kill_because

    def kill_late(link, cause):
        with suppress(AssertionError):
            wait_until(bench.lines, seconds=5)
        kill(link, cause)

    monkeypatch.setattr(_Process, "_kill_because", kill_late)
    chunks = always_held(600, "garbling").stream({"x": 20})
    for number in range(20):
        assert next(chunks) == {"y": number}


def test_a_held_result_does_not_miss_its_deadline(bench, always_held):
    pipeline = always_held(600)
    bench.hold(pipeline)
    ticket, _ = pipeline.run({"x": 1}, deadline=3), pipeline.run({"x": 7})
    bench.open_gate()
    assert pipeline.get_output(ticket)["y"] == 1
    os.kill(pipeline.stats()["workers"]["m"]["pids"][0], 9)


def test_notes_hold_seven_reports_that_fit_and_give_none_that_are_half_written():
    descriptor = nameless_file(NOTES_BYTES)
    with open(descriptor):
        notes = Notes(descriptor)
        assert not notes.hold(bytes(NOTES_BYTES))
        assert [notes.hold(b"%d" % number) for number in range(8)] == [True] * 7 + [False]
        assert read_notes(descriptor) == (0, b"0123456")
        os.pwrite(descriptor, b"x", 16)
        assert read_notes(descriptor) == (0, b"")
