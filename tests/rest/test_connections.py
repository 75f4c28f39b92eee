"""The REST port's connections: their limits, tokens and TLS, and the drain."""

import re
import ssl
import time
from contextlib import ExitStack

import httpx2
import pytest
from support.rest import connect, head, post_bytes, read_to_end, write_count, write_mirror
from support.servers import Door, Server, command_line, issue_certificates, write_pipeline
from support.waiting import wait_until

# The server's interpreter runs this first. It leaves 96 connections to the REST port.
SMALL_LIMITS = """
import resource
from stagewise.server.http import connection

connection.READ_S = connection.WRITE_S = connection.IDLE_S = 1
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
"""
FEW_CONNECTIONS = SMALL_LIMITS.replace("IDLE_S = 1", "IDLE_S = 600")


def test_slow_idle_and_surplus_connections_are_closed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SMALL_LIMITS)
    paths = write_mirror(tmp_path), write_count(tmp_path, "wide", size=20_000)
    paths += (write_count(tmp_path, "quiet", pauses_at=0),)
    with (
        Server(*paths, "--rest-port", 0, env={"PYTHONPATH": tmp_path}) as server,
        ExitStack() as stack,
    ):

        def opened(data=b""):
            return stack.enter_context(connect(server, data))

        crowd = [opened() for _ in range(300)]
        assert opened(post_bytes("mirror", {})).recv(12) == b"HTTP/1.1 200"
        assert not any(map(read_to_end, crowd))

        opened(post_bytes("wide", {"x": -1}, "Accept: text/event-stream"))
        wait_until((tmp_path / "wide" / "log").exists)
        patient = opened(post_bytes("quiet", {"x": 1}))
        idle, stalled = opened(post_bytes("mirror", {})), opened(head("mirror", 9) + b"{")
        dripping = {opened(b"GET / HTTP/1.1\r\nX: "), opened(head("mirror", 10**6))}

        def drip():
            time.sleep(0.1)
            for connection in list(dripping):
                try:
                    connection.send(b" ")
                except OSError:
                    dripping.remove(connection)
            return not dripping

        wait_until(drip)
        assert read_to_end(idle).startswith(b"HTTP/1.1 200") and not read_to_end(stalled)
        (tmp_path / "quiet" / "gate").touch()
        assert patient.recv(12) == b"HTTP/1.1 200"
        wait_until((tmp_path / "wide" / "closed").exists)
        assert "Traceback" not in server.log


def test_unread_replies_count_against_the_server(tmp_path):
    limit = "from stagewise.server import submission\nsubmission._LEAST_BACKLOG_BYTES = 0"
    (tmp_path / "sitecustomize.py").write_text(limit)
    paths = write_pipeline(tmp_path, "zeros"), write_mirror(tmp_path)
    flags = "--mode", "serial", "--rest-port", 0, "--max-message-mb", 11
    with (
        Server(*paths, *flags, env={"PYTHONPATH": tmp_path}) as server,
        httpx2.Client(base_url=server.rest_url, trust_env=False, timeout=60) as http,
    ):
        with connect(server, post_bytes("zeros", {"size": 12 << 20})) as unread:
            assert unread.recv(12) == b"HTTP/1.1 200"
            assert http.post("/pipelines/mirror", json={}).status_code == 429
        wait_until(lambda: http.post("/pipelines/mirror", json={}).status_code == 200)
        reply = http.post("/pipelines/mirror", content=b"[" + b"," * 10_000_001)
        assert reply.status_code == 413 and "10,000,000" in reply.text
        part = None, b'{"a": [%b0]}' % (b"0," * 10)
        rest = None, b"[" + b"," * 9_999_990
        reply = http.post("/pipelines/mirror", files={"doc": part, "real": rest})
        assert reply.status_code == 413 and "the form holds" in reply.text


