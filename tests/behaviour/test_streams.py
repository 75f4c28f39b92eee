"""Elements arrive one by one, and are what `infer` would give as a list."""

import asyncio
import time
from contextlib import closing

import numpy as np
import pytest
from support.behaviour import in_both_modes, streaming
from support.waiting import wait_until

import stagewise


def each(function, x, **keys):
    return streaming(function, x, for_each=["x"], **keys)


def iterating(function, x, **keys):
    return streaming(function, x, iterate=["x"], **keys)


def column(chunks, name="y"):
    return [chunk[name].tolist() for chunk in chunks if name in chunk]


def both_ways(pipeline, x, name="y"):
    streamed = column(pipeline.stream({"x": x}), name)
    assert [element.tolist() for element in pipeline.infer({"x": x})[name]] == streamed
    return streamed


def until_error(chunks, kind):
    seen = []
    with pytest.raises(kind) as raised:
        for chunk in chunks:
            seen.append(chunk)
    return column(seen), raised.value


def assert_idle(pipeline):
    wait_until(lambda: not pipeline.stats()["memory"]["leased_bytes"])
    assert pipeline.stats()["streams"]["open"] == pipeline.stats()["requests"]["running"] == 0


@in_both_modes
def test_every_kind_of_reader(bench, mode):
    modules = {
        "count": streaming("count"),
        "double": each("double_slowly", "count.y", worker={"replicas": 2}),
        "running": iterating("running_total", "double.y"),
        "awaited": iterating("running_total_async", "double.y"),
        "iterated": iterating("total", "double.y"),
        "listed": streaming("total", "double.y"),
    }
    pipeline = bench.start(modules, {name: f"{name}.y" for name in modules}, mode=mode)
    chunks, whole = list(pipeline.stream({"x": 40})), pipeline.infer({"x": 40})
    doubles = list(range(0, 80, 2))
    streams = {"count": list(range(40)), "double": doubles, "running": list(np.cumsum(doubles))}
    for name, expected in {**streams, "awaited": streams["running"]}.items():
        assert column(chunks, name) == whole[name] == expected
    for name in ("iterated", "listed"):
        assert column(chunks, name) == [whole[name]] == [sum(doubles)]
    assert pipeline.infer({"x": 0}) == {name: [] for name in modules} | {"iterated": 0, "listed": 0}
    assert_idle(pipeline)


@in_both_modes
@pytest.mark.parametrize("ready", [1, 21])
def test_no_element_waits_for_a_later_one(bench, mode, ready):
    source = streaming("count", args={**bench.args, "pauses_at": ready}, worker={})
    pipeline = bench.start({"count": source}, mode=mode)
    chunks = pipeline.stream({"x": ready + 2})
    assert [next(chunks) for _ in range(ready)] == [{"y": number} for number in range(ready)]
    bench.open_gate()
    assert column(chunks) == [ready, ready + 1]


@in_both_modes
def test_astream_of_an_async_generator(bench, mode):
    pipeline = bench.start({"count": streaming("count_async", concurrency=4)}, mode=mode)

    async def read(x):
        return column([chunk async for chunk in pipeline.astream({"x": x})])

    async def read_all():
        return await asyncio.gather(*map(read, range(30)))

    assert asyncio.run(read_all()) == [list(range(x)) for x in range(30)]


@pytest.mark.parametrize("function", ["count_with_total", "count_and_return"])
def test_one_yield_is_one_chunk_and_final_outputs_come_once(bench, function):
    outputs = {"y": {}, "square": {}, "total": {"final": True}}
    modules = {"count": streaming(function, outputs=outputs)}
    pipeline = bench.start(modules, {name: f"count.{name}" for name in outputs})
    rows = [{"y": n, "square": n * n} for n in range(4)]
    assert list(pipeline.stream({"x": 4})) == [*rows, {"total": 6}]
    assert pipeline.infer({"x": 400}, outputs=["total"]) == {"total": sum(range(400))}


def test_a_pipeline_with_no_stream_gives_its_outputs_once(bench):
    pipeline = bench.start({"double": streaming("double")}, mode="serial")
    assert list(pipeline.stream({"x": 4})) == [{"y": 8}]


@in_both_modes
def test_a_generator_under_for_each_gives_one_flat_stream(bench, mode):
    modules = {
        "outer": streaming("count"),
        "inner": each("count", "outer.y", worker={"replicas": 2}),
    }
    pipeline = bench.start(modules, mode=mode)
    assert both_ways(pipeline, 24) == [n for x in range(24) for n in range(x)]


@in_both_modes
def test_a_skipped_element_keeps_its_place(bench, mode):
    inner = {"even": streaming("is_even"), "double": streaming("double", when="even.y")}
    bench.write(inner, name="inner")
    modules = {
        "count": streaming("count"),
        "some": {"pipeline": "inner.yaml", "inputs": {"x": "count.y"}, "for_each": ["x"]},
        "zip": streaming("add", inputs={"a": "count.y", "b": "some.y"}, for_each=["a", "b"]),
        "running": iterating("running_total", "some.y"),
    }
    pipeline = bench.start(modules, {name: f"{name}.y" for name in modules}, mode=mode)
    assert both_ways(pipeline, 5, "some") == [0, 4, 8]
    assert both_ways(pipeline, 5, "zip") == [0, 6, 12]
    assert both_ways(pipeline, 5, "running") == [0, -1, 3, 2, 10]


