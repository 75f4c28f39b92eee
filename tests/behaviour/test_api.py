"""The methods of `Pipeline`."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.behaviour import in_both_modes, module
from support.waiting import wait_until

import stagewise


@pytest.fixture
def gated(bench):
    def start(mode="parallel", **keys):
        return bench.start({"m": module("gated", args=bench.args)}, mode=mode, **keys)

    return start


@in_both_modes
def test_tickets_waiting_and_fetching(bench, gated, mode):
    pipeline = gated(mode)
    held = bench.hold(pipeline)
    later = [pipeline.run({"x": x}) for x in (1, 2)]
    with pytest.raises(stagewise.WaitTimeout) as waited:
        pipeline.get_output(timeout=0.01)
    assert isinstance(waited.value, TimeoutError)
    bench.open_gate()
    assert pipeline.get_output(later[0])["y"] == 1
    assert [pipeline.get_output()["y"] for _ in range(2)] == [-1, 2]
    assert pipeline.get_output(held)["y"] == -1
    for ticket in (None, "0" * 32):
        with pytest.raises(stagewise.NotFoundError):
            pipeline.get_output(ticket)


@in_both_modes
def test_cancelled_and_late_work_never_starts(bench, gated, mode):
    pipeline = gated(mode)
    held = bench.hold(pipeline)
    # The first of these is already queued at the replica.
    cancelled = [pipeline.run({"x": x}) for x in (1, 2)]
    late, kept = pipeline.run({"x": 3}, deadline=0.02), pipeline.run({"x": 4})
    for ticket in cancelled:
        pipeline.cancel(ticket)
        with pytest.raises(stagewise.CancelledError):
            pipeline.get_output(ticket)
    with pytest.raises(stagewise.DeadlineError):
        pipeline.get_output(late)
    bench.open_gate()
    assert pipeline.get_output(kept)["y"] == 4
    pipeline.cancel(held)
    assert pipeline.get_output(held)["y"] == -1
    assert bench.lines() == ["-1", "4"]


def test_a_cancel_stops_a_task_between_its_modules(bench):
    modules = {
        "first": module("gated", args=bench.args, worker="w"),
        "second": module("logged", {"x": "first.y"}, args={**bench.args, "name": "b"}, worker="w"),
    }
    pipeline = bench.start(modules, workers={"w": {}})
    pipeline.cancel(bench.hold(pipeline))
    behind = pipeline.run({"x": 1})
    bench.open_gate()
    pipeline.get_output(behind)
    assert bench.lines("b") == ["1"]
    assert list(pipeline.stats()["stages"]) == ["first+second"]


def test_a_repeated_request_id_runs_nothing_again(bench, gated):
    pipeline = gated()
    with ThreadPoolExecutor(8) as threads:
        tickets = set(threads.map(lambda _: pipeline.run({"x": 7}, request_id="a"), range(32)))
    assert len(tickets) == 1
    assert pipeline.infer({"x": 7}, request_id="a")["y"] == 7
    with pytest.raises(stagewise.InputError, match="other inputs"):
        pipeline.run({"x": 8}, request_id="a")
    assert bench.lines() == ["7"]


def test_max_requests_counts_until_the_fetch_or_the_expiry(gated):
    pipeline = gated(limits={"max_requests": 2, "result_ttl_s": 2})
    first, second = pipeline.run({"x": 1}), pipeline.run({"x": 2})
    with pytest.raises(stagewise.OverloadedError, match="max_requests of 2"):
        pipeline.run({"x": 3})
    pipeline.get_output(first)
    pipeline.run({"x": 3})
    # Both places are taken by results that nobody fetches, so `map` waits for them to expire.
    assert [r["y"] for r in pipeline.map({"x": x} for x in range(20))] == list(range(20))
    with pytest.raises(stagewise.NotFoundError, match="kept for 2 s"):
        pipeline.get_output(second)


def test_max_memory_refuses_at_once(bench, gated):
    pipeline = gated(limits={"max_memory_mb": 5})
    two_megabytes = np.full(1 << 21, -1, np.int8)
    tickets = [pipeline.run({"x": two_megabytes}) for _ in range(2)]
    with pytest.raises(stagewise.OverloadedError, match="max_memory_mb of 5"):
        pipeline.run({"x": two_megabytes})
    with pytest.raises(stagewise.OverloadedError, match=r"take 8\.0 MB"):
        list(pipeline.map([{"x": np.zeros(1 << 20)}]))
    bench.open_gate()
    assert all(pipeline.get_output(ticket)["y"].sum() == -(1 << 21) for ticket in tickets)
    assert pipeline.stats()["memory"]["held_bytes"] == 0


@in_both_modes
def test_map_is_lazy_ordered_and_raises_in_place(bench, mode):
    pipeline = bench.start({"m": module("slow_if_odd", worker={"replicas": 2})}, mode=mode)
    numbers = itertools.count()
    results = pipeline.map({"x": x} for x in numbers)
    assert [next(results)["y"] for _ in range(13)] == list(range(13))
    with pytest.raises(stagewise.ModuleError, match="unlucky"):
        next(results)
    assert next(numbers) < 50
    results = pipeline.map([{"x": 1}, {"z": 1}])
    assert next(results)["y"] == 1
    with pytest.raises(stagewise.InputError, match="no input 'z'"):
        next(results)


def test_threads_and_tasks_each_get_their_own_result(bench, gated):
    pipeline = gated()
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda x: pipeline.infer({"x": np.full(9000, x)}), range(200))
        assert [set(result["y"]) for result in results] == [{x} for x in range(200)]

    async def main():
        results = await asyncio.gather(*(pipeline.ainfer({"x": x}) for x in range(50)))
        assert [result["y"] for result in results] == list(range(50))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pipeline.ainfer({"x": -1}), 0.05)

    asyncio.run(main())
    assert pipeline.stats()["requests"]["cancelled"] == 1


@in_both_modes
def test_stop_drains_and_results_stay_fetchable(bench, mode):
    pipeline = bench.start({"m": module("Counter", args=bench.args, stateful=True)}, mode=mode)
    held, queued = bench.hold(pipeline, name="counted"), pipeline.run({"x": 5})
    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(pipeline.stop)
        wait_until(lambda: pipeline._engine.stopped)
        with pytest.raises(stagewise.StoppedError):
            pipeline.run({"x": 1})
        bench.open_gate()
        stopping.result()
    pipeline.stop()
    assert pipeline.get_output(held)["y"].tolist() == [-1]
    assert pipeline.get_output(queued)["y"].tolist() == [-1, 5]
    assert bench.lines("closed") == ["2"]


def test_stop_without_drain_cancels(bench, gated):
    pipeline = gated()
    large = pipeline.run({"x": np.arange(100_000)})
    tickets = [bench.hold(pipeline), pipeline.run({"x": 1})]
    wait_until(lambda: pipeline.stats()["requests"]["ok"])
    pipeline.stop(drain=False)
    for ticket in tickets:
        with pytest.raises(stagewise.CancelledError):
            pipeline.get_output(ticket)
    assert np.array_equal(pipeline.get_output(large)["y"], np.arange(100_000))


@in_both_modes
def test_warmup_runs_before_ready_but_spares_side_effects(bench, mode):
    modules = {
        "plain": module("logged", args=bench.args, worker={}),
        "writer": module("logged", args={**bench.args, "name": "effects"}, side_effects=True),
    }
    pipeline = bench.start(modules, {"y": "plain.y"}, mode=mode, warmup=[{"x": 9}])
    assert set(bench.lines()) == {"9"}
    assert bench.lines("effects") == []
    assert {stage["calls"] for stage in pipeline.stats()["stages"].values()} == {0}


def test_a_failing_warmup_or_constructor_is_a_config_error(bench):
    with pytest.raises(stagewise.ConfigError, match=r"warmup sample 1 failed.*unlucky"):
        bench.start({"m": module("slow_if_odd")}, warmup=[{"x": 13}])
    (bench.folder / "broken").touch()
    with pytest.raises(stagewise.ConfigError, match=r"pipeline.yaml:\d+.*'m'.*weights are gone"):
        bench.start({"m": module("Shift", args=bench.args)})


def test_max_memory_leaves_room_for_large_results(bench):
    modules = {"m": module("inflate", args={"size": 2 << 20})}
    pipeline = bench.start(modules, limits={"max_memory_mb": 5})
    pipeline.infer({"x": 0})
    with pytest.raises(stagewise.OverloadedError, match="max_memory_mb"):
        for _ in range(4):
            pipeline.run({"x": 0})


def test_times_must_be_numbers(gated):
    pipeline = gated("serial")
    ticket = pipeline.run({"x": 1}, deadline=10**400)
    for wrong in ("1", float("nan")):
        with pytest.raises(stagewise.InputError, match="number of seconds"):
            pipeline.get_output(ticket, timeout=wrong)
        with pytest.raises(stagewise.InputError, match="number of seconds"):
            pipeline.run({"x": 1}, deadline=wrong)
    assert pipeline.get_output(ticket, timeout=float("inf")) == {"y": 1}
