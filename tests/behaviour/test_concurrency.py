"""Calls that run at once in one replica, and cancels that reach running code."""

import pytest
from support.behaviour import in_both_modes, streaming
from support.waiting import wait_until

import stagewise


@in_both_modes
@pytest.mark.parametrize("function", ["meet", "meet_async"])
def test_calls_run_at_once(bench, mode, function):
    meeting = streaming(function, args={**bench.args, "calls": 20}, concurrency=20)
    pipeline = bench.start({"meet": meeting}, mode=mode)
    tickets = [pipeline.run({"x": x}) for x in range(20)]
    assert [pipeline.get_output(ticket)["y"] for ticket in tickets] == list(range(20))


def test_no_more_calls_run_than_the_concurrency(bench):
    waiting = streaming("until_cancelled", args=bench.args, concurrency=3)
    pipeline = bench.start({"wait": waiting})
    tickets = [pipeline.run({"x": -1}) for _ in range(5)]
    wait_until(lambda: len(bench.lines()) == 3)
    assert pipeline.stats()["stages"]["wait"]["queued"] == 2
    pipeline.cancel(tickets[0])
    wait_until(lambda: bench.lines() == ["began"] * 3 + ["ended", "began"])


def test_calls_that_died_together_are_retried_alone(bench):
    meeting = streaming("meet_or_die", args={**bench.args, "calls": 4}, concurrency=4)
    pipeline = bench.start({"meet": meeting})
    guilty, *others = [pipeline.run({"x": x}) for x in (-1, 1, 2, 3)]
    assert [pipeline.get_output(ticket)["y"] for ticket in others] == [1, 2, 3]
    with pytest.raises(stagewise.ModuleError, match="tried 3 times"):
        pipeline.get_output(guilty)
    assert sorted(map(int, bench.lines())) == [-1, -1, -1, 1, 1, 2, 2, 3, 3]


@in_both_modes
@pytest.mark.parametrize(
    ("function", "keys"),
    [
        ("until_cancelled", {}),
        ("until_cancelled", {"side_effects": True}),
        ("sleep_until_cancelled", {"concurrency": 2}),
    ],
)
def test_a_cancel_and_a_deadline_reach_running_code(bench, mode, function, keys):
    pipeline = bench.start({"wait": streaming(function, args=bench.args, **keys)}, mode=mode)
    pipeline.cancel(bench.hold(pipeline))
    wait_until(lambda: bench.lines() == ["began", "ended"])
    with pytest.raises(stagewise.DeadlineError):
        pipeline.infer({"x": -1}, deadline=1)
    wait_until(lambda: bench.lines() == ["began", "ended"] * 2)
    assert pipeline.infer({"x": 1}) == {"y": 1}
    assert not any(worker["restarts"] for worker in pipeline.stats()["workers"].values())
    assert pipeline.stats()["stages"]["wait"]["failed"] == 0


def test_outside_a_call_nothing_is_cancelled():
    assert stagewise.cancelled() is False
