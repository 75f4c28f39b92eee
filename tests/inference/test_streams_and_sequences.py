"""Decoupled models and sequences, through the real tritonclient."""

import queue
from contextlib import contextmanager

import numpy as np
import pytest
import tritonclient.grpc as triton
from support.inference import Replies, triton_inputs
from support.waiting import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException


@pytest.fixture(scope="module")
def client(streams_server):
    with triton.InferenceServerClient(streams_server.target) as client:
        yield client


def number(x):
    return triton_inputs(x=np.array([x]))


def raw_request(model, x, **fields):
    tensor = {"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [x]}}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], **fields)


def test_the_configuration_shows_streams_and_sessions(client):
    count, total, plain = (client.get_model_config(n).config for n in ("count", "sum", "double"))
    assert count.model_transaction_policy.decoupled and not count.HasField("sequence_batching")
    assert [(port.name, port.dims) for port in count.output] == [("y", [1])]
    assert total.sequence_batching.max_sequence_idle_microseconds == 60_000_000
    assert not plain.HasField("model_transaction_policy")
    assert not plain.HasField("sequence_batching")


def test_a_unary_call_refuses_a_decoupled_model(client):
    with pytest.raises(InferenceServerException, match="decoupled transaction policy") as caught:
        client.infer("count", number(1))
    assert caught.value.status() == "StatusCode.UNIMPLEMENTED"


def test_each_chunk_is_a_reply_and_an_empty_final_one_comes_if_asked_for(client):
    with Replies(client) as replies:
        client.async_stream_infer("count", number(2), request_id="a")
        assert replies.take(2) == [("a", {"y": [0]}, False), ("a", {"y": [1]}, False)]
        client.async_stream_infer(
            "count", number(100), request_id="b", enable_empty_final_response=True
        )
        assert replies.take(100) == [("b", {"y": [y]}, False) for y in range(100)]
        assert replies.take(1) == [("b", {}, True)]
        client.async_stream_infer("count", number(0), request_id="c")
    assert replies.empty()


def test_a_final_output_follows_the_elements(client):
    with Replies(client) as replies:
        client.async_stream_infer("totals", number(2))
    found = [outputs for _, outputs, _ in replies.take(3)]
    assert found == [{"y": 0, "square": 0}, {"y": 1, "square": 1}, {"total": 1}]


@pytest.mark.parametrize(("x", "cause"), [(-2, "ValueError: no 2"), (-3, "is complex128")])
def test_an_error_follows_the_elements_before_it_and_ends_only_its_request(client, x, cause):
    with Replies(client) as replies:
        client.async_stream_infer("spoilt", number(x), enable_empty_final_response=True)
        *elements, error = replies.take(3)
        assert [outputs["y"] for _, outputs, _ in elements] == [0, 1]
        assert cause in error
        client.async_stream_infer("double", number(4))
        assert replies.take(1) == [("", {"y": [8]}, True)]
    assert replies.empty()


@contextmanager
def raw_stream(server):
    """Unlike tritonclient, it reads only when the test does."""
    requests = queue.SimpleQueue()
    channel = server.channel([("grpc.http2.bdp_probe", 0)])
    call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
        iter(requests.get, None), timeout=60
    )
    try:
        yield requests.put, call
    finally:
        call.cancel()
        requests.put(None)


def test_endless_streams_hold_up_no_other_request(streams_server):
    with raw_stream(streams_server) as (send, call):
        for _ in range(40):
            send(raw_request("count", -1, id="endless"))
        send(raw_request("double", 1, id="plain"))
        send(raw_request("count", 1, id="short"))
        awaited = {"plain", "short"}
        while awaited:
            awaited.discard(next(call).infer_response.id)
    stats = streams_server.client().pipeline("count").stats
    wait_until(lambda: stats()["requests"]["running"] == 0)


def test_unread_replies_suspend_the_source_and_a_hang_up_closes_it(streams_server, client):
    log, closed = (streams_server.folder / name for name in ("log", "closed"))
    log.write_text("")
    closed.unlink(missing_ok=True)
    with raw_stream(streams_server) as (send, call):
        send(raw_request("large", -1))
        wait_until(lambda: len(log.read_text().split()) >= 16)
        for x in range(50):
            client.infer("double", number(x))
        assert len(log.read_text().split()) < 32
        for y in range(50):
            (raw,) = next(call).infer_response.raw_output_contents
            assert np.array_equal(np.frombuffer(raw, np.int64), np.full(131072, y))
    wait_until(closed.exists)


@pytest.mark.parametrize("name", [7, "camera-7"])
def test_a_sequence_is_a_session_and_starting_it_again_restarts_it(client, name):
    def add(x, **flags):
        return client.infer("sum", number(x), sequence_id=name, **flags).as_numpy("y").item()

    with pytest.raises(InferenceServerException, match="was never started"):
        add(1)
    assert [add(1, sequence_start=True), add(2), add(5, sequence_start=True)] == [1, 3, 5]
    assert add(1, sequence_end=True) == 6
    with pytest.raises(InferenceServerException, match="has ended"):
        add(1)
    with pytest.raises(InferenceServerException, match="a request needs one"):
        client.infer("sum", number(1))


def test_sequences_on_one_stream_keep_their_own_order_and_state(client):
    with Replies(client) as replies:
        for turn in range(6):
            for name in range(1, 65):
                flags = {"sequence_start": turn == 0, "sequence_end": turn == 5}
                client.async_stream_infer(
                    "sum", number(name), request_id=str(name), sequence_id=name, **flags
                )
    found = {}
    for name, outputs, _ in replies.take(6 * 64):
        found.setdefault(int(name), []).extend(outputs["y"])
    assert found == {name: [name * n for n in range(1, 7)] for name in range(1, 65)}


def test_the_streams_of_one_sequence_come_one_after_another(client):
    with Replies(client) as replies:
        for x in (40, 2):
            client.async_stream_infer("count", number(x), sequence_id=1)
    assert [outputs["y"][0] for _, outputs, _ in replies.take(42)] == [*range(40), 0, 1]
