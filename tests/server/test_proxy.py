"""With a proxy in the environment, a loopback target is still reached directly."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.servers import Server, command_line, write_pipeline

import stagewise
from stagewise.executor.rpc.channels import proxy_options


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(write_pipeline(tmp_path_factory.mktemp("served"), "scale")) as server:
        yield server


@pytest.fixture(params=["http_proxy", "https_proxy", "grpc_proxy"])
def proxied(request, monkeypatch):
    """The targets that a proxy, which refuses them all, has been asked for."""
    targets = []

    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            targets.append(self.path)
            self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(request.param, f"http://127.0.0.1:{proxy.server_port}")
        yield targets
        proxy.shutdown()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1"])
def test_a_client_goes_directly(server, proxied, host):
    with stagewise.Client(f"{host}:{server.port}") as client:
        assert client.pipeline("scale").infer({"x": [2]})["y"] == [4]
    assert proxied == []


@pytest.mark.parametrize("proxied", ["http_proxy"], indirect=True)
def test_so_does_a_remote_module(server, proxied, tmp_path):
    far = {"remote": {"target": server.target, "model": "scale"}, "inputs": {"x": "inputs.x"}}
    text = json.dumps({"mode": "parallel", "modules": {"far": far}, "outputs": {"y": "far.y"}})
    done = command_line("run", write_pipeline(tmp_path, "caller", text), "--json", "-i", "x=[2]")
    assert (done.stdout and json.loads(done.stdout), proxied) == ({"y": [4]}, []), done.stderr


def test_another_machine_is_left_to_the_proxy(proxied):
    with pytest.raises(stagewise.UnavailableError), stagewise.Client("far.invalid:1") as client:
        client.pipeline("scale").infer({"x": [2]})
    assert set(proxied) == {"far.invalid:1"}


def test_every_way_to_write_this_machine_is_known():
    here = """127.8.9.10:1 127.0.0.1 LocalHost:1 localhost.:1 a.localhost:1 [::1]:1 ::1 0.0.0.0:1
        [::]:1 [::ffff:127.0.0.1]:1 dns:localhost:1 ipv6:[::1]:1,[::1]:2 unix-abstract:a"""
    elsewhere = """192.0.2.1:1 localhost.invalid:1 notlocalhost:1 127.0.0.1.invalid:1 dns:1 [:1
        [2001:db8::1]:1 dns://127.0.0.1/far.invalid:1 ipv4:127.0.0.1:1,192.0.2.1:1"""
    assert list(filter(proxy_options, here.split() + elsewhere.split())) == here.split()
