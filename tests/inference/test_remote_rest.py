"""`remote` modules over REST, against another Stagewise and a scripted server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support.inference import caller
from support.servers import Door, Server, issue_certificates
from support.triton import serve_triton, write_double
from support.waiting import wait_until

import stagewise

X = np.arange(8, dtype=np.float32).reshape(2, 4)
ONE = {"outputs": [{"name": "y", "datatype": "INT8", "shape": [1], "data": [1]}]}


class Scripted(BaseHTTPRequestHandler):
    """Has no metadata, and gives its server's `replies` in turn: (status, body, bytes missing)."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        status, body, missing = self.server.replies.pop(0)
        self.send_response(status)
        self.send_header("content-length", len(text := json.dumps(body).encode()) + missing)
        self.end_headers()
        self.wfile.write(text)


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.remote = {"target": f"http://127.0.0.1:{server.server_port}", "model": "m"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("binary", [True, False])
def test_the_signature_and_answers_come_from_the_server(models_server, tmp_path, binary):
    remote = {"target": models_server.rest_url, "model": "scale", "version": 1, "binary": binary}
    top = {"inputs": {"x": {}, "note": {"optional": True}}}
    with stagewise.Pipeline(caller(tmp_path, remote, ("x", "note"), ("y", "note"), top)) as far:
        large = np.random.default_rng(0).random((30_000, 4), np.float32)
        result = far.infer({"x": large, "note": ["é"]})
        np.testing.assert_array_equal(result["y"], 2 * large, strict=True)
        assert result["note"].tolist() == ["é"]
        assert far.infer({"x": X}).keys() == {"y"}
        with pytest.raises(stagewise.InputError, match="must be float32"):
            far.infer({"x": X.astype("f8")})
        with pytest.raises(stagewise.ModuleError, match=r"(?s)HTTP 500.*negative"):
            far.infer({"x": -X})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": "sums"}, "HTTP 404: there is no pipeline 'sums'"),
        ({"version": 2}, "has no version '2'"),
        ({"model": "count"}, "is decoupled"),
        ({"tls": True}, "must start with https://"),
    ],
)
def test_mistakes_are_found_at_load(streams_server, tmp_path, settings, expected):
    remote = {"target": streams_server.rest_url, "model": "sum"} | settings
    with pytest.raises(stagewise.ConfigError, match=expected):
        stagewise.Pipeline(caller(tmp_path, remote))


def test_a_session_is_passed_on(streams_server, tmp_path):
    path = caller(tmp_path, {"target": streams_server.rest_url, "model": "sum"}, stateful="session")
    with stagewise.Pipeline(path) as far, far.session() as a, far.session("812") as b:
        turns = (a, 1), (b, 10), (a, 2), (b, 20)
        assert [session.infer({"x": [x]})["y"] for session, x in turns] == [1, 10, 3, 30]


def test_cancels_and_deadlines_reach_the_server(models_server, tmp_path):
    door, theirs = Door(tmp_path), models_server.client().pipeline("hold")
    remote = {"target": models_server.rest_url, "model": "hold"}
    with stagewise.Pipeline(caller(tmp_path, remote, ["key"], ["key"])) as far:
        try:
            ticket = far.run(door.request("first"))
            wait_until(lambda: door.starts("first"))
            far.cancel(ticket)
            wait_until(lambda: theirs.stats()["requests"]["running"] == 0, seconds=20)
            with pytest.raises(stagewise.DeadlineError):
                far.infer(door.request("late"), deadline=0.3)
            wait_until(lambda: theirs.stats()["requests"]["running"] == 0, seconds=20)
        finally:
            door.open()


