"""/pipelines over HTTP: values, forms, events, sessions, errors, and the OpenAPI document."""

import gzip
import io
import json
import subprocess
import sys
import time
import zlib
from http.client import HTTPResponse

import httpx2
import jsonschema
import numpy as np
import pytest
from support.inference import Replies, triton_inputs
from support.monitoring import write_talk
from support.rest import (
    connect,
    events,
    head,
    post_bytes,
    read_to_end,
    write_count,
    write_mirror,
)
from support.servers import Door, Server, write_pipeline
from support.waiting import wait_until
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

STREAM = {"Accept": "text/event-stream"}
PAGE = "https://app.example"
VALUES = {
    "half": [[0.5, 1.0], [2.0, "-Infinity"]],
    "real": [0.1, "NaN", "Infinity"],
    "whole": 2**63 - 1,
    "pixels": [0, 255],
    "flag": True,
    "text": ["NaN", "é\0\n"],
    "file": {"base64": "AP8A"},
    "doc": {"file": "pipeline.yaml", "base64": [None, "NaN", 10**30]},
    "rows": [[1], [], [2, 3]],
    "free": [1.5, "NaN"],
}
# For 13, `y` is not UTF-8. For 14, it is complex, which Open Inference cannot carry.
TALLY = "def add(x, total): return {13: b'\\xff', 14: 1j}.get(x.item(), total + x), total + x"
TALLY_PIPELINE = """
    mode: serial
    inputs: {x: {dtype: int64, shape: [1]}}
    modules:
      add:
        python: tally.py:add
        inputs: {x: inputs.x}
        state: {total: {from: total, initial: [0]}}
        outputs: {y: {}, total: {dtype: int64, shape: [1]}}
    outputs: {y: add.y}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rest")
    paths = [write_mirror(folder), write_talk(folder), write_count(folder, "late", fails_at=2)]
    paths += [write_count(folder, "early", fails_at=0), write_count(folder, "wide", size=20_000)]
    paths += [write_pipeline(folder, name) for name in ("hold", "fail")]
    (folder / "tally.py").write_text(TALLY)
    paths.append(write_pipeline(folder, "tally", TALLY_PIPELINE))
    flags = ["--rest-port", 0, "--max-message-mb", 1, "--cors-origin", "HTTPS://App.example:443/"]
    with Server(*paths, *flags) as server:
        server.folder = folder
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def http(server):
    with httpx2.Client(base_url=server.rest_url, trust_env=False, timeout=60) as client:
        yield client


def failure(reply):
    return reply.status_code, reply.json()["error"]["type"]


def test_values_come_back_as_they_went_and_fit_the_document(http):
    reply = http.post("/pipelines/mirror", json={"inputs": VALUES}).json()
    assert reply == {"outputs": VALUES}
    operation = http.get("/openapi.json").json()["paths"]["/pipelines/mirror"]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate({"inputs": VALUES}, schema)
    jsonschema.validate(
        reply, operation["responses"]["200"]["content"]["application/json"]["schema"]
    )
    for wrong in ({"half": [[1]]}, {"pixels": [256]}, {"text": [1]}, {"other": 1}, {"rows": [1]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"inputs": wrong}, schema)

    large = {"real": [0.25] * 50_000}
    call = {"inputs": VALUES | large, "outputs": ["real"], "deadline": 60}
    assert http.post("/pipelines/mirror", json=call).json() == {"outputs": large}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\x89PNG", "curl -F"),
        (b"[]", "a JSON object"),
        (b'{"real": [1]}', "unknown field `real`"),
        (b'{"inputs": []}', "must be an object"),
        (b'{"inputs": {"reel": [1]}}', "did you mean 'real'"),
        (b'{"inputs": {"whole": 1, "whole": 2}}', "given twice"),
        (b'{"inputs": {"whole": 1.5}}', "int64"),
        (b'{"inputs": {"whole": "NaN"}}', "among numbers"),
        (b'{"inputs": {"real": [NaN]}}', 'the string "NaN"'),
        (b'{"inputs": {"real": [1e999]}}', "too large"),
        (b'{"inputs": {"real": [1, "2"]}}', "among numbers"),
        (b'{"inputs": {"real": [1, null]}}', "float32"),
        (b'{"inputs": {"half": [[1], [1, 2]]}}', "not a tensor"),
        (b'{"inputs": {"text": ["\\ud800"]}}', "not valid Unicode"),
        (b'{"inputs": {"text": ["\xff"]}}', "not valid JSON"),
        (b'{"inputs": {"file": {"file": "stages.py"}}}', "base64"),
        (b'{"inputs": {"file": {"base64": "?"}}}', "not base64"),
        (b'{"outputs": ["\\ud800"]}', ""),
        (b'{"request_id": "\\ud800", "deadline": "soon"}', ""),
        (b'{"deadline": 0}', ">= 0.001"),
        (b'{"session_end": true}', "need a `session`"),
        pytest.param(b'{"inputs": {"doc": %b}}' % (b"[" * 65 + b"]" * 65), "64 deep", id="deep"),
        pytest.param(b'{"inputs": {"real": %b}}' % (b"[" * 99 + b"]" * 99), "32 axes", id="axes"),
        pytest.param(b"[" * 500_000, "64 deep", id="bottomless"),
    ],
)
def test_bad_input_is_named(http, body, cause):
    reply = http.post("/pipelines/mirror", content=body)
    assert failure(reply) == (400, "InputError")
    assert cause in reply.json()["error"]["message"]


def test_float32_is_written_in_its_fewest_digits(http):
    random = np.random.default_rng(0)
    any_bits = random.integers(0, 0x7F800000, 5000, np.uint32).view(np.float32)
    real = np.concatenate([any_bits, random.normal(size=5000), [0, 0.1, 1e-5]], dtype=np.float32)
    reply = http.post("/pipelines/mirror", json={"inputs": {"real": real.tolist()}}).json()
    assert np.array_equal(np.float32(reply["outputs"]["real"]), real)
    assert reply["outputs"]["real"][-100:] == [float(str(number)) for number in real[-100:]]


def test_a_form_has_a_part_for_each_input(http):
    files = [("file", ("a.bin", b"\0\xff\0")), ("pixels", ("b.bin", b"\0\xff"))]
    files += [("text", (None, "[1]")), ("text", ("c.txt", "é".encode()))]
    data = {"real": "0.5", "doc": '"x"', "half": "[[1], [2]]", "rows": ["[1]", "[2, 3]"]}
    reply = http.post("/pipelines/mirror", files=files, data=data | {"deadline": "60"})
    assert reply.json()["outputs"] == {
        **{name: VALUES[name] for name in ("file", "pixels")},
        "text": ["[1]", "é"],
        "real": [0.5],
        "doc": "x",
        "half": [[1], [2]],
        "rows": [[1], [2, 3]],
    }
    for wrong in ([files[0]] * 2, [("other", files[0][1])], [("text", files[0][1])]):
        assert failure(http.post("/pipelines/mirror", files=wrong)) == (400, "InputError")
    many = [("text", (None, "a"))] * 1025
    assert failure(http.post("/pipelines/mirror", files=many)) == (413, "TooLargeError")
    whole = http.build_request("POST", "/pipelines/mirror", files=files)
    kind = {"Content-Type": whole.headers["Content-Type"]}
    cut = http.post("/pipelines/mirror", content=whole.read()[:-45], headers=kind)
    assert "ends before" in cut.json()["error"]["message"]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_a_npy_file_is_read_as_its_array(http):
    def post(**files):
        return http.post("/pipelines/mirror", files=files)

    arrays = {"pixels": np.uint8([1, 2]), "real": np.array([0.5], ">f4"), "text": np.array(["é"])}
    arrays |= {"half": np.float16([[1, 2], [3, 4]]).T, "free": np.array([[7]])}
    reply = post(**{name: npy(array) for name, array in arrays.items()})
    assert reply.json() == {"outputs": {name: array.tolist() for name, array in arrays.items()}}
    good = npy(arrays["pixels"])
    assert post(file=good).json()["outputs"]["file"]["base64"].startswith("k05VTVBZ")
    for bad in (
        npy(np.array([None])),
        good[:-1],
        good + b"\0",
        good[:20],
        good.replace(b"}", b"("),
    ):
        assert "not a valid .npy" in post(pixels=bad).json()["error"]["message"]
    assert failure(post(doc=npy(np.empty((10**9, 0))))) == (413, "TooLargeError")


def test_an_encoded_part_is_refused(http):
    def post(encoding):
        part = "a.txt", b"Y2F0", "text/plain", {"Content-Transfer-Encoding": encoding}
        return http.post("/pipelines/mirror", files={"text": part}).json()

    assert post("Binary") == {"outputs": {"text": ["Y2F0"]}}
    for encoding in ("base64", "quoted-printable"):
        assert encoding in post(encoding)["error"]["message"]


def test_open_inference_reads_json_by_the_same_rules(http):
    def post(data, start=b""):
        tensor = b'{"name": "real", "datatype": "FP32", "shape": [2], "data": [%b]}' % data
        body = start + b'{"inputs": [%b], "outputs": [{"name": "real"}]}' % tensor
        return http.post("/v2/models/mirror/infer", content=body).json()

    reply = post(b'-Infinity, "Infinity"', "\ufeff".encode())
    assert reply["outputs"][0]["data"] == ["-Infinity", "Infinity"]
    for data in (b"1e999, 0", b"-Infinity, -1e999"):
        assert "too large" in post(data)["error"]
    assert "call /pipelines/mirror" in http.post("/v2/models/mirror/generate", json={}).text


def test_an_empty_request_id_is_none(http):
    def post(whole, request_id):
        call = {"inputs": {"whole": whole}, "request_id": request_id}
        return http.post("/pipelines/mirror", json=call)

    assert [post(n, "").json()["outputs"]["whole"] for n in (1, 2)] == [1, 2]
    assert post(1, "used").is_success and "outputs or session" in post(2, "used").text


@pytest.mark.parametrize("route", ["infer", "generate", "generate_stream"])
def test_a_reply_that_cannot_be_encoded_ends_its_session(http, route):
    def post(x, **parameters):
        tensor = {"name": "x", "datatype": "INT64", "shape": [1], "data": [x]}
        call = {"inputs": [tensor]} if route == "infer" else {"x": x}
        call["parameters"] = {"sequence_id": route, **parameters}
        return http.post(f"/v2/models/tally/{route}", json=call)

    assert post(1, sequence_start=True).is_success
    assert "not UTF-8" in post(13).text
    assert "lost its state: output 'y' is not UTF-8" in post(0).text


def test_so_does_one_over_grpc_and_the_requests_behind_it_fail(server):
    def x(number):
        return triton_inputs(x=np.array([number]))

    with InferenceServerClient(server.target) as client:
        with pytest.raises(InferenceServerException, match="complex"):
            client.infer("tally", x(14), sequence_id=1, sequence_start=True)
        with pytest.raises(InferenceServerException, match="lost its state"):
            client.infer("tally", x(0), sequence_id=1)
        with Replies(client) as replies:
            for number in (1, 14, 0):
                client.async_stream_infer(
                    "tally", x(number), sequence_id=2, sequence_start=number == 1
                )
            first, failed, behind = replies.take(3)
    assert first[1] == {"y": [1]} and "complex" in failed and "lost its state" in behind


def test_bodies_may_be_compressed_but_not_huge(server, http):
    def post(content, encoding="identity"):
        headers = {"Content-Encoding": encoding}
        return http.post("/pipelines/mirror", content=content, headers=headers)

    body = b'{"inputs": {"whole": 3}}'.ljust(1 << 20)
    for reply in (
        post(body),
        post(gzip.compress(body), "gzip"),
        post(zlib.compress(body), "deflate"),
    ):
        assert reply.json() == {"outputs": {"whole": 3}}
    for reply in (
        post(body + b" "),
        post(iter([body, b" "])),
        post(gzip.compress(body * 9), "gzip"),
    ):
        assert failure(reply) == (413, "TooLargeError")
    for reply in (post(gzip.compress(body)[:-4], "gzip"), post(body, "gzip"), post(body, "br")):
        assert failure(reply) == (400, "InputError")
    with connect(server, head("mirror", 1 << 40, "Expect: 100-continue")) as connection:
        assert read_to_end(connection).startswith(b"HTTP/1.1 413")
    for ending in (b"", b"\r\n\r\n"):
        with connect(server, b"GET / HTTP/1.1\r\nX: " + b"x" * 66_000 + ending) as connection:
            assert read_to_end(connection).startswith(b"HTTP/1.1 400")


def test_each_failure_has_its_status(http, tmp_path):
    reply = http.post("/pipelines/fail", json={"inputs": {"text": "no"}})
    assert failure(reply) == (500, "ModuleError") and reply.json()["error"]["module"] == "grumpy"
    assert failure(http.post("/pipelines/other", json={})) == (404, "NotFoundError")
    assert failure(http.get("/other")) == (404, "NotFoundError")
    reply = http.put("/pipelines/fail")
    assert (reply.status_code, reply.headers["Allow"]) == (405, "GET, HEAD, POST")
    door = Door(tmp_path)
    late = {"inputs": door.request("late"), "deadline": 0.05}
    assert failure(http.post("/pipelines/hold", json=late)) == (504, "DeadlineError")
    door.open()


def test_the_port_lists_describes_and_shows(server, http):
    assert {"name": "talk", "state": "ready"} in http.get("/pipelines").json()["pipelines"]
    assert http.get("/pipelines/talk").json() == server.client().pipeline("talk").describe()
    assert "stagewise_requests_total" in http.get("/metrics").text
    assert http.get("/").status_code == http.get("/readyz").status_code == 200


def test_a_session_keeps_its_state_streamed_or_not(http):
    def post(headers=None, **fields):
        return http.post("/pipelines/talk", json={"session": "s", **fields}, headers=headers)

    assert failure(post(inputs={"x": 3})) == (404, "SessionError")
    assert post(inputs={"x": 3}, session_start=True).json() == {"outputs": {"y": [0, 1, 3]}}
    chunks = [(None, {"outputs": {"y": y}}) for y in (3, 4, 6)]
    assert events(post(STREAM, inputs={"x": 3}).text) == [*chunks, ("done", {})]
    assert events(post(STREAM, session_end=True).text) == [("done", {})]
    assert failure(post(STREAM, inputs={"x": 3})) == (404, "SessionError")


def test_a_streams_error_is_a_status_or_its_last_event(http):
    call = {"json": {"inputs": {"x": 5}}, "headers": STREAM}
    assert failure(http.post("/pipelines/early", **call)) == (500, "ModuleError")
    *chunks, (kind, data) = events(http.post("/pipelines/late", **call).text)
    assert chunks == [(None, {"outputs": {"y": y}}) for y in (0, 1)]
    assert (kind, data["error"]["module"]) == ("error", "count")


def test_a_slow_reader_holds_a_stream_back_and_a_hang_up_ends_it(server):
    log = server.folder / "wide" / "log"
    with connect(server, post_bytes("wide", {"x": -1}, "Accept: text/event-stream")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        before = None
        while before != (before := len(log.read_text().split())):
            assert before < 2000
            time.sleep(0.3)
        while len(log.read_text().split()) == before:
            assert connection.recv(1 << 20)
    wait_until(log.with_name("closed").exists)
    wait_until(lambda: not server.client().pipeline("wide").stats()["streams"]["open"])


def test_a_full_pipeline_says_when_to_retry_and_hang_ups_make_room(server, http, tmp_path):
    door, hold = Door(tmp_path), server.client().pipeline("hold")
    accepts = ["Accept: */*", "Accept: text/event-stream"] * 2
    callers = [connect(server, post_bytes("hold", door.request(n), accepts[n])) for n in range(4)]
    wait_until(lambda: hold.stats()["requests"]["running"] == 4)
    reply = http.post("/pipelines/hold", json={"inputs": door.request(4)})
    assert failure(reply) == (429, "OverloadedError") and reply.headers["Retry-After"] == "1"
    for caller in callers:
        caller.close()
    wait_until(lambda: hold.stats()["requests"]["cancelled"] == 4)
    door.open()
    call = {"inputs": door.request(5), "request_id": "once"}
    for _ in range(2):
        assert http.post("/pipelines/hold", json=call).json() == {"outputs": door.request(5)}
    assert door.starts(5) == 1


def test_a_hang_up_cancels_a_large_request(server, tmp_path):
    door, hold = Door(tmp_path), server.client().pipeline("hold")
    cancelled = hold.stats()["requests"]["cancelled"]
    body = json.dumps({"inputs": door.request("large")}).encode().ljust(100_000)
    # The first request widens TCP's window, so that the second's body comes in one read.
    with connect(server, head("mirror", 10**6) + b"{}".ljust(10**6)) as caller:
        with HTTPResponse(caller) as reply:
            reply.begin()
            assert reply.read() == b'{"outputs":{}}'
        caller.sendall(head("hold", len(body), "Expect: 100-continue"))
        assert caller.recv(100).startswith(b"HTTP/1.1 100")
        caller.sendall(body)
        wait_until(lambda: door.starts("large"))
    wait_until(lambda: hold.stats()["requests"]["cancelled"] > cancelled)
    door.open()


def test_pipelined_requests_are_answered_in_order(server):
    calls = [post_bytes("mirror", {"whole": n}) for n in range(3)]
    with connect(server, b"".join(calls) + post_bytes("mirror", {}, "Connection: close")) as both:
        replies = read_to_end(both).split(b"HTTP/1.1 ")[1:4]
    bodies = [json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in replies]
    assert bodies == [{"outputs": {"whole": n}} for n in range(3)]
    with connect(server, calls[0] * 40) as flood:
        assert read_to_end(flood).startswith(b"HTTP/1.1 400")


def test_an_offer_of_http_2_is_passed_over(server):
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
    calls = post_bytes("mirror", {"whole": 7}, *offer) + post_bytes(
        "mirror", {}, "Connection: close"
    )
    with connect(server, calls) as connection:
        assert b'{"outputs":{"whole":7}}HTTP/1.1 200' in read_to_end(connection)
    with connect(server, b"CONNECT / HTTP/1.1\r\n\r\n") as connection:
        assert read_to_end(connection).startswith(b"HTTP/1.1 400")


def test_only_named_web_origins_may_call(server, http):
    def post(**headers):
        return http.post("/pipelines/mirror", content=b"{}", headers=headers)

    for origin in ("https://other.example", "null", f"{PAGE}.other.example", "http://127.0.0.1:1"):
        for reply in (post(Origin=origin), http.options("/pipelines", headers={"Origin": origin})):
            assert failure(reply) == (403, "AuthError")
            assert "access-control-allow-origin" not in reply.headers
    assert post(Origin=server.rest_url).status_code == 200
    assert post(Origin="http://other.example", Host="other.example").status_code == 421
    reply = post(Origin=PAGE)
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    asking = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization"}
    reply = http.options("/pipelines/mirror", headers=asking)
    assert (reply.status_code, reply.headers["Access-Control-Allow-Headers"]) == (
        204,
        "authorization",
    )


def test_generated_requests_get_documented_answers(server, tmp_path):
    # On a busy machine, a deadline of milliseconds may pass.
    config = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", 504]\n'
    (tmp_path / "schemathesis.toml").write_text(config)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.rest_url}/openapi.json"]
    command += ["--include-path-regex", "^/pipelines(/mirror)?$", "--checks", checks]
    command += ["--phases", "fuzzing", "--max-examples", "40", "--seed", "1", "--no-shrink"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Tested: 3" in done.stdout, done.stdout + done.stderr