@in_both_modes
def test_a_nested_pipeline_streams_in_and_out(bench, mode):
    bench.write({"count": streaming("count")}, name="source")
    bench.write({"running": iterating("running_total", "inputs.x")}, name="reader")
    modules = {
        "even": streaming("is_even"),
        "source": {"pipeline": "source.yaml", "inputs": {"x": "inputs.x"}, "when": "even.y"},
        "reader": {"pipeline": "reader.yaml", "inputs": {"x": "source.y"}, "when": "even.y"},
    }
    pipeline = bench.start(modules, mode=mode)
    assert both_ways(pipeline, 40) == list(np.cumsum(range(40)))
    assert list(pipeline.stream({"x": 3})) == []


def test_elements_are_batched(bench):
    modules = {
        "count": streaming("count", args={"size": 1}),
        "rows": each("rows_seen", "count.y", batch={"max_size": 32, "max_wait_ms": 30_000}),
    }
    assert both_ways(bench.start(modules), 64) == [[32]] * 64


@in_both_modes
def test_the_window_gives_way_to_a_reader_that_awaits_the_whole_stream(bench, mode):
    modules = {
        "count": streaming("count"),
        "total": streaming("total", "count.y"),
        "add": streaming("add", inputs={"a": "count.y", "b": "total.y"}, for_each=["a"]),
    }
    assert both_ways(bench.start(modules, mode=mode), 100) == list(range(4950, 5050))


@in_both_modes
def test_a_stalled_reader_suspends_its_source_and_nobody_else(bench, mode):
    source = streaming("count", args={**bench.args, "size": 20_000})
    pipeline = bench.start({"count": source}, mode=mode, limits={"stream_window": 4})
    stalled = pipeline.stream({"x": -1})
    wait_until(lambda: len(bench.lines()) == 4)
    assert len(pipeline.infer({"x": 50})["y"]) == 50
    assert len(bench.lines()) == 54
    assert [next(stalled)["y"][-1] for _ in range(100)] == list(range(100))
    del stalled
    wait_until(lambda: bench.lines("closed") == ["50", "-1"])
    assert len(bench.lines()) <= 50 + 100 + 4
    assert_idle(pipeline)


@in_both_modes
def test_a_reader_that_stops_early_closes_all_upstream(bench, mode):
    modules = {
        "count": streaming("count", args=bench.args),
        "double": each("double", "count.y"),
        "running": iterating("running_total", "double.y"),
        "first": iterating("first_three", "running.y"),
    }
    pipeline = bench.start(modules, mode=mode)
    assert pipeline.infer({"x": -1})["y"].tolist() == [0, 2, 6]
    wait_until(lambda: bench.lines("closed") == ["-1"])


@in_both_modes
def test_an_error_comes_after_the_elements_before_it(bench, mode):
    modules = {
        "count": streaming("count", args={"fails_at": 5}),
        "double": each("double_slowly", "count.y"),
        "running": iterating("running_total", "double.y"),
    }
    pipeline = bench.start(modules, mode=mode)
    seen, error = until_error(pipeline.stream({"x": 9}), stagewise.ModuleError)
    assert (seen, error.module) == ([0, 2, 6, 12, 20], "count")
    with pytest.raises(stagewise.ModuleError, match="no 5"):
        pipeline.infer({"x": 9})
    assert both_ways(pipeline, 3) == [0, 2, 6]


def test_a_reader_that_fails_after_its_source_has_ended_fails_the_stream(bench):
    source = streaming("count", args=bench.args, worker={})
    reader = iterating("fails_late", "count.y", args=bench.args, worker={})
    chunks = bench.start({"count": source, "late": reader}).stream({"x": 3})
    assert "too late" in str(until_error(chunks, stagewise.ModuleError)[1])


def test_a_reader_that_is_skipped_is_no_early_stop(bench):
    outputs = {"y": {}, "square": {}, "total": {"final": True}}
    modules = {
        "count": streaming("count_with_total", outputs=outputs),
        "double": each("double", "count.y"),
        "even": streaming("is_even"),
        "first": iterating("first_three", "double.y", when="even.y"),
    }
    pipeline = bench.start(modules, {"y": "first.y", "total": "count.total"}, mode="serial")
    assert pipeline.infer({"x": 101}) == {"total": 5050}
    assert list(pipeline.infer({"x": 100})) == ["y"]


@in_both_modes
def test_a_reader_can_yield_while_its_input_is_silent(bench, mode):
    source = streaming("count", args={**bench.args, "pauses_at": 1}, concurrency=2)
    pipeline = bench.start(
        {"count": source, "flush": iterating("flush_on_silence", "count.y")}, mode=mode
    )
    chunks = pipeline.stream({"x": 2})
    assert [next(chunks)["y"], next(chunks)["y"]] == [0, -1]


