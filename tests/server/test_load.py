"""Limits, hang-ups, deadlines and slow readers."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from support.behaviour import module
from support.servers import write_pipeline
from support.waiting import wait_until

import stagewise
from stagewise.proto import pipeline_executor_pb2 as pb
from stagewise.server.grpc.native import _InferStream
from stagewise.server.submission import Backlog


def message_for(door, key, **fields):
    tensor = pb.Tensor(name="key", dtype="string", strings=[door.request(key)["key"]])
    return pb.RunRequest(pipeline="hold", inputs=[tensor], **fields)


def count(pipeline, what):
    return pipeline.stats()["requests"][what]


@pytest.fixture
def blocked(hold, door):
    """The `hold` pipeline with its one replica busy. No request called "late" may ever start."""
    ticket = hold.run(door.request("first"))
    wait_until(lambda: door.starts("first"))
    yield hold
    door.open()
    assert hold.get_output(ticket) == door.request("first")
    hold.infer(door.request("last"))
    assert door.starts("late") == 0


def test_a_full_pipeline_refuses_at_once_and_starves_nothing_else(server, client, blocked, door):
    tickets = [blocked.run(door.request(key)) for key in range(3)]
    with pytest.raises(stagewise.OverloadedError):
        blocked.run(door.request("late"))
    stub = server.stub()
    flood = [stub.Infer.future(message_for(door, "late")) for _ in range(1500)]
    assert server.health() == server.health("hold") == "SERVING"
    assert client.init("scale").infer({"x": [1]})["y"] == 2
    assert {call.code() for call in flood} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    door.open()
    assert [blocked.get_output(t) for t in tickets] == [door.request(key) for key in range(3)]


def test_cancel_and_deadline_stop_work_that_has_not_started(blocked, door):
    ticket = blocked.run(door.request("late"))
    blocked.cancel(ticket)
    with pytest.raises(stagewise.CancelledError):
        blocked.get_output(ticket)
    with pytest.raises(stagewise.DeadlineError):
        blocked.infer(door.request("late"), deadline=0.02)


def test_hanging_up_on_infer_cancels(blocked, door):
    async def hang_up():
        task = asyncio.create_task(blocked.ainfer(door.request("late")))
        await asyncio.to_thread(wait_until, lambda: count(blocked, "running") == 2)
        task.cancel()

    before = count(blocked, "cancelled")
    asyncio.run(hang_up())
    wait_until(lambda: count(blocked, "cancelled") == before + 1)


def test_a_grpc_deadline_cancels(server, blocked, door):
    stub, before = server.stub(), blocked.stats()["requests"]
    # On a loaded machine a short deadline can pass before the request is even accepted.
    while count(blocked, "accepted") == before["accepted"]:
        call = stub.Infer.future(message_for(door, "late"), timeout=0.2)
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: count(blocked, "cancelled") > before["cancelled"])
    wait_until(lambda: count(blocked, "running") == 1)


def test_hanging_up_on_a_stream_cancels(server, blocked, door):
    burst = pb.StreamRequests(requests=[message_for(door, "late")] * 10)
    call = server.stub().InferStream(iter([burst]))
    wait_until(lambda: count(blocked, "running") == 4)
    call.cancel()
    wait_until(lambda: count(blocked, "running") == 1)


def test_a_named_request_outlives_a_hang_up(server, blocked, door):
    call = server.stub().Infer.future(message_for(door, "named", request_id="mine"))
    wait_until(lambda: count(blocked, "running") == 2)
    call.cancel()
    door.open()
    assert blocked.infer(door.request("named"), request_id="mine") == door.request("named")
    assert door.starts("named") == 1


def test_map_waits_for_room(hold, door):
    requests = [door.request(key) for key in range(40)]
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(list, hold.map(requests))
        try:
            wait_until(lambda: count(hold, "running") == 4)
        finally:
            door.open()
    assert results.result() == requests


def test_a_slow_stream_reader_holds_back_only_itself(server, client):
    zeros = client.init("zeros")
    size = pb.Tensor(name="size", dtype="int64", data=(1 << 20).to_bytes(8, "little"))
    burst = pb.StreamRequests(requests=[pb.RunRequest(pipeline="zeros", inputs=[size])] * 200)
    before = count(zeros, "accepted")
    call = server.stub().InferStream(iter([burst]))

    def has_stalled():
        counts = zeros.stats()["requests"]
        return counts["accepted"] > before + 32 and not counts["running"] and counts

    stalled = wait_until(has_stalled)
    assert len(list(zeros.map([{"size": 3}] * 50))) == 50
    assert count(zeros, "accepted") - 50 - before < 150
    assert stalled["unfetched"] == 0
    assert sum(len(message.replies) for message in call) == 200


def test_a_stream_keeps_no_result_while_later_requests_of_its_message_wait(served):
    modules = {"m": module("gated", args=served.args)}
    pipeline = served.start(modules, mode="parallel", limits={"max_requests": 1})

    def request(number):
        data = np.full(1 << 20, number, np.int8).tobytes()
        tensor = pb.Tensor(name="x", dtype="int8", shape=[1 << 20], data=data)
        return pb.RunRequest(pipeline=pipeline.name, inputs=[tensor])

    burst = pb.StreamRequests(requests=map(request, [1] * 12 + [-1, 1]))
    call = served.server.stub().InferStream(iter([burst]))
    wait_until(lambda: len(served.lines()) == 13)
    # The input and the output of the one that runs.
    wait_until(lambda: pipeline.stats()["memory"]["leased_bytes"] < 4 << 20, seconds=10)
    served.open_gate()
    assert sum(len(message.replies) for message in call) == 14


def test_a_stream_frees_a_refused_message_without_the_collector():
    messages = []

    class Refusing(_InferStream):
        def unpack(self, data):
            messages.append(weakref.ref(message := memoryview(data)))
            return [message]

        def prepare(self, message, received_at):
            try:
                raise ValueError
            except ValueError:
                raise stagewise.InputError("no") from None

    async def refuse():
        stream = Refusing(SimpleNamespace(backlog=Backlog(1)), None, None)
        await stream._accept_all(b"large")
        stream._abandon()

    gc.disable()
    try:
        asyncio.run(refuse())
        assert messages[0]() is None
    finally:
        gc.enable()


def test_a_request_that_can_never_fit_does_not_wait_for_room(client, folder):
    write_pipeline(folder, "small", "inputs: [x]\noutputs: [inputs.x]\nlimits: {max_memory_mb: 1}")
    with pytest.raises(stagewise.OverloadedError, match="max_memory_mb"):
        next(client.init("small").map([{"x": np.zeros(1 << 18)}]))