def test_tokens_and_tls_are_checked_before_the_body(tmp_path):
    pem = issue_certificates(tmp_path)
    tls = ssl.create_default_context(cafile=pem / "ca.pem")
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    flags = ["--tls-cert", pem / "server.pem", "--tls-key", pem / "server.key", "--token", "user"]
    (tmp_path / "sitecustomize.py").write_text(FEW_CONNECTIONS)
    env = {"PYTHONPATH": tmp_path}
    with (
        Server(write_mirror(tmp_path), "--rest-port", 0, *flags, env=env) as server,
        httpx2.Client(verify=tls, trust_env=False, timeout=60) as http,
        ExitStack() as crowd,
    ):
        # Neither silent callers nor those who stall in the handshake keep others out.
        for start in [b""] * 100 + [b"\x16"] * 100:
            crowd.enter_context(connect(server, start))
        secure, token = server.rest_url.replace("http", "https"), {"Authorization": "Bearer user"}
        assert http.get(f"{server.rest_url}/pipelines", headers=token).status_code == 403
        assert http.get(f"{server.rest_url}/readyz").status_code == 200
        for path in ("/pipelines", "/pipelines/mirror", "/pipelines/other", "/openapi.json"):
            reply = http.get(secure + path, headers={"Authorization": "Bearer wrong"})
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        call = {"inputs": {"real": [0.5] * 100_000}}
        reply = http.post(f"{secure}/pipelines/mirror", json=call, headers=token)
        assert reply.json() == {"outputs": call["inputs"]}
        with tls.wrap_socket(connect(server), server_hostname="127.0.0.1") as connection:
            connection.sendall(head("mirror", 1000))
            assert connection.recv(12) == b"HTTP/1.1 401"
        assert "Traceback" not in server.log


def test_mutual_tls_and_the_admin_token_guard_the_control_routes(tmp_path):
    pem = issue_certificates(tmp_path)
    flags = ["--tls-cert", pem / "server.pem", "--tls-key", pem / "server.key"]
    flags += ["--tls-client-ca", pem / "ca.pem", "--token", "user", "--admin-token", "admin"]

    def post(path, token="user", certificate="client", scheme="https"):
        tls = ssl.create_default_context(cafile=pem / "ca.pem")
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if certificate:
            tls.load_cert_chain(pem / f"{certificate}.pem", pem / f"{certificate}.key")
        url = server.rest_url.replace("http", scheme) + path
        headers = {"Authorization": f"Bearer {token}"}
        return httpx2.post(url, json={}, headers=headers, verify=tls, trust_env=False, timeout=60)

    infer, model = "/pipelines/mirror", "/v2/repository/models/mirror"
    with Server(write_mirror(tmp_path), "--rest-port", 0, *flags) as server:
        for certificate in (None, "stranger"):
            with pytest.raises(httpx2.TransportError):
                post(f"{model}/unload", "admin", certificate)
        assert post(f"{model}/unload", "admin", scheme="http").status_code == 403
        for verb, before, after in [("unload", 200, 503), ("load", 503, 200)]:
            assert post(f"{model}/{verb}", "wrong").status_code == 401
            refusal = post(f"{model}/{verb}")
            assert refusal.status_code == 403 and "admin token" in refusal.json()["error"]
            assert post(infer).status_code == before
            assert post(f"{model}/{verb}", "admin").status_code == 200
            assert post(infer).status_code == after
        assert "Traceback" not in server.log


def test_a_full_pipeline_refuses_tensors_before_their_body(tmp_path):
    path, door = write_pipeline(tmp_path, "hold"), Door(tmp_path)
    path.write_text(re.sub(r"max_requests: \d+", "max_requests: 1", path.read_text()))
    with (
        Server(path, "--rest-port", 0) as server,
        connect(server, post_bytes("hold", door.request("a"))) as waiting,
    ):
        wait_until(lambda: door.starts("a"))
        headers = head("hold", 2).replace(b"/pipelines/hold", b"/v2/models/hold/infer")
        with connect(server, headers) as refused:
            assert refused.recv(12) == b"HTTP/1.1 429"
            door.open()
            assert waiting.recv(12) == b"HTTP/1.1 200"
            # The refused body is passed over, and the connection serves the next request.
            refused.sendall(b"{}" + post_bytes("hold", door.request("b"), "Connection: close"))
            assert read_to_end(refused).endswith(b'/b"}}')
        assert server.client().pipeline("hold").stats()["requests"]["refused"] == 1


def test_a_shutdown_finishes_requests_and_refuses_new_ones(tmp_path):
    door = Door(tmp_path)
    with (
        Server(write_pipeline(tmp_path, "hold"), "--rest-port", 0) as server,
        connect(server) as idle,
        connect(server, post_bytes("hold", door.request("a"))) as waiting,
        httpx2.Client(base_url=server.rest_url, trust_env=False) as http,
    ):
        wait_until(lambda: door.starts("a"))
        server.signal()
        wait_until(lambda: http.get("/readyz").status_code == 503)
        assert http.post("/pipelines/hold", json={"inputs": door.request("b")}).status_code == 503
        door.open()
        assert read_to_end(waiting).endswith(b'/a"}}') and not read_to_end(idle)
        assert server.wait() == 0 and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("origin", "cause"), [("app.example", "SCHEME://HOST"), ("http://a", "needs --rest-port")]
)
def test_a_useless_origin_is_an_error(origin, cause):
    done = command_line("serve", "any.yaml", "--cors-origin", origin)
    assert done.returncode == 2 and cause in done.stderr
