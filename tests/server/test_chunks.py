"""Streams through InferChunks and `Client`."""

import asyncio
import time

import grpc
import numpy as np
import pytest
from support.behaviour import Bench, streaming
from support.servers import STAGES, Server
from support.waiting import wait_until

import stagewise
from stagewise.proto import pipeline_executor_pb2 as pb

MB = 1 << 20


def counting(served, **args):
    return {"count": streaming("count", args={**served.args, **args})}


def column(chunks, name="y"):
    return [chunk[name].tolist() for chunk in chunks if name in chunk]


def request_for(pipeline, x, **fields):
    tensor = pb.Tensor(name="x", dtype="int64", data=np.int64(x).tobytes())
    return pb.RunRequest(pipeline=pipeline.name, inputs=[tensor], **fields)


def wait_until_closed(served, pipeline, count=1):
    wait_until(lambda: len(served.lines("closed")) == count)
    wait_until(lambda: not pipeline.stats()["requests"]["running"])
    assert pipeline.stats()["streams"]["open"] == 0


def count_once_suspended(served):
    wait_until(served.lines)
    before = None
    while before != (before := len(served.lines())):
        time.sleep(0.3)
    return before


def test_chunks_are_what_infer_gives(served):
    outputs = {"y": {}, "square": {}, "total": {"final": True}}
    source = streaming("count_with_total", outputs=outputs)
    pipeline = served.start({"count": source}, {name: f"count.{name}" for name in outputs})

    async def collect(**options):
        return [chunk async for chunk in pipeline.astream({"x": 300}, **options)]

    expected = [*({"y": n, "square": n * n} for n in range(300)), {"total": sum(range(300))}]
    assert list(pipeline.stream({"x": 300})) == asyncio.run(collect()) == expected
    assert pipeline.infer({"x": 300})["y"] == list(range(300))
    assert asyncio.run(collect(outputs=["total"])) == expected[-1:]
    assert list(pipeline.stream({"x": 0}, outputs=["y"])) == []
    with pytest.raises(stagewise.InputError, match="nothing"):
        pipeline.stream({"x": 1}, outputs=["nothing"])
    with pytest.raises(stagewise.InputError, match="nothing"):
        asyncio.run(collect(outputs=["nothing"]))

    stub = served.server.stub()
    ports = stub.Describe(pb.DescribeRequest(pipeline=pipeline.name)).outputs
    assert [(port.stream, port.final) for port in ports[1:]] == [(True, False), (False, True)]
    messages = list(stub.InferChunks(request_for(pipeline, 300)))
    assert len(messages) < sum(len(message.replies) for message in messages) == 301


def test_a_pipeline_with_no_stream_gives_one_chunk(client):
    assert list(client.init("echo").stream({"x": 3})) == [{"y": 3}]


def test_the_first_chunk_does_not_wait_for_the_second(served):
    pipeline = served.start(counting(served, pauses_at=1), mode="parallel")
    chunks = pipeline.stream({"x": 3})
    assert next(chunks) == {"y": 0}
    served.open_gate()
    assert column(chunks) == [1, 2]


def test_an_error_comes_after_the_chunks_before_it_however_late_they_are_read(served):
    pipeline = served.start(counting(served, fails_at=20))
    chunks, achunks = pipeline.stream({"x": 200}), pipeline.astream({"x": 200})
    wait_until_closed(served, pipeline, 2)

    async def read():
        assert column([await anext(achunks) for _ in range(20)]) == list(range(20))
        await anext(achunks)

    assert column(next(chunks) for _ in range(20)) == list(range(20))
    for read_on in (lambda: next(chunks), lambda: asyncio.run(read())):
        with pytest.raises(stagewise.ModuleError, match="no 20") as raised:
            read_on()
        assert raised.value.module == "count"
    assert list(chunks) == []


