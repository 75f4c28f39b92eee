"""What the validators of `make docker-lint` cannot know: that docker/ fits the server."""

import os
import re
import socket
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from support.examples import ROOT

DOCKER = ROOT / "docker"
PORTS = {"grpc": 50051, "rest": 8000, "http": 8080}


def serve_help():
    command = [Path(sys.executable).with_name("stagewise"), "serve", "--help"]
    return subprocess.check_output(command, text=True, env={**os.environ, "COLUMNS": "1000"})


def variables_in(text):
    return set(re.findall(r"STAGEWISE_[A-Z_]+", text))


def health_check(port):
    command = [sys.executable, DOCKER / "healthcheck.py"]
    environment = {**os.environ, "STAGEWISE_HTTP_PORT": str(port)}
    # A request through a proxy would name a whole URL, which the tests' server does not know.
    environment |= {"http_proxy": f"http://127.0.0.1:{port}", "no_proxy": ""}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_every_variable_is_one_that_the_server_reads():
    files = [*DOCKER.glob("Dockerfile*"), *DOCKER.rglob("*.yaml"), ROOT / "docs/deployment.md"]
    used = variables_in("".join(path.read_text() for path in files))
    assert used - variables_in(serve_help()) == {"STAGEWISE_CACHE_DIR"}


def test_compose_and_kubernetes_wait_longer_than_the_server_drains():
    grace = int(re.search(r"default: (\d+)\) \[STAGEWISE_GRACE", serve_help())[1])
    service = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["stagewise"]
    assert int(service["stop_grace_period"].removesuffix("s")) > grace
    deployment = yaml.safe_load((DOCKER / "kubernetes/deployment.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    pause = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > pause + grace


def ports_served(environment):
    """The ports of the image's server, given a container's own variables."""
    image = re.findall(r"^(?:ENV)? +(\w+PORT)=(\d+)", (DOCKER / "Dockerfile").read_text(), re.M)
    variables = dict(image) | environment
    names = {"grpc": "PORT", "rest": "REST_PORT", "http": "HTTP_PORT"}
    return {name: int(variables.get(f"STAGEWISE_{key}", 0)) for name, key in names.items()}


def test_the_image_opens_no_port_for_http_inference_unless_it_is_told_to():
    assert ports_served({}) == PORTS | {"rest": 0}
    (exposed,) = re.findall(r"^EXPOSE (.*)", (DOCKER / "Dockerfile").read_text(), re.M)
    assert set(map(int, exposed.split())) == set(PORTS.values())


def test_compose_publishes_each_port_of_the_server_on_loopback():
    service = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["stagewise"]
    assert ports_served(service["environment"]) == PORTS
    assert service["ports"] == [f"127.0.0.1:{port}:{port}" for port in PORTS.values()]


@pytest.mark.parametrize("files", ["kubernetes/*.yaml", "kuberay.yaml"])
def test_a_service_leads_to_each_port_of_the_server(files):
    texts = [path.read_text() for path in sorted(DOCKER.glob(files))]
    workload, service = (each["spec"] for text in texts for each in yaml.safe_load_all(text))
    (container,) = workload.get("headGroupSpec", workload)["template"]["spec"]["containers"]
    assert ports_served({each["name"]: each["value"] for each in container["env"]}) == PORTS
    targets = {each["name"]: each["containerPort"] for each in container["ports"]}
    routes = {
        each["name"]: (each["port"], targets[each["targetPort"]]) for each in service["ports"]
    }
    assert routes == {name: (port, port) for name, port in PORTS.items()}


def test_the_build_context_holds_every_source_folder():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    admitted = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    assert set(setuptools["package-dir"].values()) <= admitted


@pytest.mark.parametrize(("status", "exit_status"), [(200, 0), (503, 1)])
def test_the_health_check_follows_readyz(status, exit_status):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/readyz" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert health_check(server.server_port).returncode == exit_status


def test_the_health_check_fails_when_nothing_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = health_check(unused.getsockname()[1])
    assert done.returncode == 1
    assert done.stderr.startswith("the server does not answer")
