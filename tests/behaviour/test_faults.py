"""Workers die, hang and misbehave; every request still gets its own outcome."""

import os
import signal

import numpy as np
import pytest
from support.behaviour import RAY_ADDRESS, in_both_modes, module
from support.waiting import wait_until

import stagewise


@pytest.fixture
def misbehaving(bench):
    def start(mode="parallel", **keys):
        unruly = module("misbehave", {"how": "inputs.x"}, args=bench.args, worker={}, **keys)
        return bench.start({"unruly": unruly}, mode=mode)

    return start


def outcomes(pipeline, *requests):
    tickets = []
    for how in requests:
        tickets.append(pipeline.run({"x": [how]}))
        if RAY_ADDRESS and how == "a":
            # Its reply could otherwise die with the actor in the next call, and it would run again.
            wait_until(lambda: not pipeline.stats()["requests"]["running"])
    for ticket in tickets:
        try:
            yield pipeline.get_output(ticket)["y"][0]
        except stagewise.ModuleError as error:
            yield error


def pids(pipeline):
    return [pid for worker in pipeline.stats()["workers"].values() for pid in worker["pids"]]


def test_a_call_whose_process_dies_is_retried(bench, misbehaving):
    pipeline = misbehaving()
    assert list(outcomes(pipeline, "a", "once", "b")) == ["a", "once", "b"]
    assert bench.lines() == ["a", "once", "once", "b"]
    assert pipeline.stats()["workers"]["unruly"]["restarts"] == 1


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("kill", "module 'unruly'"),
        ("complain", "exited with status 1: no licence file"),
        pytest.param("garble", "sent a message that does not decode", marks=pytest.mark.local_only),
        pytest.param("segfault", "SIGSEGV", marks=pytest.mark.local_only),
        pytest.param("exit", "exited with status 3", marks=pytest.mark.local_only),
    ],
)
def test_a_request_that_keeps_killing_its_worker_fails_alone(bench, misbehaving, how, cause):
    before, error, *after = outcomes(misbehaving(), "a", how, "b", "c")
    assert [before, *after] == ["a", "b", "c"]
    assert error.module == "unruly"
    assert cause in str(error)
    assert bench.lines() == ["a", how, how, how, "b", "c"]


@pytest.mark.local_only
def test_a_death_names_the_module_that_was_running(bench):
    modules = {
        "harmless": module("identity", worker="w"),
        "unruly": module("misbehave", {"how": "harmless.y"}, args=bench.args, worker="w"),
    }
    (error,) = outcomes(bench.start(modules, workers={"w": {}}), "kill")
    assert error.module == "unruly"


def test_a_batch_that_kills_its_worker_spares_its_neighbours(misbehaving):
    pipeline = misbehaving(batch={"max_size": 3, "max_wait_ms": 60_000})
    first, error, last = outcomes(pipeline, "a", "kill", "b")
    assert (first, error.module, last) == ("a", "unruly", "b")


def test_side_effects_are_not_retried(bench, misbehaving):
    error, after = outcomes(misbehaving(side_effects=True), "once", "a")
    assert "not tried again" in str(error)
    assert (after, bench.lines()) == ("a", ["once", "a"])


@in_both_modes
def test_a_hung_call_fails_and_its_replica_is_replaced(bench, misbehaving, mode):
    pipeline = misbehaving(mode, timeout_ms=1500)
    error, after = outcomes(pipeline, "hang", "a")
    assert "longer than its timeout_ms of 1500" in str(error)
    assert (after, bench.lines()) == ("a", ["hang", "a"])
    assert [worker["restarts"] for worker in pipeline.stats()["workers"].values()] == [1]


@in_both_modes
def test_an_exception_carries_its_traceback_and_is_not_retried(bench, misbehaving, mode):
    error, after = outcomes(misbehaving(mode), "raise", "a")
    assert error.module == "unruly"
    assert str(error).startswith("module 'unruly' raised: KeyError: 'no such thing'")
    assert 'raise KeyError("no such thing")' in str(error)
    assert "runner.py" not in str(error)
    assert (after, bench.lines()) == ("a", ["raise", "a"])


@pytest.mark.local_only
def test_printing_forking_and_closing_corrupt_nothing(misbehaving, capfd):
    pipeline = misbehaving()
    requests = ["print", "fork", "a"] * 5
    assert list(outcomes(pipeline, *requests)) == requests
    assert pipeline.stats()["workers"]["unruly"]["restarts"] == 0
    assert "noise" not in capfd.readouterr().out
    error, after = outcomes(pipeline, "close", "a")
    assert (error.module, after) == ("unruly", "a")


@pytest.mark.local_only
def test_not_even_c_code_can_write_to_a_shared_input(bench):
    modules = {"vandal": module("overwrite_from_c", worker={})}
    pipeline = bench.start(modules, {"y": "vandal.y", "x": "inputs.x"})
    with pytest.raises(stagewise.ModuleError, match="SIGSEGV"):
        pipeline.infer({"x": np.ones(100_000)})


@pytest.mark.local_only
def test_a_worker_that_cannot_start_again_fails_requests_until_it_can(bench):
    pipeline = bench.start({"m": module("Shift", args=bench.args, worker={})})
    (bench.folder / "broken").touch()
    os.kill(pids(pipeline)[0], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(stagewise.UnavailableError, match="weights are gone"):
            pipeline.infer({"x": 1})
    assert "weights are gone" in pipeline.stats()["workers"]["m"]["problem"]
    (bench.folder / "broken").unlink()
    wait_until(lambda: pipeline.stats()["workers"]["m"]["problem"] is None)
    assert pipeline.infer({"x": 1})["y"] == 1


@pytest.mark.local_only
def test_lost_state_is_always_noticed(bench):
    pipeline = bench.start({"m": module("Counter", args=bench.args, stateful=True)})
    waiting = [bench.hold(pipeline, name="counted"), pipeline.run({"x": 1}), pipeline.run({"x": 2})]
    os.kill(pids(pipeline)[0], signal.SIGKILL)
    for ticket in waiting:
        with pytest.raises(stagewise.ModuleError, match="state is lost"):
            pipeline.get_output(ticket)
    assert pipeline.infer({"x": 3})["y"].tolist() == [3]

    os.kill(pids(pipeline)[0], signal.SIGKILL)
    wait_until(lambda: sum(w["restarts"] for w in pipeline.stats()["workers"].values()) == 2)
    with pytest.raises(stagewise.ModuleError, match="state is lost"):
        pipeline.infer({"x": 4})
    assert pipeline.infer({"x": 5})["y"].tolist() == [5]


@in_both_modes
def test_a_module_may_reject_its_input_and_spare_its_batch(bench, mode):
    batch = {"max_size": 2, "max_wait_ms": 60_000}
    pipeline = bench.start({"m": module("picky", batch=batch)}, mode=mode)
    bad, good = pipeline.run({"x": [-1]}), pipeline.run({"x": [1]})
    with pytest.raises(stagewise.InputError) as raised:
        pipeline.get_output(bad)
    assert (type(raised.value), raised.value.module) == (stagewise.RejectedError, "m")
    assert str(raised.value) == "module 'm' rejected its input: negative numbers are not images"
    assert pipeline.get_output(good)["y"] == [1]
