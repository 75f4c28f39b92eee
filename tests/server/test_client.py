"""A pipeline reached through `Client` behaves as one in process does."""

import asyncio
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support.servers import PIPELINES, write_pipeline

import stagewise

GRID = np.arange(120_000, dtype=np.float32).reshape(300, 400)
EXACT = {
    "scalar": np.array(-7, np.int64),
    "empty": np.zeros((0, 3), np.float64),
    "transposed": GRID.T,
    "sliced": GRID[5:9, ::-3],
    "broadcast": np.broadcast_to(GRID[0], (100, 400)),
    "strings": np.array([["", "naïve 猫"], ["nul\0", "x" * 100_000]], object),
    "a string": np.array("alone", object),
    "no strings": np.empty((2, 0), object),
    "bytes": np.array([b"\xff\0", b""], object),
    "float16": np.array([0.1, np.nan, -0.0, np.inf], np.float16),
    "bfloat16": GRID.astype(ml_dtypes.bfloat16).T,
    "bool": np.array([True, False]),
    "complex": np.array([1 + 2j], np.complex64),
}


def assert_exact(got, sent):
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    if sent.dtype == object:
        assert got.tolist() == sent.tolist()
    else:
        assert got.tobytes() == sent.tobytes()


@pytest.fixture(scope="module")
def echo(client):
    return client.init("echo")


@pytest.fixture(scope="module")
def scale(client):
    return client.init("scale")


@pytest.fixture(scope="module")
def local_scale(folder):
    with stagewise.Pipeline(folder / "scale.yaml", mode="serial") as pipeline:
        yield pipeline


@pytest.mark.parametrize("kind", EXACT)
def test_tensors_arrive_exact(echo, kind):
    inputs = {"x": EXACT[kind]}
    assert_exact(echo.infer(inputs)["y"], EXACT[kind])
    assert_exact(echo.get_output(echo.run(inputs))["y"], EXACT[kind])
    assert_exact(next(echo.map([inputs]))["y"], EXACT[kind])


def test_50_mb_pass_with_default_settings(echo):
    sent = np.arange(50 << 18, dtype=np.int32)
    assert np.array_equal(echo.infer({"x": sent})["y"], sent)


@pytest.mark.parametrize("items", [[], [GRID, GRID[:0], GRID[1, :3]]])
def test_sequences_arrive_exact(echo, items):
    got = echo.infer({"x": items})["y"]
    assert isinstance(got, list)
    for after, before in zip(got, items, strict=True):
        assert_exact(after, before)


def test_lists_are_converted_and_absent_outputs_left_out(scale):
    result = scale.infer({"x": [1, 2]})
    assert list(result) == ["y", "x"]
    assert_exact(result["y"], np.array([2, 4], np.float32))
    assert scale.infer({"x": [1], "note": "hi"}, outputs=["note"]) == {"note": "hi"}
    assert scale.infer({"x": [1]}, outputs=[]) == {}
    assert result["y"].flags.writeable


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ({"x": np.zeros(2)}, {}),
        ({"x": [[1]]}, {}),
        ({"x": np.ma.masked_less(np.float32([1, -1]), 0)}, {}),
        ({"x": [1.0, np.ma.masked]}, {}),
        ({"x": ["a"]}, {}),
        ({"x": [1], "note": "\ud800"}, {}),
        ({"xx": [1]}, {}),
        ({}, {}),
        ([1], {}),
        ({"x": [1]}, {"outputs": ["yy"]}),
        ({"x": [1]}, {"outputs": "y"}),
        ({"x": [1]}, {"deadline": float("nan")}),
        ({"x": [1]}, {"deadline": "soon"}),
    ],
)
def test_mistakes_get_the_same_error_as_in_process(scale, local_scale, inputs, options):
    with pytest.raises(stagewise.InputError) as local:
        local_scale.infer(inputs, **options)
    with pytest.raises(stagewise.InputError) as remote:
        scale.infer(inputs, **options)
    assert str(remote.value) == str(local.value)


@pytest.mark.parametrize("text", ["short", "猫é%\n" * 1_500, "猫" * 1_000_000], ids=len)
def test_a_modules_error_keeps_its_class_module_and_whole_text(client, folder, text):
    with (
        stagewise.Pipeline(folder / "fail.yaml") as local,
        pytest.raises(stagewise.ModuleError) as own,
    ):
        local.infer({"text": text})
    pipeline = client.init("fail")
    calls = (
        pipeline.infer,
        lambda inputs: pipeline.get_output(pipeline.run(inputs)),
        lambda inputs: next(pipeline.map([inputs])),
        lambda inputs: asyncio.run(pipeline.ainfer(inputs)),
    )
    for call in calls:
        with pytest.raises(stagewise.ModuleError) as failure:
            call({"text": text})
        assert failure.value.module == "grumpy"
        assert str(failure.value) == str(own.value)