def test_what_is_retried_and_what_is_not(scripted, tmp_path):
    with stagewise.Pipeline(caller(tmp_path, scripted.remote, declared=["y"])) as far:
        scripted.replies = [(429, {}, 0), (503, {}, 0), (200, {}, 5), (200, ONE, 0)]
        assert far.infer({"x": X})["y"].tolist() == [1]
        scripted.replies = [(500, {"error": "no"}, 0), (200, {"outputs": 1}, 0)]
        for expected in ("HTTP 500: no", "cannot be read"):
            with pytest.raises(stagewise.ModuleError, match=expected):
                far.infer({"x": X})
    remote = scripted.remote | {"max_message_mb": 1}
    with stagewise.Pipeline(caller(tmp_path, remote, declared=["y"], side_effects=True)) as far:
        scripted.replies = [(503, {}, 0), (200, "x" * (2 << 20), 0)]
        for expected in ("HTTP 503", "larger than max_message_mb"):
            with pytest.raises(stagewise.ModuleError, match=expected):
                far.infer({"x": X})


def test_a_reply_that_cannot_be_read_does_not_show_the_token(scripted, tmp_path):
    remote = scripted.remote | {"token": "sesame"}
    with stagewise.Pipeline(caller(tmp_path, remote, declared=["y"])) as far:
        scripted.replies = [(200, {"outputs": [ONE["outputs"][0] | {"name": "sesame"}] * 2}, 0)]
        with pytest.raises(stagewise.ModuleError, match=r"output '\[token\]' is given twice"):
            far.infer({"x": X})


def test_only_a_missing_extension_excuses_the_configuration(scripted, tmp_path, monkeypatch):
    def do_get(self):
        self.send_response(status if self.path.endswith("/config") else 200)
        self.end_headers()
        self.wfile.write(json.dumps(ONE).encode())

    monkeypatch.setattr(Scripted, "do_GET", do_get, raising=False)
    for status in (400, 404, 501):  # noqa: B007 - the handler reads it
        stagewise.Pipeline(caller(tmp_path, scripted.remote)).stop()
    for status in (403, 429, 500, 503):
        with pytest.raises(stagewise.ConfigError, match=f"HTTP {status}"):
            stagewise.Pipeline(caller(tmp_path, scripted.remote))


def test_tls_and_a_token(models_server, tmp_path):
    issue_certificates(tmp_path)
    flags = ["--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server.key"]
    flags += ["--tls-client-ca", tmp_path / "ca.pem", "--token", "right", "--rest-port", "0"]
    with Server(models_server.folder / "scale.yaml", *flags) as server:
        remote = {"target": f"https://{server.rest_url.partition('//')[2]}", "model": "scale"}
        remote |= {"tls_cert": "client.pem", "tls_key": "client.key", "token": "right"}
        with pytest.raises(stagewise.ConfigError, match="CERTIFICATE_VERIFY_FAILED"):
            stagewise.Pipeline(caller(tmp_path, remote))
        remote["tls_ca"] = "ca.pem"
        with pytest.raises(stagewise.ConfigError, match="HTTP 401"):
            stagewise.Pipeline(caller(tmp_path, remote | {"token": "another"}))
        with stagewise.Pipeline(caller(tmp_path, remote)) as far:
            assert all(np.array_equal(far.infer({"x": X})["y"], 2 * X) for _ in range(3))


@pytest.mark.real_triton
def test_the_real_triton(tmp_path):
    write_double(tmp_path / "models")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ("--allow-http=true", "--http-address=127.0.0.1", f"--http-port={port}")
    top = {"inputs": {"x": {}, "note": {"optional": True}}}
    with serve_triton(tmp_path / "models", tmp_path, *flags):
        for binary in (True, False):
            remote = {"target": f"http://127.0.0.1:{port}", "model": "double", "binary": binary}
            path = caller(tmp_path, remote, ("x", "note"), ("y", "said"), top)
            with stagewise.Pipeline(path) as far:
                np.testing.assert_array_equal(far.infer({"x": X})["y"], 2 * X, strict=True)
                said = far.infer({"x": X, "note": [["é"], ["b"]]})["said"]
                assert said.tolist() == [["é".encode()], [b"b"]]
