"""`cluster: {ray: local}`, and clusters that cannot be used."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.behaviour import module
from support.ray_cluster import Node

import stagewise
from stagewise.executor.system.budget import cpu_budget

LOCAL = """
import json, signal, sys, time, pathlib, stagewise

def processes():
    found = []
    for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found.append(path.read_text().replace("\\0", " "))
        except OSError:
            pass
    return [text for text in found if ("/ray/" in text or "ray::" in text) and " -c " not in text]

with stagewise.Pipeline(sys.argv[1]) as pipeline:
    import ray
    facts = {
        "y": pipeline.infer({"x": [21] * 10000})["y"].sum().item(),
        "address": ray.nodes()[0]["NodeManagerAddress"],
        "processes": processes(),
        "keeps_sigterm": signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
    }
while processes():
    time.sleep(0.05)
pathlib.Path(sys.argv[2]).write_text(json.dumps(facts))
"""
REFUSED = """
import sys, stagewise
for config in sys.argv[1:]:
    try:
        stagewise.Pipeline(config)
    except stagewise.ConfigError as error:
        print(error)
"""


@pytest.fixture
def node(namespaces):
    folder = Path(tempfile.mkdtemp(prefix="swr", dir="/tmp"))
    node = Node(folder, token="a-token-for-this-test")
    yield node
    node.kill()
    shutil.rmtree(folder)


def write(bench, address, name="config"):
    return bench.write({"m": module("scale")}, name=name, cluster={"ray": address})


def test_local_starts_a_quiet_cluster_and_ends_it(bench, node):
    report = bench.folder / "facts.json"
    # It fills the machine, and a module with no `threads` must still fit.
    modules = {
        "full": module("identity", worker={"threads": cpu_budget()}),
        "m": module("scale", {"x": "full.y"}),
    }
    config = bench.write(modules, name="config", cluster={"ray": "local"})
    node.run(sys.executable, "-c", LOCAL, config, report)
    facts = json.loads(report.read_text())
    assert facts["y"] == 420_000
    assert facts["address"] == "127.0.0.1"
    assert facts["keeps_sigterm"]
    assert any("raylet" in command for command in facts["processes"])
    dashboards = [command for command in facts["processes"] if "dashboard.py" in command]
    assert all("--disable-frontend" in command for command in dashboards)


def test_local_turns_usage_statistics_off(namespaces, monkeypatch):
    from stagewise.executor.drivers.ray import connection

    seen = {}

    def record(address, **options):
        seen.update(options, statistics=connection.os.environ["RAY_USAGE_STATS_ENABLED"])

    # Ray itself is never started with them on, not even to see this test fail.
    monkeypatch.setattr(connection.ray, "init", record)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    connection._initialise("local")
    assert seen["statistics"] == "0" and seen["include_dashboard"] is False


def test_a_silent_address_is_given_up_on_quickly(monkeypatch):
    from stagewise.executor.drivers.ray import connection

    def stay_silent(address, seconds):
        raise TimeoutError(f"waited {seconds:g} s")

    monkeypatch.setattr(connection.socket, "create_connection", stay_silent)
    with pytest.raises(stagewise.ConfigError, match=r"cannot reach .* waited 10 s"):
        connection._check_reachable("127.0.0.1:6379")


def test_a_cluster_that_is_not_there_is_a_config_error(bench, node):
    addresses = ["127.0.0.1:6379", "ray://127.0.0.1:10001", "auto"]
    configs = [write(bench, address, f"c{number}") for number, address in enumerate(addresses)]
    output = node.run(sys.executable, "-c", REFUSED, *configs)
    assert "cannot reach the Ray cluster at 127.0.0.1:6379" in output
    assert "must be auto, local or the head node's HOST:PORT" in output
    assert "cannot join the Ray cluster 'auto'" in output


def test_without_the_extra_the_error_says_what_to_install(bench):
    script = f"import sys; sys.modules['ray'] = None\n{REFUSED}"
    output = subprocess.check_output([sys.executable, "-c", script, write(bench, "auto")])
    assert b"pip install 'stagewise[ray]'" in output


def test_serial_mode_ignores_the_cluster(bench):
    with stagewise.Pipeline(write(bench, "no such cluster"), mode="serial") as pipeline:
        assert pipeline.infer({"x": 2})["y"] == 4
