"""Sessions through the native service and `Client`."""

import asyncio

import grpc
import numpy as np
import pytest
from support.behaviour import streaming
from support.waiting import wait_until

import stagewise
from stagewise.proto import pipeline_executor_pb2 as pb


def accumulating(dtype="int64"):
    outputs = {"y": {}, "so_far": {"dtype": dtype}}
    return {"sum": streaming("accumulate", state={"so_far": "so_far"}, outputs=outputs)}


def test_a_session_from_start_to_end(served):
    pipeline = served.start(accumulating(), limits={"max_sessions": 2})
    with pipeline.session("a") as a, pipeline.session() as b:
        assert (a.id, pipeline.stats()["sessions"]["live"]) == ("a", 2)
        with pytest.raises(stagewise.InputError, match="is live"):
            pipeline.session("a")
        with pytest.raises(stagewise.OverloadedError, match="max_sessions"):
            pipeline.session()
        assert [s.infer({"x": x})["y"] for s, x in [(a, 1), (b, 10), (a, 2)]] == [1, 10, 3]
        assert list(b.stream({"x": 10})) == [{"y": 20}]
        a.run({"x": 4})
    assert pipeline.get_output() == {"y": 7}
    a.close()
    for ask in (a.infer, a.run, lambda x: list(a.stream(x)), lambda x: asyncio.run(a.ainfer(x))):
        with pytest.raises(stagewise.SessionError, match="'a' has ended"):
            ask({"x": 1})
    with pytest.raises(stagewise.InputError, match="needs one"):
        pipeline.infer({"x": 1})
    for id in ("", 7, "\ud800", "x" * 2000):
        with pytest.raises(stagewise.InputError, match="session's id"):
            pipeline.session(id)


def test_requests_keep_their_order_of_calling(served):
    pipeline = served.start(accumulating())
    # A large request is the easiest to overtake.
    inputs = [{"x": np.full(200_000 if n % 5 == 0 else 1, n)} for n in range(30)]

    async def talk():
        async with pipeline.session() as session:
            results = await asyncio.gather(*map(session.ainfer, inputs[:20]))
            streams = [session.astream(x) for x in inputs[20:28]]
            last = [session.infer(inputs[28])], session.astream(inputs[29])
        results += [await anext(chunks) for chunks in streams]
        return [*results, *last[0], await anext(last[1])]

    assert [result["y"][0] for result in asyncio.run(talk())] == list(np.cumsum(range(30)))


def test_an_async_request_waits_only_for_the_acceptance_of_the_one_before(served):
    meet = streaming("meet_async", args={**served.args, "calls": 2}, concurrency=2)
    pipeline = served.start({"meet": meet})

    async def talk(session):
        return await asyncio.gather(session.ainfer({"x": 1}), session.ainfer({"x": 2}))

    assert asyncio.run(talk(pipeline.session())) == [{"y": 1}, {"y": 2}]


def test_the_fields_on_the_wire(served):
    pipeline, stub = served.start(accumulating()), served.server.stub()
    assert stub.Describe(pb.DescribeRequest(pipeline=pipeline.name)).needs_session

    def request(x=None, **fields):
        data = np.int64(x or 0).tobytes()
        inputs = [] if x is None else [pb.Tensor(name="x", dtype="int64", data=data)]
        return pb.RunRequest(pipeline=pipeline.name, inputs=inputs, **fields)

    requests = [
        request(1, session="s", session_start=True, request_id="first"),
        request(1, session="s", session_start=True, request_id="first"),
        request(2, session="s"),
        request(2, session="s", session_only=True),
        request(2, session_end=True),
        request(session="s", session_end=True),
        request(3, session="s"),
        request(5, session="s", session_start=True, session_end=True),
    ]
    messages = stub.InferStream(iter([pb.StreamRequests(requests=requests)]))
    replies = [reply for message in messages for reply in message.replies]
    totals = [[int.from_bytes(y.data, "little") for y in reply.outputs] for reply in replies]
    assert totals == [[1], [1], [3], [], [], [], [], [5]]
    kinds = [reply.error.kind for reply in replies if reply.HasField("error")]
    assert kinds == [pb.Error.INPUT, pb.Error.INPUT, pb.Error.SESSION]
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        stub.Run(request(1, session="s"))
    assert list(stub.InferChunks(request(session="t", session_start=True, session_only=True))) == []
    ticket = stub.Run(request(session="t", session_end=True)).ticket
    assert pipeline.get_output(ticket) == {}
    assert pipeline.stats()["sessions"]["live"] == 0


def test_state_survives_a_reload_that_keeps_its_type(served):
    pipeline = served.start(accumulating(), inputs={"x": {"dtype": "int64"}})
    session = pipeline.session()
    assert session.infer({"x": 1}) == {"y": 1}
    # The client's signature is stale now, and it sends the request again: that must count once.
    served.reload(pipeline, accumulating(), inputs={"x": {"dtype": "int32"}})
    assert session.infer({"x": 2}) == {"y": 3}
    served.reload(pipeline, accumulating(), inputs={"x": {"dtype": "int16"}})
    assert asyncio.run(session.ainfer({"x": 3})) == {"y": 6}
    served.reload(pipeline, accumulating("float64"), inputs={"x": {"dtype": "float64"}})
    for _ in range(2):
        with pytest.raises(stagewise.SessionError, match=r"'so_far'.*changed type in a reload"):
            session.infer({"x": 1})
    assert pipeline.session(session.id).infer({"x": 0.5}) == {"y": 0.5}


def test_a_reload_loses_what_a_module_keeps_for_a_session_and_says_so(served):
    modules = {"tally": streaming("tally", args=served.args, stateful="session")}
    modules["tally"]["outputs"] = ["y", "pid"]
    pipeline = served.start(modules)
    session, unused = pipeline.session("used"), pipeline.session()
    assert session.infer({"x": 1}) == {"y": 1}
    served.reload(pipeline, modules)
    for _ in range(2):
        with pytest.raises(stagewise.SessionError, match=r"'tally' was loaded again in a reload"):
            session.infer({"x": 1})
    assert unused.infer({"x": 5}) == {"y": 5}
    wait_until(lambda: served.lines("closed") == ["used"])


def test_cancelling_a_task_reaches_the_module_and_the_session_goes_on(served):
    pipeline = served.start(
        {"sleep": streaming("sleep_until_cancelled", args=served.args, concurrency=2)}
    )

    async def talk(session):
        running = asyncio.create_task(session.ainfer({"x": -1}))
        await asyncio.to_thread(wait_until, served.lines)
        running.cancel()
        await asyncio.to_thread(wait_until, lambda: served.lines() == ["began", "ended"])
        return await session.ainfer({"x": 1})

    with pipeline.session() as session:
        assert asyncio.run(talk(session)) == {"y": 1}


def test_closing_the_client_ends_what_waits(served):
    name = served.start({"count": streaming("count")}).name
    with served.server.client() as client:
        session = client.pipeline(name).session()
        chunks = session.stream({"x": -1})
    with pytest.raises(stagewise.StoppedError, match="client is closed"):
        list(chunks)
    with pytest.raises(stagewise.StoppedError, match="client is closed"):
        asyncio.run(session.ainfer({"x": 1}))
    session.close()
