"""Decoupled and sequence models. Each test runs on their imports, on Triton under
`make test-triton`, and there also on imports that leave every step on Triton."""

import numpy as np
import pytest
import tritonclient.grpc as triton
from support.inference import Replies, triton_inputs
from support.servers import Server
from support.triton import serve_triton, triton_environment
from support.triton_streams import MODELS, build_repository
from support.waiting import wait_until
from tritonclient.utils import InferenceServerException

from stagewise.cli import main

REAL = [pytest.param(name, marks=pytest.mark.real_triton) for name in ("triton", "remote")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return build_repository(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def real_triton(models, tmp_path_factory):
    triton_environment()
    with serve_triton(models, tmp_path_factory.mktemp("triton")) as target:
        yield target


@pytest.fixture(scope="module", params=["stagewise", *REAL])
def client(request, models, tmp_path_factory):
    target = None if request.param == "stagewise" else request.getfixturevalue("real_triton")
    if request.param == "triton":
        with triton.InferenceServerClient(target) as client:
            yield client
        return
    folder = tmp_path_factory.mktemp(request.param)
    flags = ["--python", "remote", "--remote", target] if target else []
    paths = [folder / name / "pipeline.yaml" for name in MODELS]
    for name, path in zip(MODELS, paths, strict=True):
        command = ["import", "triton", str(models), "--model", name, "-o", str(path.parent)]
        assert main([*command, *flags]) == 0
        if name != "count":
            path.write_text(path.read_text() + "mode: serial\n")
    with Server(*paths) as server, triton.InferenceServerClient(server.target) as client:
        yield client


def number(x):
    return triton_inputs(x=np.array(x, ndmin=1))


def replies_to(client, model, x, count):
    with Replies(client) as replies:
        client.async_stream_infer(model, number(x), enable_empty_final_response=True)
        found = replies.take(count)
    assert replies.empty()
    return [reply if isinstance(reply, str) else reply[1:] for reply in found]


@pytest.mark.parametrize("x", [0, 3, 40])
def test_each_response_is_a_reply_from_whichever_thread_it_is_sent(client, x):
    expected = [({"y": [y]}, False) for y in range(x)]
    assert replies_to(client, "count", x, x + 1) == [*expected, ({}, True)]


def test_a_unary_call_is_refused(client):
    assert client.get_model_config("count").config.model_transaction_policy.decoupled
    with pytest.raises(InferenceServerException, match="decoupled transaction policy") as caught:
        client.infer("count", number(1))
    assert caught.value.status() == "StatusCode.UNIMPLEMENTED"


def test_an_error_comes_after_the_responses_before_it(client):
    *elements, error = replies_to(client, "count", -2, 3)
    assert elements == [({"y": [0]}, False), ({"y": [1]}, False)] and "broke" in error
    assert "no such count" in replies_to(client, "count", -3, 1)[0]


def test_a_hang_up_reaches_the_model(client, models):
    (mark := models / "count/cancelled").unlink(missing_ok=True)
    with Replies(client) as replies:
        client.async_stream_infer("count", number(-1))
        replies.take(3)
        client.stop_stream(cancel_requests=True)
    wait_until(mark.exists)


def test_steps_after_a_decoupled_one_run_on_each_response(client):
    with Replies(client) as replies:
        client.async_stream_infer("chain", number(5))
        found = [outputs for _, outputs, _ in replies.take(5)]
    assert found == [{"y": [y], "twice": [2 * y]} for y in range(5)]


def test_control_inputs(client):
    def controls(**flags):
        reply = client.infer("controls", number([[1]]), sequence_id=42, **flags)
        found = [reply.as_numpy(name) for name in ("start", "end", "ready", "id")]
        assert [array.dtype.name for array in found] == ["int32", "float32", "bool", "uint64"]
        return [array.tolist() for array in (*found, reply.as_numpy("asked"))]

    assert controls(sequence_start=True) == [[[6]], [[0]], [[True]], [[42]], [42, 1]]
    assert controls() == [[[5]], [[0]], [[True]], [[42]], [42, 0]]
    assert controls(sequence_end=True) == [[[5]], [[1]], [[True]], [[42]], [42, 2]]
    both = controls(sequence_start=True, sequence_end=True)
    assert both == [[[6]], [[1]], [[True]], [[42]], [42, 3]]
    config = client.get_model_config("controls").config
    assert config.sequence_batching.max_sequence_idle_microseconds == 60_000_000


@pytest.mark.parametrize(("model", "factor"), [("tally", 1), ("doubled_tally", 2)])
def test_sequences_keep_their_state_apart(client, model, factor):
    def add(name, x, **flags):
        return client.infer(model, number(x), sequence_id=name, **flags).as_numpy("y") / factor

    assert [add(1, 1, sequence_start=True), add(2, 10, sequence_start=True)] == [1, 10]
    assert [add(1, 2), add(2, 20), add(1, 7, sequence_start=True)] == [3, 30, 7]
    assert [add(1, 1, sequence_end=True), add(2, 1, sequence_end=True)] == [8, 31]
    for name in (1, 0):
        with pytest.raises(InferenceServerException):
            add(name, 1)