def test_a_generators_own_timeout_fires_while_it_is_suspended(bench):
    chunks = bench.start({"count": streaming("count_for_a_while")}).stream({"x": 0})
    next(chunks)
    time.sleep(0.4)
    assert column(chunks)[-1] == -1


def test_a_generator_that_is_slow_to_close_fails_no_other_request(bench):
    pipeline = bench.start({"slow": streaming("slow_to_close", timeout_ms=1000)})
    with closing(pipeline.stream({"x": 100})) as chunks:
        next(chunks)
    assert pipeline.infer({"x": 2})["y"] == [0, 1]


@pytest.mark.local_only
def test_what_readers_keep_for_a_retry_stays_within_the_memory_limit(bench):
    modules = {
        "count": streaming("count", args={"size": 1 << 17}),
        "running": iterating("running_total", "count.y"),
    }
    pipeline = bench.start(modules, limits={"max_memory_mb": 32, "stream_window": 1})
    streams = [pipeline.stream({"x": -1}) for _ in range(3)]
    for chunks in streams:
        assert [next(chunks)["y"][0] for _ in range(30)] == list(np.cumsum(range(30)))
    assert pipeline.stats()["memory"]["leased_bytes"] < 40 << 20


def test_an_element_of_the_wrong_type_names_its_output(bench):
    source = streaming("wrong_type", outputs={"y": {"dtype": "int64", "shape": []}})
    pipeline = bench.start({"source": source})
    seen, error = until_error(pipeline.stream({"x": 1}), stagewise.ModuleError)
    assert seen == [1]
    assert "'y'" in str(error) and "int64" in str(error)
    assert both_ways(pipeline, 0) == [1, 2]


@in_both_modes
def test_an_endless_stream_under_infer_fails_alone(bench, mode):
    source = streaming("count", args={"size": 20_000})
    pipeline = bench.start({"count": source}, mode=mode, limits={"max_memory_mb": 8})
    bystander = pipeline.stream({"x": 200})
    with pytest.raises(stagewise.TooLargeError, match=r"limits\.max_memory_mb"):
        pipeline.infer({"x": -1})
    assert [chunk["y"][0] for chunk in bystander] == list(range(200))
    assert_idle(pipeline)


def test_a_chunk_left_unread_cancels_its_request(bench):
    source = streaming("count", args=bench.args)
    pipeline = bench.start({"count": source}, limits={"result_ttl_s": 0.2})
    chunks = pipeline.stream({"x": -1})
    wait_until(lambda: bench.lines("closed"))
    seen, error = until_error(chunks, stagewise.CancelledError)
    assert seen == list(range(len(seen)))
    assert "result_ttl_s" in str(error)


def test_a_timeout_leaves_out_the_time_that_a_source_is_suspended(bench):
    modules = {
        "count": streaming("count", timeout_ms=1000),
        "running": iterating("running_total", "count.y", timeout_ms=1000),
    }
    chunks = bench.start(modules, limits={"stream_window": 2}).stream({"x": 10})
    time.sleep(1.5)
    assert column(chunks) == list(np.cumsum(range(10)))


def test_a_stream_survives_more_deaths_than_a_call_has_attempts(bench):
    source = streaming("count", args={**bench.args, "dies_at": [0, 5, 10, 20, 30]}, worker={})
    pipeline = bench.start({"count": source, "double": each("double", "count.y", worker={})})
    assert column(pipeline.stream({"x": 40})) == list(range(0, 80, 2))
    assert pipeline.stats()["workers"]["count"]["restarts"] == 5


def test_a_reader_that_dies_is_fed_again(bench):
    reader = iterating("running_total", "count.y", args={**bench.args, "dies_at": 30}, worker={})
    source = streaming("count", args=bench.args, worker={})
    pipeline = bench.start({"count": source, "running": reader})
    assert column(pipeline.stream({"x": 50})) == list(np.cumsum(range(50)))
    assert len(bench.lines()) == 50


def test_two_runs_that_differ_are_not_spliced(bench):
    pipeline = bench.start({"noise": streaming("noise", args=bench.args, worker={})})
    seen, error = until_error(pipeline.stream({"x": 9}), stagewise.ModuleError)
    assert len(seen) == 3
    assert "differed" in str(error)


def test_a_source_with_side_effects_is_not_run_again(bench):
    source = streaming("count", args={**bench.args, "dies_at": [2]}, side_effects=True, worker={})
    seen, error = until_error(
        bench.start({"count": source}).stream({"x": 9}), stagewise.ModuleError
    )
    assert seen == [0, 1] == list(map(int, bench.lines()))
    assert "side effects" in str(error)


def test_stop_ends_an_endless_stream(bench, monkeypatch):
    monkeypatch.setattr("stagewise.executor.engine.engine.STREAM_GRACE_S", 0.2)
    pipeline = bench.start({"count": streaming("count", args=bench.args)})
    chunks = pipeline.stream({"x": -1})
    next(chunks)
    pipeline.stop()
    seen, error = until_error(chunks, stagewise.CancelledError)
    assert seen == list(range(1, len(seen) + 1))
    assert "stopping" in str(error)
    assert bench.lines("closed") == ["-1"]
