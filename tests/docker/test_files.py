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
