"""--http-port: metrics, probes, and who may read them."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys

import pytest
from support.monitoring import ODD, get, http_port, scrape, write_chain
from support.servers import Door, Server, command_line, issue_certificates, write_pipeline
from support.waiting import wait_until

import stagewise

NESTED = """
    mode: serial
    inputs: {x: {dtype: float32, shape: [n]}}
    modules:
      before: {python: steps.py:step, inputs: {x: inputs.x}, outputs: [y]}
      each: {pipeline: inner.yaml, inputs: {x: before.y}, for_each: [x]}
      after: {python: steps.py:step, inputs: {x: each.y}, outputs: [y]}
    outputs: {y: after.y, x: inputs.x}
"""
INNER = """
    modules:
      one: {python: steps.py:step, inputs: {x: inputs.x}, outputs: [y]}
    outputs: {y: one.y}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    paths = [write_chain(folder), write_pipeline(folder, "nested", NESTED)]
    write_pipeline(folder, "inner", INNER)
    with Server(*paths, write_pipeline(folder, "hold"), env={"STAGEWISE_HTTP_PORT": 0}) as server:
        yield server


def test_metrics_count_what_happened(server):
    chain = server.client().pipeline("chain")
    assert scrape(server)("stage_compute_seconds_count", stage="slow") == 0
    assert len(list(chain.map([{"x": [1]}] * 12))) == 12
    with pytest.raises(stagewise.ModuleError):
        chain.infer({"x": [-1]})
    wait_until(lambda: scrape(server)("stage_compute_seconds_count", stage=ODD) == 13)
    value, stats = scrape(server), chain.stats()
    assert value("requests_total", pipeline="chain", outcome="ok") == 12
    assert value("requests_total", pipeline="chain", outcome="failed") == 1
    assert value("request_duration_seconds_count", pipeline="chain") == 13
    assert value("stage_failures_total", stage=ODD) == 1
    slow = stats["stages"]["slow"]
    assert value("stage_batch_size_sum", stage="slow") == 12
    assert value("stage_batch_size_bucket", stage="slow", le="2.0") == slow["tasks"]
    assert value("stage_batch_size_bucket", stage="slow", le="1.0") == 2 * slow["tasks"] - 12
    assert value("stage_compute_seconds_bucket", stage="slow", le="0.05") == 0
    for part in ("queue", "transfer", "compute"):
        assert value(f"stage_{part}_seconds_sum", stage="slow") == pytest.approx(slow[f"{part}_s"])
    assert value("memory_limit_bytes", pipeline="chain") == stats["memory"]["limit_bytes"]
    assert value("pipeline_ready", pipeline="chain") == 1

    os.kill(stats["workers"]["slow"]["pids"][0], signal.SIGKILL)
    wait_until(lambda: scrape(server)("worker_restarts_total", worker="slow") == 1)


def test_metrics_show_a_full_pipeline(server, tmp_path):
    door, hold = Door(tmp_path), server.client().pipeline("hold")
    tickets = [hold.run(door.request(key)) for key in range(4)]
    with pytest.raises(stagewise.OverloadedError):
        hold.run(door.request(4))
    value = scrape(server)
    door.open()
    assert value("requests_running", pipeline="hold") == 4
    assert value("requests_total", pipeline="hold", outcome="refused") == 1
    assert value("stage_queued_calls", stage="hold") >= 2
    assert value("memory_held_bytes", pipeline="hold") > 0
    for ticket in tickets:
        hold.get_output(ticket)


def test_the_drawing_follows_values_through_a_nested_pipeline(server):
    pipelines = json.loads(get(server, "/status.json").text)["pipelines"]
    (nested,) = (pipeline for pipeline in pipelines if pipeline["name"] == "nested")
    feeders = {stage["name"]: stage["from"] for stage in nested["stages"]}
    assert feeders == {"before": [None], "each/one": ["before"], "after": ["each/one"]}
    assert nested["outputs_from"] == ["after", None]