def test_get_output_takes_the_oldest_and_a_timeout_loses_nothing(hold, door):
    tickets = [hold.run(door.request(key)) for key in "abc"]
    for timeout in (0, 0.01):
        with pytest.raises(stagewise.WaitTimeout):
            hold.get_output(timeout=timeout)
    door.open()
    assert hold.get_output(tickets[1]) == door.request("b")
    assert [hold.get_output(), hold.get_output()] == [door.request("a"), door.request("c")]
    with pytest.raises(stagewise.NotFoundError):
        hold.get_output()


def test_a_failed_request_leaves_the_line(scale):
    scale.run({"x": [-1]})
    scale.run({"x": [1]})
    with pytest.raises(stagewise.ModuleError):
        scale.get_output()
    assert scale.get_output()["y"] == 2


def test_a_result_can_be_fetched_again_by_another_client(server, scale):
    ticket = scale.run({"x": [3]})
    assert scale.get_output(ticket)["y"] == 6
    assert server.client().pipeline("scale").get_output(ticket)["y"] == 6
    with pytest.raises(stagewise.NotFoundError):
        scale.get_output("no such ticket")


def test_a_request_id_runs_once(hold, door):
    door.open()
    ticket = hold.run(door.request("a"), request_id="once")
    assert hold.run(door.request("a"), request_id="once") == ticket
    assert hold.infer(door.request("a"), request_id="once") == door.request("a")
    assert door.starts("a") == 1
    with pytest.raises(stagewise.InputError):
        hold.run(door.request("b"), request_id="once")


def test_map_is_lazy_and_in_order(scale):
    source = itertools.count()
    results = scale.map({"x": [number]} for number in source)
    assert [r["y"].item() for r in itertools.islice(results, 700)] == list(range(0, 1400, 2))
    results.close()
    assert next(source) <= 700 + 257
    assert list(scale.map([])) == []


def test_map_captures_a_reused_buffer(scale):
    def requests(buffer):
        for number in range(50):
            buffer[:] = number
            yield {"x": buffer}

    results = scale.map(requests(np.zeros(1, np.float32)))
    assert [result["x"].item() for result in results] == list(range(50))


@pytest.mark.parametrize(
    ("bad", "error"), [([-1], stagewise.ModuleError), ("text", stagewise.InputError)]
)
def test_map_raises_in_turn(scale, bad, error):
    results = scale.map({"x": x} for x in ([1], [2], bad, [3]))
    assert [next(results)["y"], next(results)["y"]] == [2, 4]
    with pytest.raises(error):
        next(results)


def test_threads_and_event_loops_share_a_client(scale):
    async def several(start):
        results = await asyncio.gather(*(scale.ainfer({"x": [start + n]}) for n in range(20)))
        return [result["y"].item() for result in results]

    with ThreadPoolExecutor(4) as threads:
        got = threads.map(lambda start: asyncio.run(several(start)), range(0, 80, 20))
    assert list(itertools.chain(*got)) == list(range(0, 160, 2))


def test_set_params_describe_and_stats(scale, local_scale):
    scale.set_params("scale", {"factor": np.float32(10)})
    try:
        assert scale.infer({"x": [1]})["y"] == 10
    finally:
        scale.set_params("scale", {"factor": 2})
    with pytest.raises(stagewise.InputError, match="scale"):
        scale.set_params("scael", {"factor": 2})
    assert scale.describe()["inputs"] == local_scale.describe()["inputs"]
    assert scale.stats().keys() == local_scale.stats().keys()


def test_a_handle_survives_a_reload_that_changes_the_signature(server, client, folder):
    text = PIPELINES["echo"].replace("inputs: [x]", "inputs: {x: {dtype: %s}}")
    write_pipeline(folder, "shifting", text % "int8")
    client.init("shifting")
    handles = [server.client().pipeline("shifting") for _ in range(4)]
    write_pipeline(folder, "shifting", text % "float16")
    client.init("shifting", reload=True)
    results = [
        handles[0].infer({"x": [1]}),
        handles[1].infer({"x": [1.5]}),
        asyncio.run(handles[2].ainfer({"x": [1]})),
        *handles[3].map([{"x": [2]}, {"x": [3]}, {"x": [3.5]}]),
    ]
    assert [result["y"].item() for result in results] == [1, 1.5, 1, 2, 3, 3.5]
    assert {result["y"].dtype.name for result in results} == {"float16"}


def test_closing_a_client_stops_no_pipeline(server, scale):
    with server.client() as other:
        handle = other.pipeline("scale")
    with pytest.raises(stagewise.StoppedError, match="client is closed"):
        handle.infer({"x": [1]})
    assert scale.infer({"x": [1]})["y"] == 2


def test_an_unknown_pipeline_gets_a_suggestion(client):
    with pytest.raises(stagewise.NotFoundError, match="did you mean 'scale'"):
        client.pipeline("scael")


def test_no_server_is_an_unavailable_error():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{unlistening.getsockname()[1]}"
        with (
            stagewise.Client(target) as client,
            pytest.raises(stagewise.UnavailableError, match=target),
        ):
            client.pipeline("echo")


def test_a_reply_over_the_clients_limit_names_the_setting(server, client):
    client.init("zeros")
    with pytest.raises(stagewise.InputError, match="max_message_mb"):
        server.client(max_message_mb=1).pipeline("zeros").infer({"size": 2 << 20})