def test_every_way_of_leaving_closes_the_generator(served):
    pipeline = served.start(counting(served, size=MB // 8))
    chunks = pipeline.stream({"x": -1}, request_id="named")
    next(chunks)
    chunks.close()
    assert list(chunks) == []
    wait_until_closed(served, pipeline, 1)
    assert pipeline.stats()["requests"]["unfetched"] == 0

    next(pipeline.stream({"x": -1}))
    wait_until_closed(served, pipeline, 2)

    async def drop():
        async for _ in pipeline.astream({"x": -1}):
            break

    asyncio.run(drop())
    wait_until_closed(served, pipeline, 3)

    with pytest.raises(stagewise.DeadlineError):
        for _ in pipeline.stream({"x": -1}, deadline=0.5):
            pass
    wait_until_closed(served, pipeline, 4)

    call = served.server.stub().InferChunks(request_for(pipeline, -1), timeout=1)
    wait_until_closed(served, pipeline, 5)
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        list(call)


def test_a_stalled_reader_suspends_the_source_and_loses_nothing(served):
    pipeline = served.start(counting(served, size=MB // 8), mode="parallel")
    chunks = pipeline.stream({"x": -1})
    # The pipeline's window, and what gRPC's own holds.
    assert count_once_suspended(served) < 16 + 32
    assert [next(chunks)["y"][-1] for _ in range(100)] == list(range(100))
    assert count_once_suspended(served) < 100 + 16 + 100
    chunks.close()
    wait_until(lambda: not pipeline.stats()["memory"]["leased_bytes"])


def test_small_chunks_are_held_back_by_their_number(served):
    pipeline = served.start(counting(served))
    chunks = pipeline.stream({"x": -1})
    assert count_once_suspended(served) == 16 + 8
    assert column(next(chunks) for _ in range(2000)) == list(range(2000))
    assert count_once_suspended(served) <= 2000 + 16 + 512


def test_a_sparse_stream_with_the_least_window_is_not_left_waiting_for_credit(served):
    modules = {
        "even": streaming("is_even"),
        "keep": streaming("double", when="even.y"),
    }
    inner = served.write(modules, name="inner")
    each = {"pipeline": str(inner), "inputs": {"x": "count.y"}, "for_each": ["x"]}
    pipeline = served.start({**counting(served), "each": each}, limits={"stream_window": 1})

    async def collect():
        return [chunk async for chunk in pipeline.astream({"x": 100})]

    assert column(asyncio.run(collect())) == list(range(0, 200, 4))


def test_a_reader_that_stays_away_is_cancelled_and_holds_no_memory(served):
    modules = counting(served, size=MB // 8)
    pipeline = served.start(modules, mode="parallel", limits={"result_ttl_s": 0.5})
    chunks, seen = pipeline.stream({"x": -1}), []
    wait_until_closed(served, pipeline)
    wait_until(lambda: not pipeline.stats()["memory"]["leased_bytes"])
    with pytest.raises(stagewise.CancelledError, match="result_ttl_s"):
        seen.extend(chunk["y"][0] for chunk in chunks)
    assert seen == list(range(len(seen)))


def test_the_size_limit_is_for_each_chunk(served):
    small = served.server.client(max_message_mb=1)
    fits = served.start(counting(served, size=MB // 32))
    assert len(list(small.pipeline(fits.name).stream({"x": 40}))) == 40
    too_large = served.start(counting(served, size=MB // 4))
    with pytest.raises(stagewise.InputError, match=r"too large.*max_message_mb"):
        list(small.pipeline(too_large.name).stream({"x": -1}))
    wait_until_closed(served, too_large, 2)


def test_an_open_stream_stays_on_the_old_version(served):
    def modules(function):
        source = streaming("count", args={"size": MB // 64})
        return {"count": source, "each": streaming(function, "count.y", for_each=["x"])}

    pipeline = served.start(modules("double"), inputs={"x": {"dtype": "int64"}})
    old = pipeline.stream({"x": -1})
    served.reload(pipeline, modules("is_even"), inputs={"x": {"dtype": "int32"}})
    # The signature that `pipeline` has seen is stale by now.
    assert [chunk["y"][0] for chunk in pipeline.stream({"x": 3})] == [True, False, True]
    assert [next(old)["y"][0] for _ in range(600)] == list(range(0, 1200, 2))


def test_a_change_that_a_stream_holds_up_fails_and_harms_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("stagewise.scheduler.machine.params._STREAM_WAIT_S", 0.2)
    bench = Bench(tmp_path)
    (tmp_path / "scale.py").write_text(STAGES)
    scale = {**streaming("", "count.y", for_each=["x"]), "python": "scale.py:Scale"}
    path = bench.write({"count": streaming("count"), "scale": scale}, params={"scale": "scale"})
    with stagewise.Pipeline(path, mode="serial") as pipeline:
        chunks = pipeline.stream({"x": -1})
        next(chunks)
        with pytest.raises(stagewise.OverloadedError, match="open streams held up"):
            pipeline.set_params("scale", {"factor": 3})
        assert column(next(chunks) for _ in range(40)) == list(range(2, 82, 2))
        assert pipeline.infer({"x": 2})["y"] == [0, 2]
        chunks.close()
        pipeline.set_params("scale", {"factor": 3})
        assert pipeline.infer({"x": 2})["y"] == [0, 3]


def test_shutdown_lets_a_stream_finish_and_cancels_an_endless_one(tmp_path):
    bench = Bench(tmp_path)
    source = streaming("count", args={**bench.args, "size": MB // 8})
    with Server(
        bench.write({"count": source}, name="count", mode="serial"), "--grace", 3
    ) as server:
        pipeline = server.client().pipeline("count")
        finite, endless = pipeline.stream({"x": 60}), pipeline.stream({"x": -1})
        server.signal()
        wait_until(lambda: server.health() == "NOT_SERVING")
        with pytest.raises(stagewise.UnavailableError, match="shutting down"):
            next(pipeline.stream({"x": 1}))
        assert [chunk["y"][0] for chunk in finite] == list(range(60))
        seen = []
        with pytest.raises(stagewise.CancelledError):
            seen.extend(chunk["y"][0] for chunk in endless)
        assert seen == list(range(len(seen)))
        assert (server.wait(), bench.lines("closed")) == (0, ["60", "-1"])


def test_a_hang_up_during_a_write_is_not_logged(served):
    pipeline, before = served.start(counting(served, size=MB // 8)), len(served.server.log)
    streams = [pipeline.stream({"x": -1}) for _ in range(4)]
    count_once_suspended(served)
    for chunks in streams:
        chunks.close()
    wait_until_closed(served, pipeline, 4)
    assert "Traceback" not in served.server.log[before:]