def test_the_port_only_reads(server):
    assert get(server, "/", method="POST").status == 501
    assert get(server, "/site.py").status == 404
    reply = get(server, "/?any=query", method="HEAD")
    assert (reply.status, reply.text) == (200, "")
    assert "default-src 'none'" in reply.headers["Content-Security-Policy"]


def test_on_loopback_the_host_must_be_local(server):
    for host in ("localhost", "LOCALHOST:9", "127.0.0.1:1234", "[::1]:80"):
        assert get(server, "/metrics", Host=host).status == 200
    for host in ("site.example", "localhost.site.example", "127.0.0.1.site.example:80", "[", ""):
        assert get(server, "/status.json", Host=host).status == 421


def test_silent_and_garbled_clients_hold_up_nobody(server):
    address = ("127.0.0.1", http_port(server))
    with socket.create_connection(address), socket.create_connection(address) as garbled:
        garbled.sendall(b"\x16\x03 what is this\r\n\r\n")
        assert b"400" in garbled.makefile("rb").read()
        assert all(get(server, "/healthz").status == 200 for _ in range(150))
    assert "Traceback" not in server.log


def test_a_port_that_is_taken_is_an_error(server, tmp_path):
    path = write_pipeline(tmp_path, "fail")
    done = command_line("serve", path, "--port", 0, "--http-port", http_port(server))
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"cannot serve HTTP on 127.0.0.1:{http_port(server)}" in done.stderr


def test_it_is_alive_but_not_ready_while_it_loads_and_drains(tmp_path):
    loading, running = Door(tmp_path), Door(tmp_path)
    path = write_pipeline(tmp_path, "hold")
    text = path.read_text().replace("side_effects: true", "side_effects: false")
    path.write_text(f"{text}\nwarmup: [{json.dumps(loading.request('warm'))}]")
    with Server(path, "--http-port", 0, wait=False) as server:

        def probes():
            return get(server, "/healthz").status, get(server, "/readyz").status

        wait_until(lambda: loading.starts("warm"))
        assert probes() == (200, 503)
        assert json.loads(get(server, "/status.json").text)["pipelines"][0]["state"] == "starting"
        loading.open()
        server.wait_until_listening()
        assert probes() == (200, 200)
        hold = server.client().pipeline("hold")
        ticket = hold.run(running.request("held"))
        server.signal()
        wait_until(lambda: probes() == (200, 503))
        running.open()
        hold.get_output(ticket)
        assert server.wait() == 0


def test_tokens_and_tls_guard_all_but_the_probes(tmp_path):
    pem = issue_certificates(tmp_path)
    flags = ["--tls-cert", pem / "server.pem", "--tls-key", pem / "server.key"]
    flags += ["--tls-client-ca", pem / "ca.pem", "--token", "user", "--admin-token", "admin"]
    stranger, tls = (ssl.create_default_context(cafile=pem / "ca.pem") for _ in range(2))
    for context in (stranger, tls):
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    tls.load_cert_chain(pem / "client.pem", pem / "client.key")
    with Server(write_pipeline(tmp_path, "fail"), "--http-port", 0, *flags) as server:
        assert get(server, "/readyz").status == get(server, "/readyz", tls=tls).status == 200
        for path in ("/", "/metrics", "/status.json"):
            assert get(server, path, Authorization="Bearer user").status == 403
            with pytest.raises(OSError):
                get(server, path, tls=stranger, Authorization="Bearer user")
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                refused = get(server, path, tls=tls, **headers)
                assert refused.status == 401 and "grumpy" not in refused.text
            for token in ("user", "admin"):
                assert get(server, path, tls=tls, Authorization=f"Bearer {token}").status == 200
        assert "Traceback" not in server.log


def test_what_is_off_is_neither_imported_nor_told():
    script = """if True:
        import sys
        from stagewise.server.server import Monitor, Settings

        monitor = Monitor(Settings(paths=()))
        assert not monitor.observers and not monitor.needs_traceparent
        assert not {"prometheus_client", "opentelemetry", "http.server"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
